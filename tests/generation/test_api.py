"""The API backbone: against a real server on loopback, and against a fake one for faults."""

import json
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import lit_ctg
from lit_ctg import UserError
from lit_ctg.generation.api import joined
from lit_ctg.methods.scope.module import ScoPE
from lit_ctg.methods.scope.settings import ScopeSettings
from tests.helpers import cli, refusal, rows_of, tiny_recipe, weights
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


def reply(text=" was good and the film was fine", finish="length", **message):
    choice = {"index": 0, "text": text, "finish_reason": finish}
    choice |= {"message": {"role": "assistant", "content": text, **message}}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 7, "total_tokens": 17}}, {}


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """`answer(body)` gives a status, a body and headers. `seen` holds the requests."""
    state = SimpleNamespace(seen=[], answer=lambda body: reply())

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            state.seen.append(SimpleNamespace(body=body, headers=self.headers, path=self.path))
            status, content, headers = state.answer(body)
            self.send_response(status)
            for name, value in {"content-type": "application/json", **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("LIT_CTG_CACHE", str(tmp_path / "cache"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.options = {"api_url": f"http://127.0.0.1:{server.server_port}/v1", "api_model": "m", "api_retries": 0}
        state.options |= {"drafts": 1}
        state.flags = [f"--{name}={value}" for name, value in state.options.items()]
        yield state
        server.shutdown()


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
        ((500, {"error": {"message": "down"}}, {}), "error", "down"),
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


@pytest.mark.parametrize("budget", [["--budget_requests", 4], ["--budget_tokens", 4 * 17 - 1]])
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
    assert len(fake.seen) == 4
    cli(*command, "--resume")
    assert len({json.dumps(request.body) for request in fake.seen}) == len(fake.seen) == 6
    assert [row["finish_reason"] for row in rows_of(tmp_path / "o.jsonl")] == ["length"] * 3
    usage = json.loads((tmp_path / "o.jsonl.settings.json").read_text())["usage"]
    assert (usage["requests"], usage["prompt_tokens"], usage["generated_tokens"]) == (6, 60, 42)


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
    before, after, name = weights(start.parents[1]), weights(run), "model.lm_head.dense.weight"
    assert 0 < (after[name] - before[name]).abs().max() < 1e-3
    assert torch.equal(after["lexicon"], before["lexicon"])
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    lit_ctg.load(run / "checkpoints/last.ckpt", backbone=models.gpt2).generate("A")
    assert len(fake.seen) == 26
