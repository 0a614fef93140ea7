"""Does the text read well?"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_ctg.evaluation.base import Stats, TextMetric, ratio
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.prompts import Result
from lit_ctg.scoring.language_model import negative_log_likelihood


class Perplexity(TextMetric):
    """Of the new text given its prompt, pooled over all tokens or all words.

    TorchMetrics' own Perplexity takes logits and keeps only their sum, which allows no interval.
    """

    higher_is_better = False
    judge: LocalBackbone

    def __init__(self, judge: LocalBackbone, per_word: bool = False) -> None:
        super().__init__(judge)
        judge.need_causal("perplexity_model")
        self.per_word = per_word

    def read(self, result: Result) -> Any:
        return result.before, result.text

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        scored = negative_log_likelihood(self.judge, inputs).tolist()
        return [(nats, tokens, len(text.split())) for (nats, tokens), (_, text) in zip(scored, inputs, strict=True)]

    def pool(self, stats: Sequence[Stats]) -> float:
        return float(np.exp(ratio(stats, 0, 2 if self.per_word else 1)))
