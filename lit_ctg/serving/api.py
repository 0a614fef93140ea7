"""The OpenAI-compatible routes."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.background import BackgroundTask

from lit_ctg.errors import UserError, unknown
from lit_ctg.serving.engine import Engine, Piece
from lit_ctg.serving.guard import error_body
from lit_ctg.serving.limits import RefusalError
from lit_ctg.serving.protocol import Request
from lit_ctg.training.controller import Controller


def routes(engine: Engine) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    def named(name: str) -> Controller:
        if name not in engine.models:
            raise RefusalError(str(unknown("model", name[:100], engine.models)), 404, "model")
        return engine.models[name]

    @router.get("/health")
    async def health() -> Response:
        is_ready = engine.is_ready.is_set() and engine.thread.is_alive()
        return JSONResponse(
            {"status": "ready" if is_ready else "loading", "requests": engine.under_way}, 200 if is_ready else 503
        )

    @router.get("/v1/models/{name}")
    async def model(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "lit_ctg",
            "method": type(named(name)).__name__,
        }

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name) for name in engine.models]}

    @router.post("/v1/completions")
    @router.post("/v1/chat/completions")
    async def complete(http: HttpRequest) -> Response:
        request, is_chat = Request.read(await http.body()), "chat" in http.url.path
        controller = named(request.model)
        pieces: Any = engine.write(
            controller, request.prompts(controller, is_chat), request.options(controller), bool(request.stream)
        )
        await anext(pieces)  # so that a refusal still gets its own status
        reply = Reply(request, is_chat)
        if request.stream:
            return StreamingResponse(
                reply.events(pieces), media_type="text/event-stream", background=BackgroundTask(_close, pieces)
            )
        # After the body, the next message says that the client has gone.
        whole, gone = asyncio.ensure_future(reply.whole(pieces)), asyncio.ensure_future(http.receive())
        done, pending = await asyncio.wait((whole, gone), return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        return JSONResponse(whole.result()) if whole in done else Response(status_code=499)

    @router.api_route("/v1/{path:path}", methods=["GET", "POST", "PUT", "DELETE"])
    async def other(path: str) -> Response:
        raise RefusalError("This server has GET /v1/models, and POST /v1/completions and /v1/chat/completions.", 404)

    return router


async def _close(pieces: Any) -> None:
    await pieces.aclose()


class Reply:
    def __init__(self, request: Request, is_chat: bool) -> None:
        self.is_chat, self.is_streamed = is_chat, bool(request.stream)
        self.counts_stream = bool(request.stream_options and request.stream_options.include_usage)
        kind = "chat.completion" + ".chunk" * self.is_streamed if is_chat else "text_completion"
        self.head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": request.model,
        }
        self.latest: dict[int, Piece] = {}

    def choice(self, piece: Piece) -> dict[str, Any]:
        result, is_first = piece.result, piece.index not in self.latest
        self.latest[piece.index] = piece
        if result.error:
            raise RefusalError(result.error, 422)
        choice: dict[str, Any] = {"index": piece.index, "finish_reason": result.finish_reason, "logprobs": None}
        choice |= {"details": result.columns} if result.finish_reason and result.columns else {}
        if not self.is_chat:
            return choice | {"text": result.text}
        message = {"content": result.text} | ({"role": "assistant"} if is_first else {})
        return choice | {"delta" if self.is_streamed else "message": message}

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
