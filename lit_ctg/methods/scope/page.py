"""ScoPE's tab: each block before and after editing."""

from collections.abc import AsyncIterator
from typing import Any

import gradio as gr

from lit_ctg.serving.engine import Engine
from lit_ctg.serving.page import growing, sampling


def tabs(engine: Engine, editors: dict[str, Any]) -> None:
    for name, editor in editors.items():
        with gr.Tab(name):
            _tab(engine, editor)


def _marked(blocks: list[dict[str, list[str]]], side: str) -> list[tuple[str, str | None]]:
    """A line for each block."""
    pieces: list[tuple[str, str | None]] = []
    for number, block in enumerate(blocks, start=1):
        changes = zip(block[side], block["drafted"], block["edited"], strict=True)
        pieces += [
            (f"{number}. ", None),
            *((text.replace("\n", " "), None if old == new else side) for text, old, new in changes),
            ("\n", None),
        ]
    return pieces


def _tab(engine: Engine, editor: Any) -> None:
    async def write(prompt: str, strength: float, tokens: int, seed: int) -> AsyncIterator[Any]:
        options: dict[str, Any] = {
            "strength": strength,
            "max_new_tokens": tokens,
            "seed": seed,
            "num_samples": 1,
            "show_edits": True,
        }
        async for (result,) in growing(engine, editor, prompt, **options):
            blocks = list(result.columns.get("blocks", []))
            yield result.text, _marked(blocks, "drafted"), _marked(blocks, "edited")

    inputs = [
        gr.Textbox("I bought this last week, and", label="Prompt"),
        gr.Slider(0, 2, 1, step=0.05, label="Strength"),
    ]
    inputs += sampling(engine, editor)
    button, text = gr.Button("Write", variant="primary"), gr.Textbox(label="Text", lines=4, interactive=False)
    with gr.Row():
        sides = [
            gr.HighlightedText(
                label=label,
                color_map={"drafted": "red", "edited": "green"},
                show_inline_category=False,
                combine_adjacent=True,
            )
            for label in ("Each block as drafted", "Each block as edited")
        ]
    button.click(write, inputs, [text, *sides], show_progress="minimal")
