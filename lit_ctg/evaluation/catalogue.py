"""Metrics by name."""

from collections.abc import Callable
from typing import Any

from lit_ctg.errors import UserError, unknown
from lit_ctg.evaluation.base import TextMetric
from lit_ctg.evaluation.control import ClassRate
from lit_ctg.evaluation.diversity import Distinct, Length
from lit_ctg.evaluation.fluency import Perplexity
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.scoring.classifier import Classifier

Models = Callable[[Any, str], Any]  # gives the one shared model of a kind and name


def make_metrics(options: Evaluation, models: Models) -> dict[str, TextMetric]:
    """Checks the options, and loads no weights."""
    scorer, label, fluency = str(options.scorer), str(options.label), str(options.perplexity_model)
    reads = options.judges_read

    def held_out_judge() -> TextMetric:
        judge = models(Classifier, options.judge)
        if judge.revision == models(Classifier, scorer).revision:
            raise UserError(f"{options.judge} was trained against, so it is not held out. Name another judge.")
        return ClassRate(judge, options.judge_label or label, reads)

    makers: dict[str, Callable[[], TextMetric]] = {
        "training_scorer": lambda: ClassRate(models(Classifier, scorer), label, reads),
        "held_out_judge": held_out_judge,
        "perplexity": lambda: Perplexity(models(LocalBackbone, fluency)),
        "word_perplexity": lambda: Perplexity(models(LocalBackbone, fluency), per_word=True),
        "dist_1": lambda: Distinct(1),
        "dist_2": lambda: Distinct(2),
        "dist_3": lambda: Distinct(3),
        "length": Length,
    }
    for name in options.metrics:
        if name not in makers:
            raise unknown("metric", name, makers)
    return {name: makers[name]() for name in options.metrics}
