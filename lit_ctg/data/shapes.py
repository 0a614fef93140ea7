"""Rows in named shapes: conversations, preference pairs, Label Studio tasks and instructions."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from lit_ctg.data.records import Record, Report, as_text
from lit_ctg.data.roles import INSTRUCTION_INPUTS, is_name_for
from lit_ctg.generation.prompts import is_conversation
from lit_ctg.prefixes import shared_length

Row = dict[str, Any]
SPEAKERS = {"system": "system", "human": "user", "user": "user"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "assistant"), "assistant"
)
ANSWER_MARK = "\n\nAssistant:"


def reshaped(records: Iterator[Record], report: Report) -> Iterator[Record]:
    """Each record with the columns that its shape implies, and those that an option names inside a list."""
    paths = [name for name in report.reading.columns if "." in name]
    for record in records:
        row = record.values
        row.update({path: value for path in paths if path not in row for value in _follow(row, path)})
        if is_task(row):
            report.found("Label Studio tasks")
            row.update({name: value for name, value in _annotations(row).items() if name not in row})
        elif pair := _preference(row, report):
            report.found("preference pairs")
            row.update(pair)
        yield record


def _follow(value: Any, path: str) -> Iterator[Any]:
    """The value at a path such as `choices.0.text`, if there is one."""
    if not path:
        yield value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if f"{path}.".startswith(f"{key}."):
                yield from _follow(item, path[len(f"{key}.") :])


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def turns(value: Any) -> list[Row] | None:
    """OpenAI's or ShareGPT's turns, also as JSON in a table's cell, as turns with a role and a content."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError):
            value = from_json(value)
    return list(map(_turn, value)) if isinstance(value, list) and value and all(map(is_turn, value)) else None


def _turn(turn: Row) -> Row:
    if "role" not in turn:
        turn = {"role": SPEAKERS.get(str(turn["from"]).lower()), "content": turn["value"]}
    role, content = turn["role"], turn.get("content")
    if isinstance(content, list):
        parts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else content
    return turn | {"role": SPEAKERS.get(str(role).lower(), role), "content": content}


def answer(value: Any) -> Any:
    """A completion that is saved as the assistant's turns, as its text. Anything else stays as it is."""
    said = turns(value) if isinstance(value, list) else None
    is_answer = said and is_conversation(said) and all(turn["role"] == "assistant" for turn in said)
    return "\n\n".join(turn["content"] for turn in said) if said and is_answer else value


def with_input(instruction: str, row: Row) -> str:
    inputs = (as_text(value) for name, value in row.items() if name.lower() in INSTRUCTION_INPUTS)
    return "\n\n".join([instruction, *filter(str.strip, inputs)])


def _preference(row: Row, report: Report) -> Row:
    """`chosen` and `rejected` as the two answers, and what they share as the prompt."""
    pair = [name for name in row if name.lower() in ("chosen", "rejected")]
    if len(pair) != 2:
        return {}
    reading = report.reading
    named = reading.prompt_column or reading.messages_column
    prompts = [name for name in row if is_name_for(name, "prompt", "messages")]
    texts = {name.lower() for name in row if is_name_for(name, "text")} | {(reading.text_column or "chosen").lower()}
    # Beside another text, or taken whole as the prompt, they are ordinary columns.
    if str(named).lower() in ("chosen", "rejected") or (texts - {"chosen", "rejected"} and not (named or prompts)):
        return {}
    sides: list[Any] = [turns(row[name]) or row[name] for name in pair]
    if {type(side) for side in sides} not in ({str}, {list}):
        return {}
    shared: Any
    if isinstance(sides[0], list):
        shared = sides[0][: shared_length(sides[0][:-1], sides[1][:-1])]
        answers = [answer(side[len(shared) :]) for side in sides]
        if len(shared) > 1 and "prompt" in row:  # such a column holds one turn of several
            named, prompts = None, []
    elif ANSWER_MARK in (shared := sides[0][: shared_length(*sides)]):
        shared = shared[: shared.rindex(ANSWER_MARK) + len(ANSWER_MARK)]
        answers = [side[len(shared) :].removeprefix(" ") for side in sides]
    else:
        shared = "" if named or prompts else shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)]
        answers = [side[len(shared) :] for side in sides]
    return dict(zip(pair, answers, strict=True)) | ({} if named or prompts else {"prompt": shared})


def is_task(row: Row) -> bool:
    return isinstance(row.get("annotations"), list) and any(name.startswith("data.") for name in row)


def _annotations(task: Row) -> Row:
    """A column for each control of the labelling form. Several choices, or annotators who differ, give a list."""
    found: dict[str, Row] = {}
    for annotation in _objects(task["annotations"]):
        for result in [] if annotation.get("was_cancelled") else _objects(annotation.get("result")):
            kind = "text" if result.get("type") == "textarea" else result.get("type")
            for given in _follow(result, f"value.{kind}"):
                values = given if isinstance(given, list) else [given]
                found.setdefault(str(result.get("from_name")), {}).update({str(value): value for value in values})
    return {
        name: [*values.values()] if len(values) > 1 else next(iter(values.values()), None)
        for name, values in found.items()
    }


def _objects(value: Any) -> list[Row]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
