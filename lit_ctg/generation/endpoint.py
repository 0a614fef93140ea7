"""An OpenAI-compatible endpoint that the user has named, and nothing else."""

import os
from typing import Any
from urllib.parse import urlsplit

from lit_ctg.errors import UserError, require


def check_endpoint(url: str | None, model: str | None, key_variable: str | None, prefix: str) -> None:
    """`prefix` begins the names of the three options."""
    address = urlsplit(url or "")
    if address.scheme not in ("http", "https") or not address.hostname or not model:
        raise UserError(f"An endpoint needs --{prefix}url, such as http://localhost:8000/v1, and --{prefix}model.")
    if "@" in address.netloc or address.query:
        raise UserError(
            f"--{prefix}url is saved with the results, so it cannot hold a key. Use --{prefix}key_variable."
        )
    if key_variable and not os.environ.get(key_variable, "").strip():
        raise UserError(f"The environment variable that --{prefix}key_variable names is not set. Export the key in it.")
    require("openai", "api")


def client_for(url: str, key_variable: str | None, timeout: float = 120, retries: int = 2) -> Any:
    """A client that sends the named key and nothing else of the user's, and follows no redirect.

    Left to itself, it would take a key, account ids and other headers from OPENAI_* variables, for any address.
    It waits as long as Retry-After asks, up to two minutes.
    """

    def strip_headers(request: Any) -> None:
        for name in set(request.headers) - {"host", "accept", "content-type", "content-length", "user-agent"}:
            del request.headers[name]
        if key_variable:
            request.headers["authorization"] = f"Bearer {os.environ[key_variable].strip()}"

    openai = require("openai", "api")
    http = openai.DefaultHttpxClient(follow_redirects=False, event_hooks={"request": [strip_headers]})
    return openai.OpenAI(base_url=url, api_key="unused", http_client=http, timeout=timeout, max_retries=retries)
