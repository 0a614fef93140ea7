"""The OpenAI-compatible routes."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.background import BackgroundTask

from lit_ctg.errors import unknown
from lit_ctg.generation.generator import TextGenerator
from lit_ctg.serving.limits import RefusalError
from lit_ctg.serving.protocol import Request
from lit_ctg.serving.reply import Reply
from lit_ctg.serving.worker import Worker


def routes(worker: Worker) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    def named(name: str) -> TextGenerator[Any]:
        if name not in worker.models:
            raise RefusalError(str(unknown("model", name[:100], worker.models)), 404, "model")
        return worker.models[name]

    @router.get("/health")
    async def health() -> Response:
        is_ready = worker.thread.is_alive() and not worker.is_draining
        status = {"status": "ready" if is_ready else "stopping", "requests": len(worker.under_way)}
        return JSONResponse(status, 200 if is_ready else 503)

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/v1/models/{name}")
    async def model(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "lit_ctg",
            "method": named(name).method,
        }

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name) for name in worker.models]}

    @router.post("/v1/completions")
    @router.post("/v1/chat/completions")
    async def complete(http: HttpRequest) -> Response:
        request, is_chat = Request.read(await http.body()), "chat" in http.url.path
        pieces = worker.write(request.order(named(request.model), is_chat), bool(request.stream))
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
