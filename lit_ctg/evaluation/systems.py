"""Saved generations, ours or any other tool's, as systems to compare."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from lit_ctg.data.reader import Reader
from lit_ctg.data.records import Record, as_text
from lit_ctg.data.source import Reading
from lit_ctg.data.text_files import stem
from lit_ctg.errors import UserError
from lit_ctg.evaluation.base import is_scorable
from lit_ctg.generation.outputs import read_settings
from lit_ctg.generation.prompts import RESULT_FIELDS, Result, is_conversation

REFERENCE_NAMES = ("reference", "references", "target")


@dataclass
class System:
    name: str
    file: str  # the stem, which a curve's strengths share
    strength: float | None
    results: list[Result]
    settings: dict[str, Any] = field(default_factory=dict)  # those saved beside our own outputs
    skipped: list[str] = field(default_factory=list)

    @property
    def counts(self) -> dict[str, int]:
        failed = sum(bool(result.error) for result in self.results)
        empty = len(self.results) - failed - sum(map(is_scorable, self.results))
        return {"texts": len(self.results), "empty": empty, "failed": failed}

    @property
    def milliseconds_per_token(self) -> float | None:
        """As `generate` timed it. A file of several strengths has one time for all, and so none for each."""
        timing = self.settings.get("timing")
        return 1000 * timing["seconds"] / timing["tokens"] if timing and self.name == self.file else None


def prompt_key(result: Result) -> tuple[str, str]:
    """What pairs rows across systems. Tools number their rows differently, so the prompt comes before the id."""
    return (result.context, result.control or "") if result.context else ("", str(result.id))


def read_systems(paths: Sequence[Path], reading: Reading | None = None) -> list[System]:
    systems = [system for path in paths for system in _read(path, reading or Reading())]
    for name, count in (Counter(map(stem, paths)) | Counter(system.name for system in systems)).most_common(1):
        if count > 1:
            raise UserError(f"Two inputs are named {name}, and a system takes its file's name. Rename one.")
    return systems


def _read(path: Path, reading: Reading) -> list[System]:
    settings = read_settings(path)
    # Our own outputs carry the input's other columns, which must not be taken for these roles.
    reader = Reader(
        path, Reading(text_column="text", prompt_column="prompt", where=reading.where) if settings else reading
    )
    reader.roles.need("text")
    by_strength: dict[float | None, list[Result]] = defaultdict(list)
    renamed = {role: column for role, column in reader.roles.assigned.items() if role == "label"}
    for position, record in enumerate(reader):
        result = _result(position, record, renamed)
        result.chat, result.separator = bool(settings.get("chat")), str(settings.get("separator", ""))
        by_strength[result.strength].append(result)
    count = sum(map(len, by_strength.values()))
    if not reading.where and count < settings.get("rows", 0):
        raise UserError(f"{path} holds {count:,} of its {settings['rows']:,} rows. Finish it with generate --resume.")
    name, skipped = stem(path), reader.report.omissions()
    if None in by_strength and len(by_strength) > 1:
        raise UserError(f"Only some rows of {path} have a strength. Give one to all of them, or to none.")
    return [
        System(f"{name}@{strength:g}" if len(by_strength) > 1 else name, name, strength, results, settings, skipped)
        for strength, results in sorted(by_strength.items(), key=lambda item: item[0] or 0)
    ]


def _result(position: int, record: Record, renamed: dict[str, str]) -> Result:
    values = record.values
    try:
        strength = float(values["strength"]) if as_text(values.get("strength")) else None
    except TypeError, ValueError:
        raise UserError(f"{record.place}: the strength {values['strength']!r:.40} is not a number. Mend it.") from None
    prompt = values.get("messages") or values.get("prompt") or values.get("source") or ""
    if not (isinstance(prompt, str) or is_conversation(prompt)):
        raise UserError(f"{record.place}: the prompt must be a text, or messages with a role and a content. Mend it.")
    error = as_text(values.get("error") or None) or ("no text" if values.get("text") is None else None)
    columns = {name: value for name, value in values.items() if name not in RESULT_FIELDS}
    columns |= {column: values.get(role) for role, column in renamed.items()}  # to group by either name
    by_lower_name = {name.removeprefix("input_").lower(): value for name, value in columns.items()}
    columns["reference"] = next((by_lower_name[name] for name in REFERENCE_NAMES if name in by_lower_name), None)
    row_id, control = values.get("id"), as_text(values.get("control")) or None
    return Result(
        position if row_id is None else row_id, values.get("sample", 0), strength, prompt, control,
        values.get("text") or "", values.get("finish_reason"), error, columns,
    )  # fmt: skip


def attach_references(systems: Sequence[System], path: str) -> None:
    """Take each row's references from a corpus: by prompt or, where it has none and a text for each id, in order.

    Any other corpus pairs with no row, and serves MAUVE alone.
    """
    reader = Reader(path)
    text_role = reader.roles.need("text", "target")
    prompt_role = next((role for role in ("prompt", "source") if role in reader.roles.assigned), None)
    results = [result for system in systems for result in system.results]
    if prompt_role:
        by_prompt: dict[str, list[Any]] = {result.context.strip(): [] for result in results}
        for record in reader:
            by_prompt.get(as_text(record.values.get(prompt_role)).strip(), []).append(record.values.get(text_role))
        for result in results if any(by_prompt.values()) else []:
            result.columns = {**result.columns, "reference": by_prompt[result.context.strip()]}
        return
    texts = [record.values.get(text_role) for record in islice(reader, len(results) + 1)]
    for system in systems:
        places = {row_id: at for at, row_id in enumerate(dict.fromkeys(str(result.id) for result in system.results))}
        for result in system.results if len(places) == len(texts) else []:
            result.columns = {**result.columns, "reference": texts[places[str(result.id)]]}
