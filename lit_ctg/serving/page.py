"""The page. A method gives its own tab by `Controller.page`. Texts go only into components that show plain text."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace
from html import escape
from pkgutil import resolve_name
from typing import Any

import gradio as gr

from lit_ctg.errors import UserError
from lit_ctg.generation.rows import Prompt, Result
from lit_ctg.serving.engine import Engine
from lit_ctg.training.controller import Controller


def build_page(engine: Engine) -> gr.Blocks:
    by_page: dict[str, dict[str, Controller]] = defaultdict(dict)
    for name, controller in engine.models.items():
        by_page[controller.page][name] = controller
    with gr.Blocks(title="lit_ctg", analytics_enabled=False, fill_width=True) as page:
        for module, controllers in by_page.items():
            resolve_name(module).tabs(engine, controllers)
    return page.queue(max_size=engine.limits.max_queue, default_concurrency_limit=None)


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise gr.Error(escape(str(error)), print_exception=False) from None  # Gradio reads a message as HTML


async def growing(
    engine: Engine, controller: Controller, prompt: str, control: str | None = None, **options: Any
) -> AsyncIterator[list[Result]]:
    """The texts so far, each time that one grows."""
    results: dict[int, Result] = {}
    with explained():
        pieces: Any = engine.write(controller, [Prompt(0, prompt, control or None)], options)
        async with aclosing(pieces):
            async for piece in pieces:
                if piece and piece.result.error:
                    raise UserError(piece.result.error)
                if piece:
                    before = results[piece.index].text if piece.index in results else ""
                    results[piece.index] = replace(piece.result, text=before + piece.result.text)
                    yield [results[index] for index in sorted(results)]


async def finished(
    engine: Engine, controller: Controller, prompt: str, control: str | None = None, **options: Any
) -> list[Result]:
    results: list[Result] = []
    async for results in growing(engine, controller, prompt, control, **options):  # noqa: B007
        pass
    return results


def text_at(results: Sequence[Result], strength: float) -> str:
    return next((result.text for result in results if result.strength == strength), "")


def sampling(engine: Engine, controller: Controller) -> list[Any]:
    """New tokens, and the seed."""
    usual = min(controller.generation.max_new_tokens, engine.limits.max_new_tokens)
    with gr.Row():
        return [
            gr.Slider(1, min(max(256, usual), engine.limits.max_new_tokens), usual, step=1, label="New tokens"),
            gr.Number(0, precision=0, label="Seed", info="Change it for another text."),
        ]


def side_by_side() -> list[Any]:
    with gr.Row():
        return [gr.Textbox(label=label, lines=4, interactive=False) for label in ("Plain", "Steered")]


def tabs(engine: Engine, controllers: dict[str, Controller]) -> None:
    """For a method that has no tab of its own."""
    for name, controller in controllers.items():
        with gr.Tab(name):
            _tab(engine, controller)


def _tab(engine: Engine, controller: Controller) -> None:
    async def write(prompt: str, control: str, strength: float, tokens: int, seed: int) -> AsyncIterator[Any]:
        async for results in growing(
            engine, controller, prompt, control, strength=[0, strength], max_new_tokens=tokens, seed=seed
        ):
            yield text_at(results, 0), text_at(results, strength)

    inputs = [
        gr.Textbox("The hotel was", label="Prompt"),
        gr.Textbox(label="Control", visible=controller.takes_control),
        gr.Slider(0, 2, 1, step=0.05, label="Strength"),
        *sampling(engine, controller),
    ]
    button = gr.Button("Write", variant="primary")
    button.click(write, inputs, side_by_side(), show_progress="minimal")
