import http.client
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from lit_ctg.serving.app import model_names
from tests.helpers import ROOT, refusal
from tests.serving.conftest import serving, wait_for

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


@pytest.fixture
def batches(server, monkeypatch):
    """The batches that the critic is given. The engine waits until the test lets it go."""
    engine, seen, go = server[0], [], threading.Event()
    write = engine.models["critic"].write
    monkeypatch.setattr(
        engine.models["critic"], "write", lambda rows, streaming: seen.append(rows) or write(rows, streaming)
    )
    engine.inbox.put(go.wait)
    yield seen, go
    go.set()


def test_health_says_when_the_models_are_ready(server, client):
    engine, address = server
    assert httpx.get(f"{address}/health").status_code == 503
    engine.inbox.put(engine.warm_up)
    wait_for(lambda: httpx.get(f"{address}/health").json()["status"] == "ready")
    assert [model.id for model in client.models.list()] == [*CONFIGS, "ling"]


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
        ({"logprobs": 0}, 400, "logprobs"),
        ({"presence_penalty": 0.5}, 400, "presence_penalty"),
        ({"backbone": "gpt2"}, 400, "backbone"),
        ({"model": "scope", "api_url": "http://127.0.0.1:9/v1"}, 400, "api_url"),
        ({"model": "scope", "rounds": 10**9}, 400, "cannot set rounds"),
        ({"strength": 1e9}, 400, "within 10"),
        ({"control": "space"}, 400, "takes no control"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": 81}, 400, "at most 80"),
        ({"n": 17}, 400, "1 to 16 texts"),
        ({"prompt": []}, 400, "1 to 16 texts"),
        ({"prompt": [1, 2]}, 400, "prompt"),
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


def test_concurrent_requests_share_a_batch_and_keep_their_own_settings(server, client, load, batches):
    (seen, go), options = batches, [{"seed": at, "max_tokens": 4 + at, "temperature": at / 8} for at in range(12)]
    with ThreadPoolExecutor(12) as pool:
        replies = [
            pool.submit(client.completions.create, model="critic", prompt=f"The {at}", **own)
            for at, own in enumerate(options)
        ]
        wait_for(lambda: server[0].under_way == 12)
        with pytest.raises(openai.RateLimitError):
            client.completions.create(model="critic", prompt="One too many")
        go.set()
    assert list(map(len, seen)) == [12]
    local = load("critic/sentiment")
    for at, reply in enumerate(replies):
        assert (
            reply.result().choices[0].text
            == local.generate(f"The {at}", seed=at, max_new_tokens=4 + at, temperature=at / 8)[0].text
        )


def test_one_requests_failure_touches_no_other(server, client, batches, monkeypatch):
    backbone = server[0].models["critic"].backbone
    decode = backbone.decode
    monkeypatch.setattr(
        backbone, "decode", lambda row: 1 / 0 if row.prompt.content == "bad" and row.tokens[2:] else decode(row)
    )
    request = {"model": "critic", "seed": 0, "max_tokens": 9, "extra_body": {"min_new_tokens": 9}}
    with ThreadPoolExecutor(2) as pool:
        bad = pool.submit(client.completions.create, prompt="bad", **request)
        good = pool.submit(
            lambda: [
                chunk.choices[0].text for chunk in client.completions.create(prompt="good", stream=True, **request)
            ]
        )
        wait_for(lambda: server[0].under_way == 2)
        batches[1].set()
    assert isinstance(bad.exception(), openai.InternalServerError)
    assert "".join(good.result()) == client.completions.create(prompt="good", **request).choices[0].text
    assert len(batches[0][0]) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_away_stops_its_work(server, stream, monkeypatch):
    (engine, address), rows, has_left = server, [], threading.Event()
    decode = engine.models["critic"].backbone.decode
    monkeypatch.setattr(
        engine.models["critic"].backbone, "decode", lambda row: rows.append(row) or (has_left.wait(30) and decode(row))
    )
    connection = http.client.HTTPConnection(address.removeprefix("http://"))
    body = {"model": "critic", "prompt": "The", "max_tokens": 80, "min_new_tokens": 80, "stream": stream}
    connection.request("POST", "/v1/completions", json.dumps(body))
    wait_for(lambda: rows)
    connection.close()
    wait_for(lambda: engine.under_way == 0)
    has_left.set()
    wait_for(lambda: not engine.batches)
    assert (rows[0].finish_reason, len(rows[0].tokens)) == ("cancelled", 1)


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


def test_the_command_guards_page_and_api_with_one_key(checkpoint, monkeypatch):
    monkeypatch.delenv("LIT_CTG_KEY", raising=False)
    assert "LIT_CTG_KEY" in refusal("serve", "--ckpt_path", checkpoint, "--host", "0.0.0.0")
    assert model_names(["runs/a/checkpoints/last.ckpt", "runs/a/checkpoints/best.ckpt", "b.ckpt"]) == [
        "a",
        "a-best",
        "b",
    ]
    command = [sys.executable, "-m", "lit_ctg", "serve", "--ckpt_path", checkpoint, "--name", "mine", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"LIT_CTG_KEY": KEY}) as process:
        try:
            address = next(line for line in process.stderr if line.startswith("The page is")).split()[3]
            assert address.startswith("http://127.0.0.1:")
            for path in ("/", "/config", "/v1/models"):
                assert httpx.get(address + path, auth=("anyone", "wrong")).status_code == 401
                assert httpx.get(address + path, auth=("anyone", KEY)).status_code == 200
            assert httpx.get(f"{address}/config", auth=("", KEY)).json()["analytics_enabled"] is False
            assert (
                openai.OpenAI(base_url=f"{address}/v1", api_key=KEY)
                .completions.create(model="mine", prompt="A")
                .choices
            )
        finally:
            process.terminate()
