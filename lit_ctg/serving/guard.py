"""What stands between the network and both the page and the API."""

import base64
import ipaddress
import secrets
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse

from lit_ctg.serving.limits import RefusalError

# Gradio has many more routes, some of which serve, take or fetch files.
ROUTES = ("/", "/health", "/metrics", "/config", "/theme.css", "/favicon.ico", "/manifest.json")
ROUTES += tuple(f"/gradio_api/{name}" for name in ("info", "app_id", "queue/join", "queue/data", "cancel", "reset"))  # type: ignore[assignment]
FOLDERS = ("/v1/", "/assets/", "/static/", "/svelte/", "/gradio_api/heartbeat/")
POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"
KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(str(host)).is_loopback
    return False


def error_body(error: Exception) -> dict[str, Any]:
    """In the shape of OpenAI's API."""
    kind = KINDS.get(getattr(error, "status", 400), "invalid_request_error")
    message = str(error)[:1000].encode(errors="backslashreplace").decode()
    return {"error": {"message": message, "type": kind, "param": getattr(error, "param", None), "code": None}}


def error_response(error: Exception) -> JSONResponse:
    status = getattr(error, "status", 400)
    headers = {401: {"WWW-Authenticate": 'Basic realm="lit_ctg"'}, 429: {"Retry-After": "1"}}.get(status)
    return JSONResponse(error_body(error), status, headers)


class Guard:
    def __init__(self, app: Any, key: str | None, max_body_bytes: int) -> None:
        self.app, self.key, self.max_body_bytes = app, key, max_body_bytes

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await (
                self.app(scope, receive, send) if scope["type"] == "lifespan" else send({"type": "websocket.close"})
            )

        async def send_guarded(message: Any) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(
                    {"Content-Security-Policy": POLICY, "X-Content-Type-Options": "nosniff"}
                )
            await send(message)

        try:
            self.check(scope, Headers(scope=scope))
            pending = [await self.read(receive)]
        except RefusalError as error:
            return await error_response(error)(scope, receive, send_guarded)

        async def replay() -> Any:
            return pending.pop() if pending else await receive()

        return await self.app(scope, replay, send_guarded)

    def check(self, scope: Any, headers: Headers) -> None:
        host, path = headers.get("host", ""), scope["path"]
        try:
            name, origin = urlsplit(f"//{host}").hostname, urlsplit(headers.get("origin", f"//{host}")).netloc
        except ValueError:
            raise RefusalError("The Host or Origin header is not valid.") from None
        # A stranger's domain can be pointed at loopback, and would then count as the same origin.
        if not self.key and not is_loopback(name):
            raise RefusalError("With no key, this server answers only to localhost.", 403)
        is_link = scope["method"] == "GET" and headers.get("sec-fetch-mode") == "navigate"
        if origin != host or (headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_link):
            raise RefusalError("A page from another origin cannot use this server.", 403)
        if self.key and path != "/health" and not secrets.compare_digest(_key_in(headers), self.key.encode()):
            raise RefusalError("Give the server's key, as the API key or as the password.", 401)
        if path.rstrip("/") not in ("", *ROUTES) and (not path.startswith(FOLDERS) or ".." in path):
            raise RefusalError("There is no such page.", 404)
        if int(headers.get("content-length", 0)) > self.max_body_bytes:
            raise self.too_large()

    async def read(self, receive: Any) -> Any:
        """The whole body as one message. One that comes in chunks has no length to check beforehand."""
        body, message = bytearray(), {"more_body": True}
        while message.get("more_body"):
            message = await receive()
            body += message.get("body", b"")  # type: ignore[arg-type]
            if len(body) > self.max_body_bytes:
                raise self.too_large()
        return message | {"body": bytes(body)}

    def too_large(self) -> RefusalError:
        return RefusalError(f"A request may have {self.max_body_bytes:,} bytes. Send less.", 413)


def _key_in(headers: Headers) -> bytes:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":  # from a browser, with any user name
        with suppress(ValueError):
            return base64.b64decode(given).partition(b":")[2]
    return given.encode("latin-1")
