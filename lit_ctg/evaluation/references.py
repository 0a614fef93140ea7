"""How near is each text to its row's `reference`? Where a row has a list of them, the best counts."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.nn.functional import normalize
from torchmetrics.functional.text import rouge_score
from torchmetrics.text import SacreBLEUScore

from lit_ctg.errors import UserError
from lit_ctg.evaluation.base import Stats, TextMetric, mean
from lit_ctg.generation.prompts import Result
from lit_ctg.scoring.encoder import TextEncoder

ROUGES = ("rouge1", "rouge2", "rougeL")


def references_of(result: Result) -> list[str]:
    given = result.columns.get("reference")
    return [
        str(text).strip()
        for text in (given if isinstance(given, list) else [given])
        if text is not None and str(text).strip()
    ]


class ReferenceMetric(TextMetric):
    higher_is_better = True
    needs = "a `reference` column, or --references with the same prompts or as many rows"

    def read(self, result: Result) -> Any:
        references = references_of(result)
        return (result.text.strip(), references) if references else None


class Rouge(ReferenceMetric):
    """The mean F1, with no stemming. Letters of every script count, where the usual rule keeps only a to z."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.column = ROUGES.index(kind)

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        def words(text: str) -> str:
            return re.sub(r"[\W_]+", " ", text.lower())

        def f1(text: str, reference: str) -> list[float]:
            scores = rouge_score(text, reference, normalizer=words, rouge_keys=ROUGES)
            return [float(scores[f"{kind}_fmeasure"]) for kind in ROUGES]

        return [np.max([f1(text, reference) for reference in references], axis=0) for text, references in inputs]

    def pool(self, stats: Sequence[Stats]) -> float:
        return mean(stats, self.column)


class Bleu(ReferenceMetric):
    """Corpus BLEU-4 from 0 to 1, with SacreBLEU's 13a tokens and no smoothing."""

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        counter, stats = SacreBLEUScore(), []
        for text, references in inputs:
            counter.reset()
            counter.update([text], [references])
            lengths = [float(counter.preds_len), float(counter.target_len)]
            stats.append([*counter.numerator.tolist(), *counter.denominator.tolist(), *lengths])
        return stats

    def pool(self, stats: Sequence[Stats]) -> float:
        matched, written, (length, reference_length) = np.split(np.sum(stats, axis=0), [4, 8])
        if not matched.all():
            return 0.0
        return math.exp(np.log(matched / written).mean() + min(0, 1 - reference_length / length))


class BertScore(ReferenceMetric):
    """The mean F1 of greedy token matching, with no IDF weights and no rescaling.

    TorchMetrics' own BERTScore loads a model for itself, outside the shared loader and its checks.
    """

    judge: TextEncoder

    def __init__(self, judge: TextEncoder, layer: int) -> None:
        super().__init__(judge)
        self.layer = layer
        if layer > judge.config.num_hidden_layers:
            raise UserError(f"{judge.name} has {judge.config.num_hidden_layers} layers. Lower --bertscore_layer.")

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"layer": self.layer}

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        scores = []
        for start in range(0, len(inputs), 128):  # token states are large
            chunk = inputs[start : start + 128]
            texts = list({text for written, references in chunk for text in (written, *references)})
            # Without the two special tokens at the ends.
            states = dict(zip(texts, self.judge.states(texts, self.layer, lambda x: normalize(x[1:-1])), strict=True))
            scores += [max(_f1(states[text] @ states[other].T) for other in references) for text, references in chunk]
        return scores


def _f1(cosines: Any) -> float:
    if not cosines.numel():
        return math.nan
    precision, recall = cosines.amax(dim=1).mean(), cosines.amax(dim=0).mean()
    return float(2 * precision * recall / (precision + recall))
