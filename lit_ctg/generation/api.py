"""A backbone behind an OpenAI-compatible API."""

import json
import os
import re
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lit_ctg.errors import UserError, first_line, require
from lit_ctg.files import cache_folder, digest, write_text
from lit_ctg.generation.drafts import Draft, Request
from lit_ctg.generation.endpoint import check_endpoint, client_for
from lit_ctg.generation.rows import Messages, as_turns, with_system
from lit_ctg.generation.settings import ApiSettings

CONTINUE = "You complete texts. Write what comes next in the given text, and nothing else. Write 128 tokens or more."
BEGIN = "Write a long text that begins: {}"
GO_ON = "Go on from exactly where your reply stopped, and repeat nothing."
BUDGET_SPENT = "The API budget is spent. Raise it and run again with --resume; what was paid for is cached."
ECHO_WORDS = 3  # a reply that opens with so many of the text's last words is repeating them
FATAL = (401, 403, 404)


def check_api(settings: ApiSettings) -> None:
    check_endpoint(settings.api_url, settings.api_model, settings.api_key_variable, "api_")
    if settings.top_k:
        raise UserError("The API has no top_k. Set --top_k 0.")
    if settings.chat and settings.api == "completions":
        raise UserError("--chat needs --api chat.")


def conversation(request: Request, settings: ApiSettings) -> Messages:
    """A plain prompt takes the ScoPE paper's form: a system turn that asks for more, and the text between markers."""
    content, text = request.row.prompt.content, request.text
    if isinstance(content, str) and not settings.chat:
        asked = BEGIN.format(content) if settings.prefill else f"[Text] {content}{text} [Continuation]"
        turns = with_system(asked, CONTINUE)
        text = content + text if settings.prefill else ""
    else:
        turns = as_turns(content)
    turns = with_system(turns, settings.instruction) if settings.instruction else turns
    if not text:
        return turns
    return [
        *turns,
        {"role": "assistant", "content": text},
        *[{"role": "user", "content": GO_ON}] * (not settings.prefill),
    ]


def joined(before: str, reply: str, is_prefilled: bool) -> str:
    """What a chat's reply adds to the text before it. Replies may repeat that text, and lose their leading space."""
    if is_prefilled:
        return reply.removeprefix(before) if reply.startswith(before) else reply.removeprefix(before.strip())
    reply = re.sub(r" ?\[(Text|Continuation)\]", "", reply).lstrip()
    words = list(re.finditer(r"\S+", before))
    for word in words[: max(1, len(words) - ECHO_WORDS + 1)]:
        if re.match(rf"{re.escape(before[word.start() :].rstrip())}(?!\w)", reply):
            rest = reply[len(before[word.start() :].rstrip()) :]
            return rest.lstrip() if before[-1].isspace() else rest
    needs_space = before and reply and not before[-1].isspace() and reply[0] not in ".,;:!?)"
    return f" {reply}" if needs_space else reply


class ApiDrafter:
    """`usage` counts requests and tokens, and the budgets apply to it."""

    def __init__(self, settings: ApiSettings, usage: Counter[str]) -> None:
        self.settings, self.usage, self.lock = settings, usage, threading.Lock()
        self.whole_words = settings.api == "chat" and not settings.prefill
        url = str(settings.api_url)
        self.client = client_for(url, settings.api_key_variable, settings.api_timeout, settings.api_retries)
        weakref.finalize(self, self.client.close)

    def draft(self, requests: Sequence[Request]) -> list[Draft]:
        pool = ThreadPoolExecutor(self.settings.api_concurrency)
        try:
            return list(pool.map(self._draft, requests))
        finally:  # after an error or Ctrl-C, nothing more is sent
            pool.shutdown(cancel_futures=True)

    def _body(self, request: Request) -> dict[str, Any]:
        settings, row = self.settings, request.row
        body = {
            "model": settings.api_model,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "seed": int(digest(row.settings.seed, str(row.prompt.id), row.sample, request.draw), 16) % 2**31,
        }
        if settings.api == "chat":
            return body | {"messages": conversation(request, settings), "max_completion_tokens": request.tokens}
        cue = f"{settings.instruction}\n\n" if settings.instruction else ""
        return body | {"prompt": f"{cue}{row.prompt.content}{request.text}", "max_tokens": request.tokens}

    def _draft(self, request: Request) -> Draft:
        settings, row, body = self.settings, request.row, self._body(request)
        key = digest(settings.api_url, body, row.settings.seed, str(row.prompt.id), row.sample, request.draw)
        path = cache_folder() / "api" / key[:2] / f"{key}.json"
        if path.exists():
            reply = Draft(*json.loads(path.read_bytes()))
            self._count(cached_requests=1)
        else:
            reply = self._ask(body)
            if not reply.error:
                write_text(path, json.dumps(reply))
        if settings.api == "completions" or reply.error:
            return reply
        prompt = row.prompt.content if isinstance(row.prompt.content, str) and not settings.chat else ""
        added = joined(prompt + request.text, reply.text, settings.prefill)
        if reply.text.strip() and not (added.strip() or request.text or settings.prefill):
            return Draft("", "length")  # it only repeated the prompt, which is a miss and not the end of a text
        return reply._replace(text=added)

    def _ask(self, body: dict[str, Any]) -> Draft:
        openai, settings = require("openai", "api"), self.settings
        with self.lock:
            spent = self.usage["prompt_tokens"] + self.usage["generated_tokens"]
            limits = ((self.usage["requests"], settings.budget_requests), (spent, settings.budget_tokens))
            if any(limit is not None and used >= limit for used, limit in limits):
                return Draft("", "error", BUDGET_SPENT)
            self.usage["requests"] += 1
        try:
            response = (self.client.chat if settings.api == "chat" else self.client).completions.create(**body)
            return self._read(response, body)
        except openai.APITimeoutError:
            return Draft("", "error", "The endpoint timed out. Raise --api_timeout, and run again with --resume.")
        except openai.APIError as error:
            reason = self._without_key(error)
            if getattr(error, "status_code", None) in FATAL or isinstance(error, openai.APIConnectionError):
                remedy = "Check --api_url, --api_model and --api_key_variable."
                raise UserError(f"{settings.api_url} cannot be used: {reason} {remedy}") from None
            return Draft("", "error", f"The endpoint failed: {reason}")
        except (AttributeError, IndexError, TypeError, ValueError):
            return Draft("", "error", "The endpoint's reply is not in OpenAI's format. Check --api_url and --api.")

    def _read(self, response: Any, body: dict[str, Any]) -> Draft:
        # An endpoint that does not count is charged the most that it could have used.
        most = len(json.dumps(body).encode()), body.get("max_tokens") or body["max_completion_tokens"]
        used = (response.usage.prompt_tokens, response.usage.completion_tokens) if response.usage else most
        self._count(prompt_tokens=used[0], generated_tokens=used[1])
        choice = response.choices[0]
        message = choice.message if self.settings.api == "chat" else None
        if choice.finish_reason == "content_filter" or getattr(message, "refusal", None):
            return Draft("", "error", "The endpoint refused to continue this text.")
        text = ((message.content if message else choice.text) or "").encode(errors="ignore").decode()
        if choice.finish_reason == "length":
            return Draft(text.rstrip("\ufffd"), "length")  # it may be cut off inside a character
        return Draft(text, "stop")

    def _count(self, **amounts: int) -> None:
        with self.lock:
            self.usage.update(amounts)

    def _without_key(self, error: Exception) -> str:
        """Some servers quote the key that they refuse."""
        key = os.environ.get(self.settings.api_key_variable or "", "").strip()
        return first_line(Exception(str(error).replace(key, "[key]") if key else error))
