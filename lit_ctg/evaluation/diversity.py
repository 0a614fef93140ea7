"""Do the texts differ, and are they of the usual length? Words are split at white space."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from lit_ctg.evaluation.base import Stats, TextMetric


def ngrams(text: str, n: int) -> list[str]:
    words = text.split()
    return [" ".join(words[at : at + n]) for at in range(len(words) - n + 1)]


class Distinct(TextMetric):
    """Distinct n-grams over all n-grams, pooled over the texts. It falls as texts are added: compare equal counts."""

    higher_is_better = True
    interval = "halves"

    def __init__(self, n: int) -> None:
        super().__init__()
        self.n = n

    def settings(self) -> dict[str, Any]:
        return {"n": self.n}

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        # 53 bits of a hash, which a float64 holds exactly.
        return [[xxhash.xxh3_64_intdigest(gram.encode()) >> 11 for gram in ngrams(text, self.n)] for text in inputs]

    def pool(self, stats: Sequence[Stats]) -> float:
        hashes = np.sort(np.concatenate(stats))
        return (np.count_nonzero(np.diff(hashes)) + 1) / len(hashes) if len(hashes) else math.nan


class TextDistinct(TextMetric):
    """Distinct n-grams over all n-grams within each text, averaged. A text of fewer than n words is not scored."""

    higher_is_better = True

    def __init__(self, n: int) -> None:
        super().__init__()
        self.n = n

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        return [len(set(grams)) / len(grams) if (grams := ngrams(text, self.n)) else math.nan for text in inputs]


class Repetition(TextMetric):
    """The share of texts in which some run of four words comes twice."""

    higher_is_better = False

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        return [len(set(grams := ngrams(text, 4))) < len(grams) for text in inputs]


class Length(TextMetric):
    """The mean number of words."""

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        return [len(text.split()) for text in inputs]
