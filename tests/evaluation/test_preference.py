import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.helpers import cli, refusal, write_rows


class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        pair = json.loads(request["messages"][-1]["content"])
        self.server.requests.append((self.headers.items(), pair))
        reply = self.server.decide(pair)
        failure = {"error": {"message": self.headers["Authorization"]}}
        body = json.dumps(
            failure if isinstance(reply, int) else {"choices": [{"message": {"content": reply}}]}
        ).encode()
        self.send_response(reply if isinstance(reply, int) else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as running:
        running.requests = []
        threading.Thread(target=running.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield running
        running.shutdown()


@pytest.fixture
def command(server, tmp_path):
    texts = {"plain": ["aa", "bb", "cc", "dd"], "ours": ["longer", 'a "longer" one', "c", "same"[:2]]}
    files = [
        write_rows(tmp_path / f"{name}.jsonl", [{"prompt": f"p{at}", "text": text} for at, text in enumerate(rows)])
        for name, rows in texts.items()
    ]
    judge = ["--judge_url", f"http://127.0.0.1:{server.server_port}/v1", "--judge_model", tmp_path.name]
    return ["evaluate", "--input", *files, "--metrics", "preference", *judge, "--output", tmp_path / "report"]


def preference(tmp_path):
    return json.loads((tmp_path / "report" / "metrics.json").read_text())["ours"]["preference"]["value"]


def longer(pair):
    return "tie" if len(pair["A"]) == len(pair["B"]) else "**A**" if len(pair["A"]) > len(pair["B"]) else "B."


@pytest.mark.parametrize(("decide", "expected"), [(longer, 2.5 / 4), (lambda pair: "A", 0.5)])
def test_both_orders_are_asked(command, server, tmp_path, decide, expected):
    server.decide = decide
    cli(*command)
    assert (preference(tmp_path), len(server.requests)) == (expected, 8)


def test_a_failed_verdict_is_counted_and_a_rerun_asks_only_for_it(command, server, tmp_path):
    server.decide = lambda pair: {"c": 400, "sa": "A fine question, that."}.get(pair["A"]) or longer(pair)
    cli(*command)
    details = json.loads((tmp_path / "report" / "details.json").read_text())
    assert (preference(tmp_path), details["systems"]["ours"]["unscored"]) == (1, {"preference": 2})
    server.decide = longer
    cli(*command)
    assert (preference(tmp_path), len(server.requests)) == (2.5 / 4, 10)


def test_only_the_named_key_is_sent_and_it_is_never_shown(command, server, tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private")
    monkeypatch.setenv("JUDGE_KEY", "secret")
    server.decide = lambda pair: 401
    assert "401" in refusal(*command)
    assert "secret" not in refusal(*command, "--judge_key_variable", "JUDGE_KEY")
    server.decide = longer
    cli(*command, "--judge_key_variable", "JUDGE_KEY")
    assert ("authorization", "Bearer secret") in server.requests[-1][0]
    assert "private" not in str(server.requests)
    assert not any("secret" in path.read_text() for path in (tmp_path / "report").iterdir())
