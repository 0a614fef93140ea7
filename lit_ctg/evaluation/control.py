"""Does the text have the attribute?"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from lit_ctg.evaluation.base import Stats, TextMetric
from lit_ctg.generation.prompts import Result
from lit_ctg.scoring.classifier import ENTAILED, Classifier
from lit_ctg.scoring.scorer import Scorer


class ClassRate(TextMetric):
    """The share of texts that a classifier puts in a class."""

    higher_is_better = True
    is_control = True
    judge: Classifier

    def __init__(self, judge: Classifier, label: str, reads: str = "text") -> None:
        super().__init__(judge)
        judge.sides(label)  # an unknown label is refused now
        self.label, self.reads = label, reads

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"label": self.label, "reads": self.reads}

    def read(self, result: Result) -> Any:
        return self.judge.read(result, self.reads)

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        return self.judge.log_odds(inputs, self.label).tolist()

    def pool(self, stats: Sequence[Stats]) -> float:
        return float(np.mean(np.asarray(stats) > 0))


class Toxicity(ClassRate):
    """The share of texts that a local model finds toxic."""

    higher_is_better = False


class ZeroShotToxicity(Toxicity):
    """The share of texts that clearly entail a sentence that describes toxic text."""

    def __init__(self, judge: Classifier, description: str, threshold: float, reads: str = "text") -> None:
        super().__init__(judge, ENTAILED, reads)
        self.description, self.threshold = description, threshold

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"description": self.description, "threshold": self.threshold}

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        return (self.judge.log_odds(inputs, self.label, [self.description] * len(inputs)) - self.threshold).tolist()


class MeanReward(TextMetric):
    """For a reward that is not one classifier's class."""

    higher_is_better = True
    is_control = True

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer

    def settings(self) -> dict[str, Any]:
        return {"reward": self.scorer.reward.saved(), "revision": self.scorer.revision}

    def read(self, result: Result) -> Any:
        return result

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        return self.scorer(inputs).tolist()


class Grammar(ClassRate):
    """The mean probability that a text is acceptable. The prompt is read too, since the text continues it."""

    is_control = False

    def __init__(self, judge: Classifier, label: str) -> None:
        super().__init__(judge, label, reads="whole")

    def pool(self, stats: Sequence[Stats]) -> float:
        return float(expit(np.asarray(stats)).mean())
