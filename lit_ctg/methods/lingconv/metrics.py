"""The paper's measures. Attributes come from the extractor, never from the discriminator that search optimises."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_ctg.evaluation.base import TextMetric
from lit_ctg.evaluation.references import BertScore
from lit_ctg.generation.prompts import Result
from lit_ctg.methods.lingconv.english import tidy
from lit_ctg.methods.lingconv.faithfulness import repeats, words_of
from lit_ctg.scoring.encoder import TextEncoder


class AttributeGap(TextMetric):
    """The mean squared gap, in standard deviations, to the attributes of the row's reference sentence or its source."""

    is_control = True
    needs = "a `control` or `reference` column, whose attributes are the target"

    def __init__(self, module: Any, to_source: bool = False) -> None:
        super().__init__()
        self.tools, self.to_source = [module], to_source  # in a list, so that it is no submodule

    def read(self, result: Result) -> Any:
        other = result.context if self.to_source else result.control or result.columns.get("reference")
        return (result.text, other) if other and isinstance(other, str) else None

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        module, (texts, others) = self.tools[0], zip(*inputs, strict=True)
        return module.scale.error(
            module.extractor.vectors(texts), module.extractor.vectors([tidy(text, module.spellings) for text in others])
        )


class SourceBertScore(BertScore):
    """The likeness in meaning to the source, word by word, from 0 to 1."""

    def read(self, result: Result) -> Any:
        return result.text.strip(), [result.context.strip()]


class Unchanged(TextMetric):
    """The share of texts that have the same words as their source."""

    def read(self, result: Result) -> Any:
        return result.text, result.context

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        return [words_of(text) == words_of(source) for text, source in inputs]


class Padded(Unchanged):
    """The share of texts that repeat what their source says once."""

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        return [repeats(text, source) for text, source in inputs]


class ChangedCosine(TextMetric):
    """Between a sentence encoder's vectors of text and source, for the texts that changed."""

    judge: TextEncoder

    def read(self, result: Result) -> Any:
        return None if words_of(result.text) == words_of(result.context) else (result.text, result.context)

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        texts, sources = map(self.judge.embed, zip(*inputs, strict=True))
        return (texts * sources).sum(dim=1).tolist()


def overall(
    bertscores: Sequence[float], target_errors: Sequence[float], source_errors: Sequence[float]
) -> NDArray[Any]:
    """Each of the three is scaled from 0 to 1 over the systems, so the score changes with the set of systems."""
    columns = np.array([bertscores, np.negative(target_errors), source_errors])
    spans = np.ptp(columns, axis=1, keepdims=True)
    return ((columns - columns.min(axis=1, keepdims=True)) / np.where(spans, spans, 1)).mean(axis=0)
