"""The page and the API as one application."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI

from lit_ctg.errors import UserError
from lit_ctg.serving.api import routes
from lit_ctg.serving.engine import Engine
from lit_ctg.serving.guard import Guard, error_response
from lit_ctg.serving.page import build_page


def model_names(paths: Sequence[str]) -> list[str]:
    """A run's name for its last.ckpt, and otherwise the file's."""
    names = []
    for path in (Path(path).absolute() for path in paths):
        run = path.parents[1].name if path.parent.name == "checkpoints" else ""
        names.append(run if run and path.stem == "last" else "-".join(filter(None, (run, path.stem))))
    return names


def build_app(engine: Engine, key: str | None = None) -> Any:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        engine.thread.start()
        yield
        engine.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_exception_handler(UserError, lambda _, error: error_response(error))
    app.include_router(routes(engine))
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])  # none is fetched
    private: dict[str, Any] = dict.fromkeys(
        ("ssr_mode", "enable_monitoring", "mcp_server", "run_history", "show_error", "pwa"), False
    )
    gr.mount_gradio_app(app, build_page(engine), "/", theme=theme, footer_links=[], **private)
    return Guard(app, key, engine.limits.max_body_bytes)
