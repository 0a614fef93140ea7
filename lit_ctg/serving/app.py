"""The page and the API as one application."""

from typing import Any

import gradio as gr
from fastapi import FastAPI

from lit_ctg.errors import UserError
from lit_ctg.serving.api import routes
from lit_ctg.serving.guard import Guard, error_response
from lit_ctg.serving.page import CSS, build_page
from lit_ctg.serving.worker import Worker


def build_app(worker: Worker, key: str | None = None) -> Any:
    app = FastAPI(openapi_url=None)
    app.add_exception_handler(UserError, lambda _, error: error_response(error))
    app.include_router(routes(worker))
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])  # none is fetched
    private: dict[str, Any] = dict.fromkeys(
        ("ssr_mode", "enable_monitoring", "mcp_server", "run_history", "show_error", "pwa"), False
    )
    gr.mount_gradio_app(app, build_page(worker), "/", theme=theme, css=CSS, footer_links=[], **private)
    return Guard(app, key, worker.limits.max_body_bytes)
