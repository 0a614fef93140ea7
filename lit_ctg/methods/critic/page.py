"""CriticControl's tab: steered beside plain text, a slider for each critic, and the text coloured by value."""

from collections import defaultdict
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any
from unicodedata import east_asian_width

import gradio as gr

from lit_ctg.methods.critic.networks import LinearCritic
from lit_ctg.serving.page import Actions, explained, growing, heading, sampling, side_by_side, text_at
from lit_ctg.serving.worker import Worker

BANDS = {"low": "red", "middling": "yellow", "high": "blue"}  # Gradio makes any colour but its own half transparent


def tabs(worker: Worker, critics: dict[str, Any]) -> None:
    """Critics of one backbone share a tab, and steer together."""
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, critic in critics.items():
        groups[name if isinstance(critic.critic, LinearCritic) else critic.backbone.revision][name] = critic
    for group in groups.values():
        with gr.Tab(" + ".join(group)):
            _tab(worker, group)


def _tab(worker: Worker, critics: dict[str, Any]) -> None:
    first, *others = critics.values()
    writer = (
        first.join(others).eval().place(str(first.placement.device), first.placement.dtype_name) if others else first
    )

    async def write(prompt: str, topic: str, tokens: int, seed: int, *strengths: float) -> AsyncGenerator[Any]:
        strength, options = (1, {"mix": list(strengths)}) if others else (strengths[0], {})
        async for results in growing(
            worker, writer, prompt, topic, strength=[0, strength], max_new_tokens=tokens, seed=seed, **options
        ):
            yield text_at(results, 0), text_at(results, strength), None
        yield gr.skip(), gr.skip(), (results[-1].text, prompt, topic)

    async def colour(name: str, written: tuple[str, str, str] | None) -> AsyncGenerator[Any]:
        if not written:
            yield []
            return
        critic, (text, prompt, topic) = critics[name], written
        with explained():
            values = await worker.call(partial(critic.values, text, prompt, topic if critic.topics else None, True))
        yield [(token, list(BANDS)[min(2, int(3 * value))]) for token, value in whole_words(values)]

    heading(critics)
    prompt = gr.Textbox("The hotel was", label="Prompt")
    topic = next((critic.topics[0] for critic in critics.values() if critic.topics), "")
    topic_box = gr.Textbox(topic, label="Topic", info="Any topic, in a word or two.", visible=writer.takes_control)
    with gr.Row():
        sliders = [gr.Slider(-1, 2, 1, step=0.05, label=f"Strength of {name}") for name in critics]
    length, actions = sampling(worker, writer), Actions()
    button, texts = actions.buttons(), side_by_side()
    valued = gr.Radio(list(critics), value=next(iter(critics)), label="Colour by", visible=bool(others))
    colours = gr.HighlightedText(
        label="The critic's value after each word",
        color_map=BANDS,
        show_legend=True,
        show_inline_category=False,
        combine_adjacent=True,
    )
    written = gr.State()  # the steered text, with its prompt and topic
    triggers = [button.click, prompt.submit, topic_box.submit]
    actions.on(triggers, write, [prompt, topic_box, *length, *sliders], [*texts, written])
    Actions().on([written.change, valued.change], colour, [valued, written], [colours])


def whole_words(values: list[tuple[str, float]]) -> list[tuple[str, float]]:
    """A word of several tokens takes the value after its last. Scripts that are written with no spaces keep theirs."""
    words: list[tuple[str, float]] = []
    for token, value in values:
        last = words[-1][0][-1:] if words else ""
        goes_on = last.isalnum() and token[:1].isalnum() and east_asian_width(last) != "W"
        words.append((words.pop()[0] + token if goes_on else token, value))
    return words
