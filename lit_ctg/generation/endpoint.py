"""The one client of an OpenAI-compatible endpoint that the user has named."""

import json
import logging
import os
import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lit_ctg.errors import UserError, first_line, require
from lit_ctg.files import cache_folder, digest, write_text
from lit_ctg.generation.prompts import Messages
from lit_ctg.generation.replies import REFUSED, Reply, error_message, failure, reply_in, without_thoughts

log = logging.getLogger(__name__)
NO_ANSWER = "The endpoint's model reasoned and then wrote nothing. Run again, or turn its reasoning off."
BUDGET_SPENT = "The API budget is spent. Raise it and run again with --resume; what was paid for is cached."
FATAL, REJECTED = (401, 402, 403, 404), (400, 422)
OWN_FIELDS = ("model", "messages", "prompt", "stream", "n", "max_tokens", "max_completion_tokens")
PROBE, PROBE_TOKENS = [{"role": "user", "content": "Reply with the word OK."}], 512


@dataclass
class Question:
    content: str | Messages  # a text goes to /completions, and turns to /chat/completions
    tokens: int | None = None  # the most for the answer, by the server's count. A server may ignore it
    chosen: Mapping[str, Any] = field(default_factory=dict)  # the user's options: to reject one stops the run
    wished: Mapping[str, Any] = field(default_factory=dict)  # our own, which a server that rejects them is spared
    draw: Any = None  # questions that differ only in this are cached apart
    former: str | None = None  # the key under which release 0.2 cached its reply


@dataclass
class Habits:
    """What a server has shown of itself. Each run learns it anew, as the model behind a name can change."""

    limit: str = "max_tokens"  # Ollama reads only this name, and OpenAI's newer models only the other
    rejects: set[str] = field(default_factory=set)
    thinks: bool = False
    begins_in_thought: bool = False  # its chat template holds the opening tag, so only the closing one is seen
    is_probed: bool = False


def check_endpoint(url: str | None, model: str | None, key_variable: str | None, extra: Any, prefix: str) -> None:
    """`prefix` begins the names of the options."""
    address = urlsplit(url or "")
    if address.scheme not in ("http", "https") or not address.hostname or not model:
        raise UserError(f"An endpoint needs --{prefix}url, such as http://localhost:8000/v1, and --{prefix}model.")
    if "@" in address.netloc or address.query:
        raise UserError(
            f"--{prefix}url is saved with the results, so it cannot hold a key. Use --{prefix}key_variable."
        )
    if key_variable and not os.environ.get(key_variable, "").strip():
        raise UserError(f"The environment variable that --{prefix}key_variable names is not set. Export the key in it.")
    if own := [name for name in extra or () if name in OWN_FIELDS]:
        raise UserError(f"--{prefix}extra cannot set {own[0]}, which the client decides. Leave it out.")
    require("openai", "api")


def client_for(url: str, key: str, timeout: float, retries: int) -> Any:
    """A client that sends this key and nothing else of the user's, and follows no redirect.

    Left to itself, it would take a key, account ids and other headers from OPENAI_* variables, for any address.
    It waits as long as Retry-After asks, up to two minutes.
    """

    def strip_headers(request: Any) -> None:
        for name in set(request.headers) - {"host", "accept", "content-type", "content-length", "user-agent"}:
            del request.headers[name]
        if key:
            request.headers["authorization"] = f"Bearer {key}"

    openai = require("openai", "api")
    http = openai.DefaultHttpxClient(follow_redirects=False, event_hooks={"request": [strip_headers]})
    return openai.OpenAI(base_url=url, api_key="unused", http_client=http, timeout=timeout, max_retries=retries)


@dataclass(eq=False)
class Endpoint:
    """A question that fails gets a reply with an error. A fault that would fail them all raises UserError."""

    url: str
    model: str
    key_variable: str | None
    prefix: str  # of the options that messages name
    timeout: float = 120
    retries: int = 2
    concurrency: int = 4
    thinking_tokens: int = 4096  # added to the limit of a model that reasons
    budget_requests: int | None = None
    budget_tokens: int | None = None
    usage: Counter[str] = field(default_factory=Counter)  # of requests and tokens, to which the budgets apply
    habits: Habits = field(default_factory=Habits)

    def __post_init__(self) -> None:
        self._key = os.environ[self.key_variable].strip() if self.key_variable else ""
        self._client = client_for(self.url, self._key, self.timeout, self.retries)
        self._lock, self._probing, self._has_tried_probe = threading.Lock(), threading.Lock(), False
        weakref.finalize(self, self._client.close)

    def ask(self, questions: Iterable[Question], is_usable: Callable[[str], Any] = lambda _: True) -> list[Reply]:
        """Only a usable answer is cached, so a rerun asks again for the others."""
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            return list(pool.map(lambda question: self._reply(question, is_usable), questions))
        finally:  # after an error or Ctrl-C, nothing more is sent
            pool.shutdown(cancel_futures=True)

    def _reply(self, question: Question, is_usable: Callable[[str], Any]) -> Reply:
        asked = question.content, question.tokens, question.chosen, question.wished, question.draw
        path = _entry(digest(self.url, self.model, *asked))
        if path.exists():
            self._count(cached_requests=1)
            return Reply(*json.loads(path.read_bytes()))
        self._probe(question)
        reply = self._former(question) or self._answer(question)
        if not reply.error and is_usable(reply.text):
            write_text(path, json.dumps(reply))
        return reply

    def _former(self, question: Question) -> Reply | None:
        if not (question.former and (path := _entry(question.former)).exists()):
            return None
        reply = self._without_thoughts(Reply(*json.loads(path.read_bytes())))
        if reply.is_starved:
            return None
        self._count(cached_requests=1)
        return reply

    def _probe(self, question: Question) -> None:
        """Thoughts with no opening tag, cut off before the closing one, look like text. A whole reply shows them."""
        if not question.tokens or isinstance(question.content, str) or question.content[-1]["role"] == "assistant":
            return
        with self._probing:
            if not (self.habits.is_probed or self._has_tried_probe):
                probe = Question(PROBE, PROBE_TOKENS, question.chosen, question.wished)
                self.habits.is_probed = self._send(probe, PROBE_TOKENS).error in (None, REFUSED)
                self._has_tried_probe = True

    def _answer(self, question: Question) -> Reply:
        """A limit that was spent on reasoning is raised by the allowance, once."""
        tokens = question.tokens
        limits = [tokens] * (not self.habits.thinks) + [tokens and tokens + self.thinking_tokens]
        for limit in dict.fromkeys(limits):
            if not (reply := self._send(question, limit)).is_starved:
                return reply
        if reply.text.strip():
            return reply
        remedy = f"Raise --{self.prefix}thinking_tokens, or lower" if question.tokens else "Lower"
        cut_off = (
            "The reply reached its token limit with no new text, as when a model reasons at length. "
            f"{remedy} its reasoning effort with --{self.prefix}extra."
        )
        return failure(cut_off if reply.finish_reason == "length" else NO_ANSWER)

    def _send(self, question: Question, limit: int | None) -> Reply:
        openai, is_chat = require("openai", "api"), not isinstance(question.content, str)
        if not self._reserve():
            return failure(BUDGET_SPENT)
        while True:
            wished = {name: value for name, value in question.wished.items() if name not in self.habits.rejects}
            body = {"model": self.model, "messages" if is_chat else "prompt": question.content, **wished}
            body |= {**question.chosen, **({self.habits.limit if is_chat else "max_tokens": limit} if limit else {})}
            try:
                answer = self._client.post(
                    "/chat/completions" if is_chat else "/completions", body=body, cast_to=object
                )
                self._count(**{f"requests_without_{name}": 1 for name in question.wished if name not in body})
                return self._without_thoughts(self._read(answer, body, limit))
            except openai.APITimeoutError:
                return failure(f"The endpoint timed out. Raise --{self.prefix}timeout, and run again with --resume.")
            except openai.APIConnectionError as error:
                raise self._unusable(first_line(error)) from None
            except openai.APIStatusError as error:
                if reply := self._after_error(error.status_code, error.body, question, body):
                    return reply
            except AttributeError, LookupError, TypeError, ValueError:
                return failure(f"The endpoint's reply is not in OpenAI's format. Check --{self.prefix}url.")

    def _after_error(self, status: int, error: Any, question: Question, body: dict[str, Any]) -> Reply | None:
        """None where the request should be sent again in another form."""
        said, reason = error_message(error), f"Error {status}: {self._shown(error)}"
        if status in FATAL:
            raise self._unusable(reason)
        if status not in REJECTED:
            return failure(f"The endpoint failed. {reason}")
        details = error if isinstance(error, dict) else {}
        if details.get("code") in ("content_filter", "content_policy_violation"):
            return failure(REFUSED)
        if "output limit was reached" in said:  # OpenAI's answer when reasoning leaves no room
            return Reply("", "length", has_thought=True)
        named = {name for name in body if re.search(rf"\b{re.escape(name)}\b", f"{details.get('param')} {said}")}
        if question.tokens and {"messages", "max_tokens"} <= body.keys() and "max_completion_tokens" in said:
            self.habits.limit = "max_completion_tokens"
        elif ours := named & (question.wished.keys() - question.chosen.keys()):
            with self._lock:
                for name in sorted(ours - self.habits.rejects):
                    log.warning("%s rejects %s, so it is left out. Its replies may not repeat.", self.url, name)
                self.habits.rejects |= ours
        elif theirs := sorted(named & question.chosen.keys()):
            raise UserError(f"{self.url} rejects {' with '.join(theirs)}. Leave it out, or change it. {reason}")
        elif self.habits.thinks and question.tokens and re.search(r"max_\w*tokens|context", said):
            return failure(f"The endpoint failed. Try a lower --{self.prefix}thinking_tokens. {reason}")
        else:
            return failure(f"The endpoint failed. {reason}")
        return None

    def _read(self, answer: Any, body: dict[str, Any], limit: int | None) -> Reply:
        if answer.get("error"):  # a gateway may pass on a failure with status 200
            return failure(f"The endpoint failed. {self._shown(answer)}")
        # An endpoint that does not count is charged the most that it could have used.
        used = answer.get("usage") or {"prompt_tokens": len(json.dumps(body).encode()), "completion_tokens": limit}
        read, written, total = (used.get(f"{name}_tokens") or 0 for name in ("prompt", "completion", "total"))
        self._count(prompt_tokens=read, generated_tokens=max(written, total - read))
        reasoned = (used.get("completion_tokens_details") or {}).get("reasoning_tokens")
        uncounted = read and total > read + written  # Gemini counts its thoughts in the total alone
        return reply_in(answer["choices"][0], "messages" in body, bool(reasoned or uncounted))

    def _without_thoughts(self, reply: Reply) -> Reply:
        reply, was_unopened = without_thoughts(reply)
        with self._lock:
            self.habits.thinks |= reply.has_thought
            self.habits.begins_in_thought |= was_unopened
        if self.habits.begins_in_thought and reply.finish_reason == "length" and not reply.has_thought:
            return reply._replace(text="", has_thought=True)
        return reply

    def _reserve(self) -> bool:
        with self._lock:
            spent = self.usage["prompt_tokens"] + self.usage["generated_tokens"]
            limits = ((self.usage["requests"], self.budget_requests), (spent, self.budget_tokens))
            if any(limit is not None and used >= limit for used, limit in limits):
                return False
            self.usage["requests"] += 1
            return True

    def _count(self, **amounts: int) -> None:
        with self._lock:
            self.usage.update(amounts)

    def _shown(self, error: Any) -> str:
        """Some servers quote the key that they refuse."""
        said = error_message(error)
        return " ".join((said.replace(self._key, "[key]") if self._key else said).split())[:300]

    def _unusable(self, reason: str) -> UserError:
        remedy = f"Check --{self.prefix}url, --{self.prefix}model and --{self.prefix}key_variable."
        return UserError(f"{self.url} cannot be used. {reason.rstrip('.')}. {remedy}")


def _entry(key: str) -> Path:
    return cache_folder() / "api" / key[:2] / f"{key}.json"
