"""The page's 40 sliders with their switches, and the tools that set them."""

import random
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import gradio as gr
import numpy as np

from lit_ctg.errors import UserError
from lit_ctg.methods.lingconv.attributes import ATTRIBUTES, COUNT, NAMES, index
from lit_ctg.methods.lingconv.english import tidy
from lit_ctg.methods.lingconv.targets import IS_COUNT, correct, limits, stepped
from lit_ctg.serving.page import explained
from lit_ctg.serving.worker import Worker

EPSILON = (0.5, 4)


def switched_on(state: tuple[Any, ...]) -> dict[int, float]:
    """From the 40 switches and then the 40 values."""
    return {at: state[COUNT + at] for at in range(COUNT) if state[at]}


class Sliders:
    def __init__(self, worker: Worker, module: Any, source: Any) -> None:
        self.worker, self.module, self.bounds = worker, module, module.scale.array("bounds")
        self.low, self.high = limits(self.bounds)
        with gr.Row():
            buttons = [
                gr.Button(label, size="sm")
                for label in ("Random target", "Impute the rest", "Copy the source's", "Add ε", "Subtract ε")
            ]
        with gr.Group():
            sentence = gr.Textbox(label="Take the attributes of this sentence")
            way = gr.Radio(["Exact", "Approximate"], value="Exact", label="Measured by the extractor, or estimated")
            compute = gr.Button("Compute", size="sm")
        notes = gr.Textbox(label="Corrections to the sliders", interactive=False, placeholder="None.")
        self.state = self._sliders()
        tools: list[tuple[Callable[..., Any], list[Any]]] = [
            (self.random_target, []),
            (self.impute, [source, *self.state]),
            (self.measured, [source, way]),
            (partial(self.moved, 1), self.state[COUNT:]),
            (partial(self.moved, -1), self.state[COUNT:]),
            (self.measured, [sentence, way]),
        ]
        for button, (tool, inputs) in zip([*buttons, compute], tools, strict=True):
            button.click(tool, inputs, [*self.state, notes], show_progress="hidden")

    def _sliders(self) -> list[Any]:
        switches, sliders, start = {}, {}, correct(self.module.scale.array("mean"), self.bounds, ()).values
        for group in dict.fromkeys([ATTRIBUTES[index("words")].group, *(attribute.group for attribute in ATTRIBUTES)]):
            with gr.Tab(group):
                for at in (at for at, attribute in enumerate(ATTRIBUTES) if attribute.group == group):
                    with gr.Row(equal_height=True):
                        switches[at] = gr.Checkbox(label=ATTRIBUTES[at].label, scale=1)
                        low, high = (
                            np.floor(self.low[at] * 1000) / 1000,
                            np.ceil(max(self.high[at], self.low[at] + 1e-3) * 1000) / 1000,
                        )
                        value = float(np.clip(start[at], low, high).round(3))
                        sliders[at] = gr.Slider(
                            low, high, value, step=1 if IS_COUNT[at] else 0.001, label=NAMES[at], scale=3
                        )
                        sliders[at].input(None, outputs=switches[at], js="() => true")  # moving one switches it on
        return [found[at] for found in (switches, sliders) for at in range(COUNT)]

    def show(self, values: Any, given: Collection[int] = range(COUNT)) -> list[Any]:
        target = correct(values, self.bounds, given)
        return [
            *[True] * COUNT,
            *np.clip(target.values, self.low, self.high).round(3).tolist(),
            "\n".join(target.corrections),
        ]

    def random_target(self) -> list[Any]:
        return self.show(random.choice(self.module.scale.array("bank")).round(3))

    async def measure(self, text: str, exact: bool = True) -> Any:
        with explained():
            self.worker.limits.check_length(text)
            if not text.strip():
                raise UserError("The sentence is empty. Type one first.")
            (found,) = await self.worker.call(lambda: self.module.measure([tidy(text, self.module.spellings)], exact))
        return np.array(list(found.values()))

    async def measured(self, text: str, way: str) -> list[Any]:
        values = await self.measure(text, way == "Exact")
        return self.show(values if way == "Exact" else np.where(IS_COUNT, values.round(), values))

    async def impute(self, source: str, *state: Any) -> list[Any]:
        if not (given := switched_on(state)):
            raise gr.Error("Switch on at least one attribute first.", print_exception=False)
        return self.show(
            self.module.scale.impute(given, self.module.generation.imputation, await self.measure(source)), given
        )

    def moved(self, sign: int, *values: float) -> list[Any]:
        return self.show(stepped(np.array(values), sign * random.uniform(*EPSILON), self.module.scale))
