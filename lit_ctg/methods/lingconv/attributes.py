"""The 40 attributes, in the paper's order."""

import csv
from collections.abc import Iterable
from importlib.resources import files
from typing import NamedTuple

from lit_ctg.errors import unknown


class Attribute(NamedTuple):
    name: str
    group: str
    kind: str  # a count, a ratio from 0 to 1, or any other rate
    label: str


_TABLE = files(__package__).joinpath("attributes.csv").read_text(encoding="utf-8")
ATTRIBUTES = [Attribute(**row) for row in csv.DictReader(_TABLE.splitlines())]
NAMES = [attribute.name for attribute in ATTRIBUTES]
COUNT = len(NAMES)


def index(name: str) -> int:
    key = name.strip().lower().replace(" ", "_").replace("-", "_")
    if key not in NAMES:
        raise unknown("attribute", name, NAMES)
    return NAMES.index(key)


def named(values: Iterable[float]) -> dict[str, float]:
    return {name: round(float(value), 3) + 0.0 for name, value in zip(NAMES, values, strict=True)}


def from_lengths(sentences: float, characters: float, tokens: float) -> dict[str, float]:
    """The attributes that follow from three totals. Tokens include punctuation."""
    return {
        "characters_per_sentence": characters / sentences,
        "characters_per_word": characters / tokens,
        "readability": 4.71 * characters / tokens + 0.5 * tokens / sentences - 21.43,
        "reading_time": tokens / 240,
    }
