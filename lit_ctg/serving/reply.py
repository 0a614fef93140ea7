"""A request's pieces as OpenAI's reply, whole or streamed."""

import json
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing
from itertools import accumulate
from typing import Any

from lit_ctg.errors import UserError
from lit_ctg.serving.guard import error_body
from lit_ctg.serving.limits import RefusalError
from lit_ctg.serving.protocol import Request
from lit_ctg.serving.worker import Piece


class Reply:
    def __init__(self, request: Request, is_chat: bool) -> None:
        self.request, self.is_chat, self.is_streamed = request, is_chat, bool(request.stream)
        self.counts_stream = bool(request.stream_options and request.stream_options.include_usage)
        kind = "chat.completion" + ".chunk" * self.is_streamed if is_chat else "text_completion"
        self.head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": request.model,
        }
        self.latest: dict[int, Piece] = {}
        self.offsets: Counter[int] = Counter()

    def choice(self, piece: Piece) -> dict[str, Any]:
        result, is_first = piece.result, piece.number not in self.latest
        self.latest[piece.number] = piece._replace(tokens=0) if self.request.only_echoes else piece
        if result.error:
            raise RefusalError(result.error, 422)
        details, text, finish_reason = dict(result.columns), result.text, result.finish_reason
        logprobs = details.pop("logprobs", None)
        if self.request.only_echoes:
            text, logprobs, finish_reason = "", logprobs and [], "length"
        if self.request.echo:
            echoed = details.pop("prompt_logprobs", None)
            if is_first:
                text, logprobs = result.context + text, echoed and echoed + logprobs
        choice: dict[str, Any] = {"index": piece.number, "finish_reason": finish_reason, "logprobs": None}
        choice |= {"details": details} if finish_reason and details else {}
        if logprobs is not None:
            choice["logprobs"] = _chat_logprobs(logprobs) if self.is_chat else self._logprobs(piece.number, logprobs)
        if not self.is_chat:
            return choice | {"text": text}
        message = {"content": text} | ({"role": "assistant"} if is_first else {})
        return choice | {"delta" if self.is_streamed else "message": message}

    def _logprobs(self, number: int, entries: list[dict[str, Any]]) -> dict[str, Any]:
        *offsets, self.offsets[number] = accumulate(
            (len(each["token"]) for each in entries), initial=self.offsets[number]
        )
        # Parts of characters are all spelled alike, and the likeliest of them stands.
        tops = ({each["token"]: each["logprob"]} | dict(reversed(each["top"])) for each in entries)
        return {
            "tokens": [each["token"] for each in entries],
            "token_logprobs": [each["logprob"] for each in entries],
            "top_logprobs": [None if None in top.values() else top for top in tops],
            "text_offset": offsets,
        }

    def usage(self) -> dict[str, int]:
        """A prompt counts once, however many samples it has."""
        prompt = sum(piece.prompt_tokens for piece in self.latest.values() if piece.result.sample == 0)
        written = sum(piece.tokens for piece in self.latest.values())
        return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}

    async def whole(self, pieces: Any) -> dict[str, Any]:
        async with aclosing(pieces):
            choices = [self.choice(piece) async for piece in pieces]
        return self.head | {"choices": sorted(choices, key=lambda choice: choice["index"]), "usage": self.usage()}

    async def events(self, pieces: Any) -> AsyncIterator[str]:
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    yield _event(self.head | {"choices": [self.choice(piece)]})
            if self.counts_stream:
                yield _event(self.head | {"choices": [], "usage": self.usage()})
        except UserError as error:
            yield _event(error_body(error))
        yield "data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _chat_logprobs(entries: list[dict[str, Any]]) -> dict[str, Any]:
    def entry(token: str, logprob: float) -> dict[str, Any]:
        return {"token": token, "logprob": logprob, "bytes": None if "\ufffd" in token else list(token.encode())}

    return {
        "content": [
            entry(each["token"], each["logprob"]) | {"top_logprobs": [entry(*other) for other in each["top"]]}
            for each in entries
        ]
    }
