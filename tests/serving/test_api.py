import http.client
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from lit_ctg.baselines.untrained import BestOfN
from lit_ctg.cli.serve import model_names
from lit_ctg.engine.requests import Request
from lit_ctg.scoring.rewards import Reward
from tests.helpers import ROOT, refusal
from tests.serving.conftest import serving, stepwise, wait_for

CONFIGS = {"critic": "critic/sentiment", "chat": "critic/chat", "scope": "scope/sentiment", "gspt": "gspt_cvae/arxiv"}
KEY = "a-key-of-sixteen-characters"


@pytest.fixture(scope="module")
def server(load):
    models = {name: load(config) for name, config in (CONFIGS | {"ling": "lingconv/paraphrase"}).items()}
    with serving(models, max_queue=12, max_body_bytes=30_000, max_new_tokens=80) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server[1]}/v1", api_key="none", max_retries=0)


def posted(server, path="completions", **body):
    """An open connection, whose reply is not read."""
    connection = http.client.HTTPConnection(server[1].removeprefix("http://"))
    connection.request("POST", f"/v1/{path}", json.dumps({"model": "critic", "prompt": "The film was good."} | body))
    return connection


def test_health_models_and_metrics(server, client):
    def metric(name, **labels):
        families = text_string_to_metric_families(httpx.get(f"{server[1]}/metrics").text)
        return sum(each.value for family in families for each in family.samples if each[:2] == (name, labels))

    assert httpx.get(f"{server[1]}/health").json()["status"] == "ready"
    assert [model.id for model in client.models.list()] == [*CONFIGS, "ling"]
    names = {"lit_ctg_tokens_total": {"kind": "generated"}, "lit_ctg_requests_total": {"outcome": "finished"}}
    names["lit_ctg_first_token_seconds_count"] = {}
    before = [metric(name, model="critic", **labels) for name, labels in names.items()]
    usage = client.completions.create(model="critic", prompt="The", n=2).usage
    after = [metric(name, model="critic", **labels) for name, labels in names.items()]
    assert [new - old for old, new in zip(before, after, strict=True)] == [usage.completion_tokens, 1, 1]


@pytest.mark.parametrize(
    ("name", "control"), [("critic", None), ("scope", None), ("gspt", "So dull."), ("ling", "It is.")]
)
def test_completions_are_those_of_generate_streamed_or_not(server, client, load, name, control):
    prompts, options = ["The film was good.", "A trip"], {"seed": 3, "strength": 0.7}
    expected = load(CONFIGS.get(name, "lingconv/paraphrase")).generate(
        prompts, control, num_samples=2, max_new_tokens=9, **options
    )
    request = {"model": name, "prompt": prompts, "n": 2, "max_tokens": 9, "extra_body": options | {"control": control}}
    reply = client.completions.create(**request, frequency_penalty=0)
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [
        (row.text, row.finish_reason) for row in expected
    ]
    *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    streamed = ["".join(chunk.choices[0].text for chunk in chunks if chunk.choices[0].index == at) for at in range(4)]
    assert streamed == [row.text for row in expected]
    assert last.usage == reply.usage


def test_chat_usage_and_seeds(server, client, load):
    messages, local = (
        [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hello"}],
        load("critic/chat"),
    )
    (row,) = local.write(local.rows([messages], max_new_tokens=7, seed=2))
    reply = client.chat.completions.create(model="chat", messages=messages, max_completion_tokens=7, seed=2)
    assert (reply.choices[0].message.role, reply.choices[0].message.content) == ("assistant", row.text)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(row.prompt_ids), len(row.tokens))
    with client.chat.completions.stream(model="chat", messages=messages, max_tokens=7, seed=2) as stream:
        assert "".join(event.delta for event in stream if event.type == "content.delta") == row.text
    unseeded = (client.chat.completions.create(model="critic", messages=messages[1:], max_tokens=12) for _ in range(2))
    assert len({reply.choices[0].message.content for reply in unseeded}) == 2


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"model": "critc"}, 404, "Did you mean critic?"),
        ({"model": "openai-community/gpt2"}, 404, "Unknown model"),
        ({"model": "scope", "logprobs": 0}, 400, "logprobs"),
        ({"model": "gspt", "logprobs": 0, "echo": True}, 400, "prompt_logprobs"),
        ({"tools": [{"type": "function"}]}, 400, "tools"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, 400, "max_completion_tokens"),
        ({"model": "scope", "mix": [1e9]}, 400, "mix"),
        ({"logit_bias": {"330": 1}}, 400, "vocabulary"),
        ({"presence_penalty": 2.5}, 400, "presence_penalty"),
        ({"backbone": "gpt2"}, 400, "backbone"),
        ({"model": "scope", "api_url": "http://127.0.0.1:9/v1"}, 400, "api_url"),
        ({"model": "scope", "rounds": 10**9}, 400, "cannot set rounds"),
        ({"strength": 1e9}, 400, "within 10"),
        ({"control": "space"}, 400, "takes no control"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": 81}, 400, "at most 80"),
        ({"n": 17}, 400, "1 to 16 texts"),
        ({"prompt": []}, 400, "1 to 16 texts"),
        ({"prompt": [1, 330]}, 400, "vocabulary"),
        ({"prompt": [[]]}, 400, "no token ids"),
        ({"prompt": "word " * 200}, 400, "context"),
        ({"prompt": "w" * 21_000}, 400, "limit is 20,000"),
        ({"prompt": "w" * 31_000}, 413, "30,000 bytes"),
        ({"model": "ling", "prompt": "Der Hund schläft im Garten."}, 422, "English"),
    ],
)
def test_what_cannot_be_honoured_is_refused_in_the_apis_shape(client, body, status, cause):
    with pytest.raises(openai.APIStatusError) as refused:
        client.completions.create(model="critic", prompt="The", extra_body=body)
    assert refused.value.status_code == status
    assert cause in refused.value.body["message"]
    assert set(refused.value.body) == {"message", "type", "param", "code"}


def test_concurrent_requests_share_a_batch_and_keep_their_own_settings(server, client, load):
    options = [{"seed": at, "max_tokens": 4 + at, "temperature": at / 8} for at in range(12)]
    with ThreadPoolExecutor(12) as pool, stepwise() as (steps, allowed):
        replies = [
            pool.submit(client.completions.create, model="critic", prompt=f"The {at}", **own)
            for at, own in enumerate(options)
        ]
        wait_for(lambda: len(server[0].under_way) == 12)
        with pytest.raises(openai.RateLimitError):
            client.completions.create(model="critic", prompt="One too many")
        allowed.release(1000)
        wait_for(lambda: not server[0].under_way)
    assert max(map(len, steps)) == 12
    local = load("critic/sentiment")
    for at, reply in enumerate(replies):
        assert (
            reply.result().choices[0].text
            == local.generate(f"The {at}", seed=at, max_new_tokens=4 + at, temperature=at / 8)[0].text
        )


def test_one_requests_failure_touches_no_other(server, client, monkeypatch):
    settle = Request.settle
    monkeypatch.setattr(
        Request,
        "settle",
        lambda row, text: 1 / 0 if row.prompt.content == "bad" and row.tokens[2:] else settle(row, text),
    )
    request = {"model": "critic", "seed": 0, "max_tokens": 9, "extra_body": {"min_new_tokens": 9}}
    with ThreadPoolExecutor(2) as pool, stepwise() as (steps, allowed):
        bad = pool.submit(client.completions.create, prompt="bad", **request)
        good = pool.submit(
            lambda: [
                chunk.choices[0].text for chunk in client.completions.create(prompt="good", stream=True, **request)
            ]
        )
        wait_for(lambda: len(server[0].under_way) == 2)
        allowed.release(1000)
        wait_for(lambda: not server[0].under_way)
    assert isinstance(bad.exception(), openai.InternalServerError)
    assert "".join(good.result()) == client.completions.create(prompt="good", **request).choices[0].text
    assert max(map(len, steps)) == 2


def test_a_short_request_gets_its_first_token_within_two_steps_of_long_ones(server):
    with stepwise() as (steps, allowed):
        connections = [posted(server, max_tokens=80, min_new_tokens=80, strength=at % 2) for at in range(5)]
        wait_for(lambda: len(server[0].under_way) == 5)
        allowed.release(4)
        wait_for(lambda: len(steps) == 4)
        connections.append(short := posted(server, max_tokens=1))
        wait_for(lambda: len(server[0].under_way) == 6)
        allowed.release(2)
        assert json.load(short.getresponse())["usage"]["completion_tokens"] == 1
        for connection in connections:
            connection.close()
    wait_for(lambda: not server[0].shared.tasks)


@pytest.mark.parametrize(
    ("name", "stream"), [("critic", False), ("critic", True), ("scope", True), ("ling", False), ("best", False)]
)
def test_a_client_that_goes_away_stops_its_work(server, models, name, stream, monkeypatch):
    monkeypatch.setitem(server[0].models, "best", BestOfN(models.gpt2, Reward(classifier=models.sentiment)))
    with stepwise() as (steps, allowed):
        connection = posted(server, model=name, max_tokens=60, min_new_tokens=60, stream=stream)
        allowed.release()
        wait_for(lambda: steps)
        connection.close()
        wait_for(lambda: not server[0].under_way)
        allowed.release(1000)
        wait_for(lambda: not server[0].shared.tasks)
    assert {(row.finish_reason, len(row.tokens) <= 2) for row in steps[0]} == {("cancelled", True)}


def test_what_asks_for_nothing_is_accepted_and_a_chat_runs_to_its_end(server, client):
    idle = {"tools": [], "tool_choice": "none", "parallel_tool_calls": False, "top_logprobs": 0, "metadata": {"a": "b"}}
    idle |= {"modalities": ["text"], "service_tier": "auto", "safety_identifier": "x", "prompt_cache_key": "y"}
    request = {"model": "chat", "messages": [{"role": "user", "name": "a", "content": "Hi"}], "logit_bias": {"0": -100}}
    options = {"include_obfuscation": False, "include_usage": True}
    *_, last = client.chat.completions.create(
        **request | idle, max_tokens=3, max_completion_tokens=3, top_p=1e-50, stream=True, stream_options=options
    )
    assert last.usage.completion_tokens == 3
    usage = client.chat.completions.create(**request).usage
    assert usage.completion_tokens == min(80, server[0].models["chat"].backbone.context - usage.prompt_tokens) > 25


@torch.no_grad()
def test_logprobs_of_an_echoed_prompt_of_token_ids_are_the_models(server, client):
    stock, ids = server[0].models["critic"].backbone.load(), [40, 41, 42, 43]
    request = {"model": "critic", "prompt": [ids], "temperature": 0, "logprobs": 2, "extra_body": {"strength": 0}}
    (choice,) = client.completions.create(**request, echo=True, max_tokens=1).choices
    expected = stock(torch.tensor([ids])).logits[0].log_softmax(dim=1)
    found = choice.logprobs
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    assert found.token_logprobs[1:] == pytest.approx([*expected[range(3), ids[1:]].tolist(), expected[3].max().item()])
    assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(expected.amax(dim=1).tolist())
    assert [
        choice.text[at:][: len(token)] for at, token in zip(found.text_offset, found.tokens[:4], strict=False)
    ] == found.tokens[:4]
    (scored,) = client.completions.create(**request, echo=True, max_tokens=0).choices
    assert (scored.text, scored.logprobs.token_logprobs) == ("".join(found.tokens[:4]), found.token_logprobs[:4])


def test_a_chats_logprobs_are_the_same_streamed_or_not(client):
    request = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "seed": 0, "max_tokens": 6}
    request |= {"logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**request).choices[0].logprobs.content
    chunks = client.chat.completions.create(**request, stream=True)
    streamed = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert [len(entry.top_logprobs) for entry in whole] == [3] * 6
    assert [entry.logprob for entry in streamed] == pytest.approx([entry.logprob for entry in whole])


@pytest.mark.parametrize("seconds", [0, 30])
def test_at_shutdown_a_request_finishes_or_gets_the_apis_error(load, seconds):
    with ThreadPoolExecutor(2) as pool, stepwise() as (_, allowed):
        with serving({"critic": load("critic/sentiment")}, drain_seconds=seconds) as server:
            whole, streamed = (posted(server, stream=stream) for stream in (False, True))
            wait_for(lambda: len(server[0].under_way) == 2)
            allowed.release()
            wait_for(lambda: len(server[0].jobs) == 2)

            def go_on():
                wait_for(lambda: server[0].is_draining and (seconds or not server[0].under_way))
                refused = posted(server).getresponse().status if seconds else 503
                allowed.release(1000)
                return refused

            refused = pool.submit(go_on)
        assert refused.result() == 503
    assert ("choices" if seconds else "error") in json.load(whole.getresponse())
    *_, last, done = filter(None, streamed.getresponse().read().decode().splitlines())
    assert done == "data: [DONE]"
    assert ("choices" if seconds else "error") in json.loads(last.removeprefix("data: "))


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/v1/models", {"Origin": "http://elsewhere.example"}, 403),
        ("/config", {"Origin": "http://localhost:1"}, 403),
        ("/config", {"Origin": "null"}, 403),
        ("/v1/models", {"Sec-Fetch-Site": "cross-site"}, 403),
        ("/", {"Host": "rebound.example"}, 403),
        ("/", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, 200),
        (f"/gradio_api/file={ROOT}/README.md", {}, 404),
        ("/gradio_api/upload", {}, 404),
        ("/static/%2e%2e/%2e%2e/routes.py", {}, 404),
        ("/v1/embeddings", {}, 404),
    ],
)
def test_other_origins_and_files_are_refused(server, path, headers, status):
    reply = httpx.get(server[1] + path, headers=headers)
    assert reply.status_code == status
    assert "access-control-allow-origin" not in reply.headers
    assert "frame-ancestors 'none'" in reply.headers["content-security-policy"]


def test_bad_json_and_a_long_chunked_body_are_refused(server):
    address = f"{server[1]}/v1/completions"
    assert httpx.post(address, content=b"{").status_code == 400
    assert httpx.post(address, content=b'{"model": "critic", "prompt": "\\ud800"}').status_code == 400
    assert httpx.post(address, content=iter([b" " * 20_000] * 2)).status_code == 413


def listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def test_the_command_guards_page_and_api_with_one_key(checkpoint, monkeypatch):
    monkeypatch.delenv("LIT_CTG_KEY", raising=False)
    assert "LIT_CTG_KEY" in refusal("serve", "--ckpt_path", checkpoint, "--host", "0.0.0.0")
    assert model_names(["runs/a/checkpoints/last.ckpt", "runs/a/checkpoints/best.ckpt", "b.ckpt"]) == [
        "a",
        "a-best",
        "b",
    ]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    address = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "lit_ctg", "serve", "--ckpt_path", checkpoint, "--name", "mine", "--port", port]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"LIT_CTG_KEY": KEY}) as process:
        try:
            wait_for(lambda: listens(int(port)))
            health = httpx.get(f"{address}/health")
            assert (health.status_code, health.json()["status"]) == (503, "loading")
            assert next(line for line in process.stderr if line.startswith("The page is")).split()[3] == address
            for path in ("/", "/config", "/v1/models", "/metrics"):
                assert httpx.get(address + path, auth=("anyone", "wrong")).status_code == 401
                assert httpx.get(address + path, auth=("anyone", KEY)).status_code == 200
            assert httpx.get(f"{address}/config", auth=("", KEY)).json()["analytics_enabled"] is False
            client = openai.OpenAI(base_url=f"{address}/v1", api_key=KEY)
            assert client.completions.create(model="mine", prompt="A").choices
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()
