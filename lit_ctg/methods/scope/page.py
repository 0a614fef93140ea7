"""ScoPE's tab: each block before and after editing."""

from collections.abc import AsyncGenerator
from typing import Any

import gradio as gr

from lit_ctg.serving.page import Actions, growing, heading, sampling, shown
from lit_ctg.serving.worker import Worker

UNEDITED = "At strength 0 the backbone writes alone, and nothing is edited."


def tabs(worker: Worker, editors: dict[str, Any]) -> None:
    for name, editor in editors.items():
        with gr.Tab(name):
            heading({name: editor})
            _tab(worker, editor)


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


def _tab(worker: Worker, editor: Any) -> None:
    async def write(prompt: str, strength: float, tokens: int, seed: int) -> AsyncGenerator[Any]:
        options: dict[str, Any] = {
            "strength": strength,
            "max_new_tokens": tokens,
            "seed": seed,
            "num_samples": 1,
            "show_edits": True,
        }
        async for (result,) in growing(worker, editor, prompt, **options):
            blocks = list(result.columns.get("blocks", []))
            sides = [_marked(blocks, side) if strength else [(UNEDITED, None)] for side in ("drafted", "edited")]
            yield shown(result), *sides

    inputs: list[Any] = [
        gr.Textbox("I bought this last week, and", label="Prompt"),
        gr.Slider(0, 2, 1, step=0.05, label="Strength"),
    ]
    inputs += sampling(worker, editor)
    actions = Actions()
    button, text = actions.buttons(), gr.Textbox(label="Text", lines=4, interactive=False)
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
    actions.on([button.click, inputs[0].submit], write, inputs, [text, *sides])
