"""CriticControl's tab: steered beside plain text, a slider for each critic, and the text coloured by value."""

from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import gradio as gr

from lit_ctg.methods.critic.networks import LinearCritic
from lit_ctg.serving.engine import Engine
from lit_ctg.serving.page import explained, growing, sampling, side_by_side, text_at

BANDS = {"low": "#f4a582", "middling": "#e8e8e8", "high": "#92c5de"}


def tabs(engine: Engine, critics: dict[str, Any]) -> None:
    """Critics of one backbone share a tab, and steer together."""
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, critic in critics.items():
        groups[name if isinstance(critic.critic, LinearCritic) else critic.backbone.revision][name] = critic
    for group in groups.values():
        with gr.Tab(" + ".join(group)):
            _tab(engine, group)


def _tab(engine: Engine, critics: dict[str, Any]) -> None:
    first, *others = critics.values()
    writer = first.join(others).eval().place(str(first.device), first.placement.dtype_name) if others else first

    async def write(
        prompt: str, topic: str, valued: str, tokens: int, seed: int, *strengths: float
    ) -> AsyncIterator[Any]:
        strength, options = (1, {"mix": list(strengths)}) if others else (strengths[0], {})
        steered = ""
        async for results in growing(
            engine, writer, prompt, topic, strength=[0, strength], max_new_tokens=tokens, seed=seed, **options
        ):
            yield text_at(results, 0), (steered := text_at(results, strength)), []
        critic = critics[valued]
        with explained():
            values = await engine.call(
                partial(critic.values, steered, prompt, topic if critic.topics else None, truncate=True)
            )
        yield gr.skip(), gr.skip(), [(token, list(BANDS)[min(2, int(3 * value))]) for token, value in values]

    prompt = gr.Textbox("The hotel was", label="Prompt")
    topic = next((critic.topics[0] for critic in critics.values() if critic.topics), "")
    topic_box = gr.Textbox(topic, label="Topic", info="Any topic, in a word or two.", visible=writer.takes_control)
    with gr.Row():
        sliders = [gr.Slider(-1, 2, 1, step=0.05, label=f"Strength of {name}") for name in critics]
    length, button = sampling(engine, writer), gr.Button("Write", variant="primary")
    texts = side_by_side()
    valued = gr.Radio(list(critics), value=next(iter(critics)), label="Colour by", visible=bool(others))
    colours = gr.HighlightedText(
        label="The critic's value after each token",
        color_map=BANDS,
        show_legend=True,
        show_inline_category=False,
        combine_adjacent=True,
    )
    gr.on(
        [button.click, prompt.submit],
        write,
        [prompt, topic_box, valued, *length, *sliders],
        [*texts, colours],
        show_progress="minimal",
    )
