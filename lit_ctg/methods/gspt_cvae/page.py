"""GSPT-CVAE's tab: several samples, and a slider between two examples."""

from collections.abc import AsyncGenerator
from typing import Any

import gradio as gr

from lit_ctg.serving.page import Actions, growing, heading, sampling, shown
from lit_ctg.serving.worker import Worker

SAMPLES = 3


def tabs(worker: Worker, modules: dict[str, Any]) -> None:
    for name, module in modules.items():
        with gr.Tab(name):
            heading({name: module}, "writes under a latent, which an example text can set")
            _tab(worker, module)


def _tab(worker: Worker, module: Any) -> None:
    async def write(
        prompt: str, first: str, second: str, blend: float, strength: float, tokens: int, seed: int
    ) -> AsyncGenerator[Any]:
        options = {"strength": strength, "max_new_tokens": tokens, "seed": seed, "num_samples": SAMPLES}
        between = {"towards": second, "blend": blend} if first and second else {}
        if bool(first) != bool(second):
            gr.Info(f"Only Example {'A' if first else 'B'} is filled, so the samples follow it. The slider needs both.")
        async for results in growing(worker, module, prompt, first or second, **options, **between):
            texts = {result.sample: shown(result) for result in results}
            yield [texts.get(sample, "") for sample in range(SAMPLES)]

    prompt = gr.Textbox("A New Approach" * module.prompted, label="Prompt")
    with gr.Row():
        examples = [
            gr.Textbox(label=f"Example {name}", lines=3, placeholder="Optional: a text to write like.") for name in "AB"
        ]
    with gr.Row():
        blend = gr.Slider(0, 1, 0.5, step=0.05, label="From example A to example B")
        strength = gr.Slider(0, 2, 1, step=0.05, label="Strength of the latent")
    inputs, actions = [prompt, *examples, blend, strength, *sampling(worker, module)], Actions()
    button = actions.buttons()
    with gr.Row():
        samples = [gr.Textbox(label=f"Sample {number + 1}", lines=8, interactive=False) for number in range(SAMPLES)]
    actions.on([button.click, prompt.submit, blend.change], write, inputs, samples)
