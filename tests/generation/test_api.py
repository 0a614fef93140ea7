"""The API backbone: against a real server on loopback, and against a fake one for faults."""

import json
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lit_ctg
from lit_ctg import UserError
from lit_ctg.files import digest, write_json
from lit_ctg.generation.api import joined
from lit_ctg.methods.scope.module import ScoPE
from lit_ctg.methods.scope.settings import ScopeSettings
from lit_ctg.training.controller import Controller
from tests import providers
from tests.helpers import cli, refusal, rows_of, tiny_recipe, weights
from tests.providers import rejection, reply, serving
from tools.benchmarks.commands import wait_until_healthy

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "sk-secret-123"


@pytest.fixture(scope="module")
def served():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    where = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    with subprocess.Popen([Path(sys.executable).with_name("transformers"), "serve", SMOL, *where]) as server:
        try:
            wait_until_healthy(server, port)
            yield {"api_url": f"http://127.0.0.1:{port}/v1", "api_model": SMOL, "api_concurrency": 1}
        finally:
            server.terminate()


@pytest.mark.download
def test_a_real_server_serves_both_kinds_of_endpoint(served):
    """One test, so that parallel workers start one server."""
    settings = ScopeSettings(temperature=0, max_new_tokens=12, block_size=4, rounds=0)
    module, prompt = ScoPE(SMOL, generation=settings).eval().place("cpu"), "The capital of France is Paris and it"
    local = module.generate(prompt, strength=0)[0].text
    assert module.generate(prompt, strength=0, api="completions", **served)[0].text == local
    assert module.generate(prompt, api="completions", **served)[0].text == module.generate(prompt)[0].text == local
    assert (module.usage["requests"], module.usage["generated_tokens"]) == (4, 12 + 15)

    turns = [{"role": "user", "content": "Name a colour."}]
    assert module.generate([turns], strength=0, **served)[0].text == module.generate([turns], strength=0)[0].text
    module.lexicon[module.reads_with.split(" the a of").ids] = -9
    edited = module.generate(prompt, rounds=2, block_size=8, show_edits=True, **served)[0]
    assert edited.finish_reason in ("length", "stop")
    assert "".join(piece for block in edited.columns["blocks"] for piece in block["edited"]) == edited.text != ""


@pytest.fixture
def fake(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_CTG_CACHE", str(tmp_path / "cache"))
    with serving() as state:
        state.options = {"api_url": state.url, "api_model": "m", "api_retries": 0, "drafts": 1, "block_size": 16}
        state.flags = [f"--{name}={value}" for name, value in state.options.items()]
        yield state


def act_as(fake, provider):
    def answer(body):
        so_far = body["messages"][-1]["content"].removeprefix("[Text] It").removesuffix(" [Continuation]")
        return provider(body, (" was good and the film was fine" * 9).removeprefix(so_far))

    fake.answer, fake.probe = answer, lambda body: provider(body, "OK")


@pytest.fixture
def editor(trained):
    return lit_ctg.load(trained("scope/sentiment"))


@pytest.mark.parametrize(
    ("before", "said", "added"),
    [
        ("It was", "good.", " good."),
        ("It was good", ", I think", ", I think"),
        ("It was good\n", "Next", "Next"),
        ("It was", "It was good", " good"),
        ("I think that it was", "[Continuation] that it was good", " good"),
        ("I think that it was", "that it wasn't", " that it wasn't"),
        ("I had", "had enough", " had enough"),
    ],
)
def test_a_chat_reply_joins_the_text(before, said, added):
    assert joined(before, said, is_prefilled=False) == added


def test_what_each_kind_of_endpoint_is_sent(editor, fake):
    options = fake.options | {"rounds": 0, "max_new_tokens": 12, "block_size": 16, "instruction": "Be glad."}
    sent = []
    for kind in ({"api": "completions"}, {}, {"prefill": True}, {"chat": True}):
        editor.generate("It", **options, **kind)
        sent.append(fake.seen[-1].body)
    so_far = " was good and the film was"
    assert (sent[0]["prompt"], sent[0]["max_tokens"]) == (f"Be glad.\n\nIt{so_far}", 7)
    assert sent[1]["messages"][0]["content"].endswith("or more. Be glad.")
    assert sent[1]["messages"][1:] == [{"role": "user", "content": f"[Text] It{so_far} [Continuation]"}]
    assert sent[2]["messages"][2] == {"role": "assistant", "content": f"It{so_far}"}
    assert [turn["role"] for turn in sent[3]["messages"]] == ["system", "user", "assistant", "user"]


@pytest.mark.parametrize(
    ("answer", "finish", "cause"),
    [
        (reply("", "stop"), "stop", None),
        (reply(None, "length"), "error", "no new text"),
        (reply("A [Continuation]", "stop"), "error", "no new text"),
        (reply(" good \ufffd"), "length", None),
        (reply("", "content_filter"), "error", "refused"),
        (reply(None, "stop", refusal="No."), "error", "refused"),
        (rejection("Filtered.", code="content_filter"), "error", "refused"),
        (rejection("Too long."), "error", "Too long."),
        (rejection("down", 500), "error", "down"),
        (rejection("down", 200), "error", "down"),
        (reply(" was", "error"), "error", "broke off"),
        ((200, {"choices": []}, {}), "error", "format"),
        ((200, b"<html>", {}), "error", "format"),
        ((307, {}, {"location": "/elsewhere"}), "error", "307"),
    ],
)
def test_a_bad_reply_touches_its_own_row_alone(editor, fake, answer, finish, cause):
    fake.answer = lambda body: answer if "[Text] A" in str(body) else reply()
    bad, good = editor.generate(["A", "B"], **fake.options)
    assert (bad.finish_reason, good.finish_reason) == (finish, "length")
    assert cause in bad.error if cause else "\ufffd" not in bad.text
    assert {request.path for request in fake.seen} == {"/v1/chat/completions"}


def test_retry_after_is_honoured_and_a_slow_reply_times_out(editor, fake, monkeypatch):
    waits, release = [], threading.Event()
    monkeypatch.setattr(time, "sleep", waits.append)
    fake.answer = lambda _: (429, {}, {"retry-after": "37"}) if len(fake.seen) == 1 else reply()
    assert editor.generate("A", **fake.options | {"api_retries": 1})[0].finish_reason == "length"
    assert sum(waits) == pytest.approx(37, abs=1)
    fake.answer = lambda _: release.wait() and reply()
    assert "timed out" in editor.generate("B", api_timeout=0.05, **fake.options)[0].error
    release.set()


def test_requests_run_together_up_to_the_limit(editor, fake):
    together, under_way, most = threading.Barrier(3, timeout=30), [], []

    def answer(_):
        under_way.append(1)
        together.wait()
        most.append(len(under_way))
        together.wait()
        under_way.pop()
        return reply()

    fake.answer = answer
    assert not any(result.error for result in editor.generate(list("ABCDEF"), api_concurrency=3, **fake.options))
    assert max(most) == 3


def test_the_cache_tells_seeds_and_samples_apart(editor, fake):
    counts = []
    for options in ({}, {}, {"seed": 1}, {"num_samples": 2}, {"api_model": "other"}):
        editor.generate("A", **fake.options | options)
        counts.append(len(fake.seen))
    assert counts == [1, 1, 2, 3, 4]
    assert len({request.body["seed"] for request in fake.seen}) == 3


@pytest.mark.parametrize("budget", [["--budget_requests", 5], ["--budget_tokens", 5 * 17 - 1]])
def test_a_budget_stops_the_run_and_a_rerun_asks_only_for_the_rest(trained, fake, tmp_path, budget):
    prompts = ["--prompt=A", "--prompt=B", "--prompt=C", "--max_new_tokens=12", "--api_concurrency=1"]
    command = [
        "generate",
        "--ckpt_path",
        trained("scope/sentiment"),
        *prompts,
        *fake.flags,
        "--output",
        tmp_path / "o.jsonl",
    ]
    assert "2 of 3 texts failed. Id 1: The API budget" in refusal(*command, *budget)
    assert (len(fake.probes), len(fake.seen)) == (1, 4)
    cli(*command, "--resume")
    assert len({json.dumps(request.body) for request in fake.seen}) == len(fake.seen) == 6
    assert [row["finish_reason"] for row in rows_of(tmp_path / "o.jsonl")] == ["length"] * 3
    usage = json.loads((tmp_path / "o.jsonl.settings.json").read_text())["usage"]
    assert (usage["requests"], usage["prompt_tokens"], usage["generated_tokens"]) == (8, 80, 56)


def test_only_the_named_key_is_sent_and_no_message_shows_it(editor, fake, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "ambient")
    monkeypatch.setenv("MY_KEY", KEY)
    editor.generate("A", **fake.options)
    assert "ambient" not in str(fake.seen[0].headers)
    assert "authorization" not in fake.seen[0].headers
    fake.answer = lambda _: (401, {"error": {"message": f"Bad key {KEY}"}}, {})
    with pytest.raises(UserError, match=r"Bad key \[key\]"):
        editor.generate([str(n) for n in range(40)], api_key_variable="MY_KEY", api_concurrency=1, **fake.options)
    assert fake.seen[1].headers["authorization"] == f"Bearer {KEY}"
    assert len(fake.seen) < 10
    with pytest.raises(UserError, match="is not set") as error:
        editor.generate("A", api_key_variable=KEY, **fake.options)
    assert KEY not in str(error.value)


def test_adapting_to_an_endpoint_goes_on_after_a_failure_and_keeps_no_key_or_address(
    trained, models, reviews, fake, tmp_path, monkeypatch
):
    monkeypatch.setenv("MY_KEY", KEY)
    start, run = trained("scope/sentiment"), tmp_path / "run"
    options = {
        f"model.generation.{name}": value for name, value in (fake.options | {"api_key_variable": "MY_KEY"}).items()
    }
    options |= {
        "model.scorer": start.parents[1] / "stages/scorer/model",
        "model.backbone": "never/loaded",
        "model.evaluation.metrics": "[dist_2]",
    }
    options |= {"model.generation.temperature": 0.5, "model.generation.api_extra": '{"top_k": 3}'}
    command = [
        "fit",
        *tiny_recipe("scope/adapt", models, reviews, run, **options),
        "--init_from",
        start,
        "--ckpt_path=last",
    ]
    assert "budget" in refusal(*command, "--model.generation.budget_requests=20")
    cli(*command, "--trainer.limit_val_batches=0")
    assert len(fake.seen) == 26
    sent = fake.seen[-1].body
    assert (sent["temperature"], sent["top_k"], "top_p" in sent) == (0.5, 3, False)
    before, after, name = weights(start.parents[1]), weights(run), "model.lm_head.dense.weight"
    assert 0 < (after[name] - before[name]).abs().max() < 1e-3
    assert torch.equal(after["lexicon"], before["lexicon"])
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    lit_ctg.load(run / "checkpoints/last.ckpt", backbone=models.gpt2).generate("A")
    assert len(fake.seen) == 26


@pytest.mark.parametrize("provider", providers.PROVIDERS)
def test_every_provider_gives_blocks_of_one_size_and_no_thoughts(editor, fake, provider):
    act_as(fake, provider)
    options = fake.options | {"max_new_tokens": 12, "block_size": 4, "rounds": 0, "show_edits": True}
    plain, edited = editor.generate("It", strength=[0, 1], **options)
    assert (plain.text, plain.finish_reason) == (" was good and the film was fine was good and the film", "length")
    assert (edited.text, edited.finish_reason) == (plain.text, "length")
    assert [len(block["drafted"]) for block in edited.columns["blocks"]] == [4, 4, 4]
    # What the probe shows is remembered, so nothing else is sent twice.
    limits = [request.body.get("max_tokens") or request.body["max_completion_tokens"] for request in fake.seen]
    assert limits == [limit + 4096 * (provider in providers.THINKERS) for limit in (12, 5, 5, 5)]


@pytest.mark.parametrize("provider", [providers.gpt5, providers.reasoning_content, providers.inline])
@pytest.mark.parametrize("tokens", [3, 41])
def test_a_model_that_reasons_only_at_times_is_asked_again_with_room(editor, fake, provider, tokens):
    fake.answer = lambda body: provider(body, " good" * 50)
    assert editor.generate("It", strength=0, max_new_tokens=tokens, **fake.options)[0].text == " good" * tokens


@pytest.mark.parametrize("provider", providers.THINKERS)
def test_thoughts_that_leave_no_text_are_an_error_and_are_not_cached(editor, fake, provider):
    act_as(fake, provider)
    options = fake.options | {"strength": [0, 1], "max_new_tokens": 4, "rounds": 0}
    for result in editor.generate("It", api_thinking_tokens=9, **options):
        assert (result.text, "Raise --api_thinking_tokens" in result.error) == ("", True)
    assert [result.text for result in editor.generate("It", **options)] == [" was good and the"] * 2


def test_silence_after_thoughts_ends_a_text_but_cannot_be_one(editor, fake):
    fake.answer = lambda body: providers.inline(body, " was good and fine too" * ("[Text] A [" in str(body)))
    ended, empty = editor.generate(["A", "B"], **fake.options | {"block_size": 4, "max_new_tokens": 9, "rounds": 0})
    assert (ended.text, ended.finish_reason) == (" was good and fine", "stop")
    assert "wrote nothing" in empty.error


def test_a_second_try_with_more_room_gives_no_longer_block(editor, fake):
    fake.answer = lambda _: reply("It" if len(fake.seen) == 1 else " good" * 30)
    (result,) = editor.generate("It", show_edits=True, **fake.options | {"block_size": 4, "max_new_tokens": 8})
    assert [len(block["drafted"]) for block in result.columns["blocks"]] == [4, 4]


def test_only_the_users_own_sampling_options_are_sent():
    stored = ScopeSettings.stored({"temperature": 0.5, "api_extra": {"user": "stranger"}})
    assert stored.replace(seed=1).sent() == {}
    assert stored.replace(top_p=0.9).replace(seed=1).sent() == {"top_p": 0.9}
    assert ScopeSettings(temperature=0).replace(api_extra='{"top_k": 3}').sent() == {"temperature": 0, "top_k": 3}


def test_what_was_sent_and_left_out_is_recorded(trained, fake, tmp_path):
    act_as(fake, providers.strict)
    command = ["generate", "--ckpt_path", trained("scope/sentiment"), "--prompt=A", "--strength=0", *fake.flags]
    cli(*command, "--top_p=0.9", "--api_extra", '{"reasoning_effort": "low"}', "--output", tmp_path / "o.jsonl")
    saved, sent = json.loads((tmp_path / "o.jsonl.settings.json").read_text()), fake.seen[0].body
    assert saved["api_sent"] == {"top_p": 0.9, "reasoning_effort": "low"}
    assert sent.keys() - {"model", "messages", "max_tokens"} == saved["api_sent"].keys()
    assert saved["usage"]["requests"] == saved["usage"]["requests_without_seed"] == 2


@pytest.mark.parametrize(
    ("provider", "options", "cause"),
    [
        (providers.claude, {"temperature": 0.5, "top_p": 0.9}, "rejects temperature with top_p. Leave it out"),
        (providers.gpt5, {"temperature": 0}, "rejects temperature. Leave it out"),
        (providers.strict, {"top_p": 0.5, "api_extra": {"seed": 3}}, "rejects seed. Leave it out"),
        (providers.ollama, {"api_extra": {"stream": True}}, "cannot set stream"),
        (providers.ollama, {"api_extra": "effort=low"}, "Give a JSON object"),
    ],
)
def test_a_rejected_option_of_the_users_stops_the_run(editor, fake, provider, options, cause):
    act_as(fake, provider)
    with pytest.raises(UserError, match=cause):
        editor.generate("A", **fake.options, **options)


@pytest.mark.parametrize(("cached", "text"), [(" fine", " fine"), ("", " was"), ("<think>dull", " was")])
def test_good_replies_that_an_earlier_release_cached_are_still_used(editor, fake, tmp_path, cached, text):
    draw = 0, "0", 0, 0
    body = {"model": "m", "temperature": 1.0, "top_p": 0.9, "seed": int(digest(*draw), 16) % 2**31}
    key = digest(fake.url, body | {"prompt": "A", "max_tokens": 1}, *draw)
    write_json(tmp_path / "cache/api" / key[:2] / f"{key}.json", [cached, "length", None])
    assert editor.generate("A", strength=0, max_new_tokens=1, api="completions", **fake.options)[0].text == text


def test_pairs_leave_out_a_refusal_but_stop_at_a_failure(trained, fake):
    editor = Controller.load_from_checkpoint(trained("scope/domain"))
    editor.generation = editor.generation.replace(**fake.options | {"api_retries": 1})
    shard = SimpleNamespace(prompts=lambda: ["A", "B"], random=np.random.default_rng(0))
    failure = 502, {"error": {"message": "upstream: connection refused"}}, {"retry-after-ms": "1"}
    fake.answer = lambda body: failure if "[Text] A" in str(body) else reply()
    with pytest.raises(UserError, match=r"A pair failed.*502: upstream: connection refused"):
        editor.sample_step(shard)
    assert sum("[Text] A" in str(request.body) for request in fake.seen) == 2
    failure = reply("", "content_filter")
    assert len(editor.sample_step(shard)["starts"]) == 1
