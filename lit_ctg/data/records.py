"""What every format's parser yields, and the account of what it left out."""

import datetime
import math
from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from lit_ctg.data.source import Reading
from lit_ctg.errors import UserError

MAX_ROW_CHARACTERS = 16_000_000  # the longest novels have about 5 million
MAX_NESTING = 32
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it into shorter rows."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."


class Record(NamedTuple):
    values: dict[str, Any]
    place: str  # file and line, for messages
    split: str | None = None


@dataclass
class Report:
    """How data was read. No row is left out without an entry in `skipped`."""

    reading: Reading
    formats: list[str] = field(default_factory=list)
    encodings: dict[str, None] = field(default_factory=dict)  # an ordered set
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)

    def found(self, format_: str) -> None:
        if format_ not in self.formats:
            self.formats.append(format_)

    def skip(self, reason: str, place: str) -> None:
        self.skipped[reason] += 1
        self.first_skipped.setdefault(reason, place)

    def broken(self, place: str, problem: str) -> None:
        if not self.reading.skip_broken:
            raise UserError(f"{place}: {problem} Mend the row, or set skip_broken to leave it out.")
        self.skip("broken rows", place)

    def omissions(self) -> list[str]:
        return [f"{reason}: {count:,} (first: {self.first_skipped[reason]})" for reason, count in self.skipped.items()]


def flatten(values: dict[str, Any], place: str) -> dict[str, Any]:
    """Nested objects become columns named `outer.inner`, and every value becomes one that JSON can hold."""
    flat: dict[str, Any] = {}

    def add(prefix: str, mapping: dict[str, Any]) -> None:
        for key, value in mapping.items():
            if isinstance(value, dict) and value:
                add(f"{prefix}{key}.", value)
            elif prefix + key in flat:
                raise UserError(f"{place}: two fields are both named {prefix}{key}. Rename one.")
            else:
                flat[prefix + key] = value

    add("", _plain(values, place, 0))
    return flat


def _plain(value: Any, place: str, depth: int) -> Any:
    if isinstance(value, str) and len(value) > MAX_ROW_CHARACTERS:
        raise UserError(f"{place}: {TOO_LONG}")
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if not isinstance(value, dict | list | tuple):
        return as_text(value)
    if depth >= MAX_NESTING:
        raise UserError(f"{place}: {TOO_DEEP}")
    if isinstance(value, dict):
        return {str(key): _plain(item, place, depth + 1) for key, item in value.items()}
    return [_plain(item, place, depth + 1) for item in value]


def as_text(value: Any) -> str:
    """A cell as a CSV would show it, so that formats agree."""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value)
