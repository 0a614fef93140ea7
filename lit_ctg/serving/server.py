"""Starting and stopping. Nothing slow is imported here, so that the server can answer while it loads."""

import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import uvicorn

from lit_ctg.serving.guard import error_response
from lit_ctg.serving.limits import RefusalError


class _Loading(BaseHTTPRequestHandler):
    timeout = 5

    def do_GET(self) -> None:
        if (length := self.headers.get("content-length", "")).isdecimal():  # an unread body would reset the connection
            self.rfile.read(min(int(length), 1 << 20))
        body = error_response(RefusalError("The models are loading. Try again shortly.", 503)).body
        body = b'{"status": "loading", "requests": 0}' if self.path == "/health" else body
        self.send_response(503)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_: Any) -> None:
        pass


@contextmanager
def loading(listener: socket.socket) -> Iterator[None]:
    """Meanwhile, every request gets a 503."""
    with ThreadingHTTPServer(("", 0), _Loading, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener.dup()
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class Server(uvicorn.Server):
    """On a signal it lets `drain` end the requests under way, before it closes their connections."""

    def __init__(self, app: Any, drain: Callable[[Callable[[], bool]], Awaitable[None]]) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2))
        self.drain = drain

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.drain(lambda: self.force_exit)
        await super().shutdown(sockets)
