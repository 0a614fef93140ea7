"""GSPT-CVAE's tab: several samples, and a slider between two examples."""

from collections.abc import AsyncIterator
from typing import Any

import gradio as gr

from lit_ctg.serving.engine import Engine
from lit_ctg.serving.page import growing, sampling

SAMPLES = 3


def tabs(engine: Engine, modules: dict[str, Any]) -> None:
    for name, module in modules.items():
        with gr.Tab(name):
            _tab(engine, module)


def _tab(engine: Engine, module: Any) -> None:
    async def write(
        prompt: str, first: str, second: str, blend: float, strength: float, tokens: int, seed: int
    ) -> AsyncIterator[Any]:
        options = {"strength": strength, "max_new_tokens": tokens, "seed": seed, "num_samples": SAMPLES}
        between = {"towards": second, "blend": blend} if first and second else {}
        async for results in growing(engine, module, prompt, first or second, **options, **between):
            texts = {result.sample: result.text for result in results}
            yield [texts.get(sample, "") for sample in range(SAMPLES)]

    prompt = gr.Textbox("A New Approach" * module.prompted, label="Prompt")
    with gr.Row():
        examples = [
            gr.Textbox(label=f"Example {name}", lines=3, placeholder="Optional: a text to write like.") for name in "AB"
        ]
    with gr.Row():
        blend = gr.Slider(0, 1, 0.5, step=0.05, label="From example A to example B")
        strength = gr.Slider(0, 2, 1, step=0.05, label="Strength of the latent")
    inputs, button = (
        [prompt, *examples, blend, strength, *sampling(engine, module)],
        gr.Button("Write", variant="primary"),
    )
    with gr.Row():
        samples = [gr.Textbox(label=f"Sample {number + 1}", lines=8, interactive=False) for number in range(SAMPLES)]
    gr.on([button.click, blend.release], write, inputs, samples, show_progress="minimal")
