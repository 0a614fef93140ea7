"""LingConv's tab: its paper's three modes, with what each paraphrase achieved."""

import re
from collections.abc import AsyncGenerator
from difflib import SequenceMatcher
from functools import partial
from typing import Any

import gradio as gr

from lit_ctg.generation.prompts import Result
from lit_ctg.methods.lingconv.attributes import ATTRIBUTES, NAMES
from lit_ctg.methods.lingconv.sliders import Sliders, switched_on
from lit_ctg.serving.page import Actions, finished, heading
from lit_ctg.serving.worker import Worker

# A checkpoint holds none of its training texts, so these are written for the page.
EXAMPLES = [
    "The committee finally approved the controversial proposal after several months of heated debate.",
    "What is the best way to learn a new language?",
    "The company said on Tuesday that its quarterly profit had risen sharply, and it raised its forecast for the year.",
    "How can I sleep better?",
    "Scientists have not yet found out why the birds leave the island in early spring.",
    "A man is playing a guitar on the street.",
]


def tabs(worker: Worker, modules: dict[str, Any]) -> None:
    for name, module in modules.items():
        with gr.Tab(name):
            heading({name: module}, "rewrites a sentence to the complexity that you choose")
            _tab(worker, module)


def changes(source: str, text: str) -> list[tuple[str, str | None]]:
    old, new = (re.findall(r"\s*(?:\w+|[^\w\s])", words) for words in (source, text))
    pieces: list[tuple[str, str | None]] = []
    for kind, *ends in SequenceMatcher(
        None, [word.strip() for word in old], [word.strip() for word in new], False
    ).get_opcodes():
        removed, added = "".join(old[ends[0] : ends[1]]), "".join(new[ends[2] : ends[3]])
        pieces += [(added, None)] if kind == "equal" else [(removed, "removed"), (added, "added")]
    return [piece for piece in pieces if piece[0]]


def shown(results: list[Result]) -> tuple[Any, ...]:
    """The details are of the first paraphrase."""
    reports, notes, attributes, trace = results[0].columns["sentences"], [], [], []
    for result in results:
        for report in result.columns["sentences"]:
            notes += [
                *report.get("corrections", []),
                *[f"Unchanged. {report['unchanged']}"] * bool(report["unchanged"]),
            ]
    for number, report in enumerate(reports, start=1):
        for attribute in ATTRIBUTES if "target" in report else ():
            attributes.append(
                [
                    number,
                    attribute.label,
                    *(report[column][attribute.name] for column in ("target", "achieved", "errors")),
                ]
            )
        for entry in report.get("trace", []):
            verdict = "returned" if entry["returned"] else entry.get("refused") or "passed over"
            error = "" if entry["error"] is None else f", error {entry['error']:.2f}"
            trace.append(f"[{verdict}{error}] {entry['text']}")
    texts = "\n".join(result.text for result in results)
    return (
        texts,
        changes(str(results[0].prompt), results[0].text),
        "\n".join(dict.fromkeys(notes)),
        attributes,
        "\n".join(trace),
    )


def _tab(worker: Worker, module: Any) -> None:
    async def paraphrase(source: str, quality: str, control: str | None = None, **options: Any) -> tuple[Any, ...]:
        return shown(await finished(worker, module, source, control, quality_control=quality, **options))

    async def randomly(source: str, quality: str, count: int, seed: int) -> tuple[Any, ...]:
        return await paraphrase(source, quality, num_samples=count, seed=seed)

    async def matched(source: str, quality: str, reference: str) -> tuple[Any, ...]:
        if not reference.strip():
            raise gr.Error("Type a reference sentence first.", print_exception=False)
        return await paraphrase(source, quality, reference)

    async def manually(source: str, quality: str, *state: Any) -> tuple[Any, ...]:
        if not (given := switched_on(state)):
            raise gr.Error("Switch on at least one attribute first.", print_exception=False)
        return await paraphrase(source, quality, targets={NAMES[at]: value for at, value in given.items()})

    async def levelled(source: str, quality: str, level: str) -> tuple[Any, ...]:
        return await paraphrase(source, quality, level=level)

    async def once(mode: Any, *values: Any) -> AsyncGenerator[Any]:
        yield await mode(*values)

    actions = Actions()
    with gr.Row():
        with gr.Column():
            source = gr.Textbox(EXAMPLES[0], label="Source", lines=2)
            examples = gr.Dropdown(EXAMPLES, value=None, label="Examples")
            examples.input(None, examples, source, js="(text) => text")
            ways = [("Choose among candidates", "select"), ("Gradient line search", "search"), ("None", "none")]
            quality = gr.Radio(ways, value=module.generation.quality_control, label="Quality control")
            modes: list[tuple[Any, Any, list[Any]]] = []  # each one's button, function and own inputs
            with gr.Tab("Simpler or harder"):
                level = gr.Radio(["simpler", "harder"], value="simpler", label="Reading level")
                modes.append((actions.buttons("Change the level"), levelled, [level]))
            with gr.Tab("Random"):
                count = gr.Slider(
                    1, min(8, worker.limits.max_texts), 3, step=1, label="Paraphrases, each with its own target"
                )
                modes.append(
                    (
                        actions.buttons("Paraphrase at random"),
                        randomly,
                        [count, gr.Number(0, precision=0, label="Seed")],
                    )
                )
            with gr.Tab("Match a sentence"):
                reference = gr.Textbox(label="Reference", info="The paraphrase aims at this sentence's attributes.")
                modes.append((actions.buttons("Match it"), matched, [reference]))
            with gr.Tab("Manual"):
                button = actions.buttons("Paraphrase to the sliders")
                modes.append((button, manually, Sliders(worker, module, source).state))
        with gr.Column():
            colours = {"removed": "red", "added": "green"}
            outputs = [
                gr.Textbox(label="Paraphrase", lines=2, interactive=False),
                gr.HighlightedText(
                    label="Words that changed", color_map=colours, show_legend=True, show_inline_category=False
                ),
                gr.Textbox(label="Corrections and notes", interactive=False, placeholder="None."),
                gr.Dataframe(
                    headers=["Sentence", "Attribute", "Target", "Achieved", "Error"],
                    label="Target against achieved, with the error in standard deviations",
                    interactive=False,
                    max_height=320,
                    column_widths=["16%", "38%", "15%", "17%", "14%"],
                    wrap=True,
                ),
                gr.Textbox(label="Quality control's trace", lines=4, max_lines=18, interactive=False),
            ]
    for button, mode, inputs in modes:
        actions.on([button.click], partial(once, mode), [source, quality, *inputs], outputs)
