"""The page. A method gives its own tab by its `page`. Texts go only into components that show plain text."""

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace
from html import escape
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import gradio as gr

from lit_ctg.errors import TooLongError, UserError
from lit_ctg.generation.generator import TextGenerator
from lit_ctg.generation.prompts import Prompt, Result
from lit_ctg.serving.orders import Order
from lit_ctg.serving.worker import Worker

ENDED = "[The model ended the text at once. Try another seed or prompt.]"
# Gradio breaks marked text anywhere, and in dark mode may write it in white on the marks' light colours.
CSS = """
.textfield, .textfield * { word-break: normal !important; overflow-wrap: break-word; }
.token.highlighted, .legend-item { color: black !important; }
"""


def build_page(worker: Worker) -> gr.Blocks:
    by_page: dict[str, dict[str, TextGenerator[Any]]] = defaultdict(dict)
    for name, generator in worker.models.items():
        by_page[generator.page][name] = generator
    with gr.Blocks(title="lit_ctg", analytics_enabled=False, fill_width=True) as page:
        for module, generators in by_page.items():
            resolve_name(module).tabs(worker, generators)
    return page.queue(max_size=worker.limits.max_queue, default_concurrency_limit=None)


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        message = re.sub(r"^Row 1 \(id 0\): (.)", lambda found: found[1].upper(), str(error))
        if isinstance(error, TooLongError):
            message = "The prompt and the new tokens do not fit the model. Shorten Prompt, or lower New tokens."
        raise gr.Error(escape(message), print_exception=False) from None  # Gradio reads a message as HTML


class Actions:
    """What fills a tab's outputs. A visitor's last action wins: it stops the one before, as the Stop button does."""

    def __init__(self) -> None:
        self.latest: dict[str | None, asyncio.Event] = {}  # by visitor; set once that action is unwanted

    async def stop(self, request: gr.Request) -> None:
        if unwanted := self.latest.pop(request.session_hash, None):
            unwanted.set()

    def buttons(self, label: str = "Write") -> gr.Button:
        with gr.Row():
            button = gr.Button(label, variant="primary", scale=3)
            gr.Button("Stop", scale=1).click(self.stop, show_progress="hidden", trigger_mode="multiple")
        return button

    def on(
        self, triggers: list[Any], write: Callable[..., AsyncGenerator[Any]], inputs: list[Any], outputs: list[Any]
    ) -> None:
        async def act(request: gr.Request, *values: Any) -> AsyncIterator[Any]:
            await self.stop(request)
            self.latest[request.session_hash] = unwanted = asyncio.Event()
            updates, stopped = write(*values), asyncio.ensure_future(unwanted.wait())
            update = asyncio.ensure_future(anext(updates, None))
            try:
                while await asyncio.wait((update, stopped), return_when=asyncio.FIRST_COMPLETED) and not stopped.done():
                    if update.result() is None:
                        return
                    yield update.result()
                    update = asyncio.ensure_future(anext(updates, None))
                yield gr.skip()  # Gradio sends the last update again at the end
            finally:
                stopped.cancel()
                update.cancel()
                await asyncio.gather(update, return_exceptions=True)
                await updates.aclose()
                if self.latest.get(request.session_hash) is unwanted:
                    del self.latest[request.session_hash]

        gr.on(triggers, act, inputs, outputs, show_progress="minimal", trigger_mode="multiple")


def heading(generators: dict[str, TextGenerator[Any]], does: str = "") -> None:
    """Names each model's method, and what it steers to."""
    for name, generator in generators.items():
        aim = does or f"steers to {generator.aim.steers_to or 'what its training texts were like'}"
        gr.HTML(
            f"<b>{escape(name)}</b>: {escape(f'{generator.method} on {Path(generator.backbone.name).name} {aim}')}."
        )


async def growing(
    worker: Worker, generator: TextGenerator[Any], prompt: str, control: str | None = None, **options: Any
) -> AsyncIterator[list[Result]]:
    """The texts so far, each time that one grows."""
    results: dict[int, Result] = {}
    with explained():
        if options.get("seed", 0) is None:
            raise UserError("Seed is empty. Type a whole number there.")
        pieces = worker.write(Order(generator, [Prompt(0, prompt, control or None)], options))
        async with aclosing(pieces):
            async for piece in pieces:
                if piece and piece.result.error:
                    raise UserError(piece.result.error)
                if piece:
                    before = results[piece.number].text if piece.number in results else ""
                    results[piece.number] = replace(piece.result, text=before + piece.result.text)
                    yield [results[index] for index in sorted(results)]


async def finished(
    worker: Worker, generator: TextGenerator[Any], prompt: str, control: str | None = None, **options: Any
) -> list[Result]:
    results: list[Result] = []
    async for results in growing(worker, generator, prompt, control, **options):  # noqa: B007
        pass
    return results


def shown(result: Result) -> str:
    return ENDED if result.finish_reason and not result.text.strip() else result.text


def text_at(results: Sequence[Result], strength: float) -> str:
    return next((shown(result) for result in results if result.strength == strength), "")


def sampling(worker: Worker, generator: TextGenerator[Any]) -> list[Any]:
    """New tokens, and the seed."""
    usual = min(generator.generation.max_new_tokens, worker.limits.max_new_tokens)
    with gr.Row():
        return [
            gr.Slider(1, min(max(256, usual), worker.limits.max_new_tokens), usual, step=1, label="New tokens"),
            gr.Number(0, precision=0, label="Seed", info="Change it for another text."),
        ]


def side_by_side() -> list[Any]:
    with gr.Row():
        return [gr.Textbox(label=label, lines=4, interactive=False) for label in ("Plain", "Steered")]


def tabs(worker: Worker, generators: dict[str, TextGenerator[Any]]) -> None:
    """For a method that has no tab of its own."""
    for name, generator in generators.items():
        with gr.Tab(name):
            heading({name: generator})
            _tab(worker, generator)


def _tab(worker: Worker, generator: TextGenerator[Any]) -> None:
    async def write(prompt: str, control: str, strength: float, tokens: int, seed: int) -> AsyncGenerator[Any]:
        async for results in growing(
            worker, generator, prompt, control, strength=[0, strength], max_new_tokens=tokens, seed=seed
        ):
            yield text_at(results, 0), text_at(results, strength)

    inputs: list[Any] = [
        gr.Textbox("The hotel was", label="Prompt"),
        gr.Textbox(label="Control", visible=generator.takes_control),
        gr.Slider(0, 2, 1, step=0.05, label="Strength"),
        *sampling(worker, generator),
    ]
    actions = Actions()
    actions.on([actions.buttons().click, inputs[0].submit, inputs[1].submit], write, inputs, side_by_side())
