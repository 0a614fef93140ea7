"""A local endpoint, and stand-ins for the ways in which providers answer."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from lit_ctg.generation.endpoint import PROBE

THOUGHTS = "dull " * 40


def reply(text=" was good and the film was fine", finish="length", usage=None, **message):
    choice = {"index": 0, "text": text, "finish_reason": finish}
    choice |= {"message": {"role": "assistant", "content": text, **message}}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 7} | (usage or {})}, {}


def rejection(message, status=400, **details):
    return status, {"error": {"message": message, **details}}, {}


@contextmanager
def serving():
    """`answer(body)` gives a status, a body and headers, and `seen` holds the requests. The probe has its own."""
    state = SimpleNamespace(seen=[], probes=[], answer=lambda _: reply(), probe=lambda _: reply("OK", "stop"))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            seen, answer = (state.probes, state.probe) if body.get("messages") == PROBE else (state.seen, state.answer)
            seen.append(SimpleNamespace(body=body, headers=self.headers, path=self.path))
            status, content, headers = answer(body)
            self.send_response(status)
            for name, value in {"content-type": "application/json", **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield state
        finally:
            server.shutdown()


# Each provider takes a request, and the text that its model would write. A word is a token.


def _cut(text, limit):
    words = re.findall(r"\s*\S+", text)
    return ("".join(words[:limit]), "length") if limit is not None and len(words) > limit else (text, "stop")


def _after_thoughts(text, limit):
    return _cut(text, limit and max(0, limit - len(THOUGHTS.split())))


def ollama(body, text):
    return reply(*_cut(text, body.get("max_tokens")))


def limitless(body, text):
    return reply(text, "stop")


def gemini(body, text):
    if "seed" in body:
        return 400, [rejection('Invalid JSON payload received. Unknown name "seed": Cannot find field.')[1]], {}
    return reply(*_after_thoughts(text, body.get("max_tokens")), usage={"total_tokens": 57})


def claude(body, text):
    if "temperature" in body and "top_p" in body:
        return rejection("`temperature` and `top_p` cannot both be specified for this model. Please use only one.")
    return ollama(body, text)


def gpt5(body, text):
    if "max_tokens" in body:
        return rejection("'max_tokens' is not supported. Use 'max_completion_tokens' instead.", param="max_tokens")
    for name in ("temperature", "top_p"):
        if body.get(name, 1) != 1:
            return rejection("Unsupported value. Only the default (1) value is supported.", param=name)
    limit = body.get("max_completion_tokens")
    if limit and limit < 8:
        return rejection("Could not finish the message because max_tokens or model output limit was reached.")
    return reply(*_after_thoughts(text, limit), usage={"completion_tokens_details": {"reasoning_tokens": 40}})


def strict(body, text):
    """Its errors quote the whole request."""
    if "seed" in body:
        return 422, {"detail": [{"loc": ["body", "seed"], "msg": "Extra inputs are not permitted", "input": body}]}, {}
    return ollama(body, text)


def reasoning_content(body, text):
    return reply(*_after_thoughts(text, body.get("max_tokens")), reasoning_content=THOUGHTS)


def reasoning(body, text):
    content, finish = _after_thoughts(text, body.get("max_tokens"))
    return reply(content or None, finish, reasoning=THOUGHTS)


def thinking_part(body, text):
    content, finish = _after_thoughts(text, body.get("max_tokens"))
    return reply([{"type": "thinking", "thinking": THOUGHTS}, {"type": "text", "text": content}], finish)


def inline(body, text):
    return ollama(body, f"<think>\n{THOUGHTS}</think>\n\n{text}")


def closing_tag(body, text):
    return ollama(body, f"{THOUGHTS}</think>\n\n{text}")


THINKERS = [gemini, gpt5, reasoning_content, reasoning, thinking_part, inline, closing_tag]
PROVIDERS = [ollama, limitless, claude, strict, *THINKERS]
