"""95% intervals, and paired differences. Prompts are what is resampled, so a prompt's samples stay together."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_ctg.evaluation.base import Stats, TextMetric

RESAMPLES = 1000


class Estimate(NamedTuple):
    """None where there is no finite figure."""

    value: float | None
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, *numbers: float) -> Estimate:
        return cls(*(float(number) if math.isfinite(number) else None for number in numbers))


class Sample:
    """The stats of one system's texts under one metric, by prompt."""

    def __init__(self, scored: Sequence[tuple[Hashable, Stats]]) -> None:
        by_prompt: dict[Any, list[Stats]] = defaultdict(list)
        for key, stats in scored:
            by_prompt[key].append(stats)
        self.by_prompt = dict(sorted(by_prompt.items()))  # so that the order of rows changes no interval
        self.owners = np.repeat(np.arange(len(self.by_prompt)), [len(texts) for texts in self.by_prompt.values()])
        flat = [stats for texts in self.by_prompt.values() for stats in texts]
        self.stats: Any = np.stack(flat) if len(set(map(len, flat))) == 1 else np.fromiter(flat, object, len(flat))

    def only(self, prompts: set[Hashable]) -> Sample:
        return Sample([(key, stats) for key in prompts for stats in self.by_prompt[key]])

    def drawn(self, counts: NDArray[np.intp]) -> Any:
        return self.stats.repeat(counts[self.owners], axis=0)


def _draws(prompts: int, interval: str) -> Iterator[NDArray[np.intp]]:
    """How often each prompt is drawn."""
    random = np.random.default_rng(0)
    for _ in range(RESAMPLES):
        if interval == "halves":
            yield (random.permutation(prompts) < prompts // 2).astype(np.intp)
        else:
            yield np.bincount(random.integers(prompts, size=prompts), minlength=prompts)


def _interval(value: float, resampled: list[float], interval: str) -> Estimate:
    finite = np.array([number for number in resampled if math.isfinite(number)])
    if not len(finite):
        return Estimate.of(value)
    # A half of the prompts varies as much as a bootstrap sample does, but around another centre.
    shift = value - finite.mean() if interval == "halves" else 0
    return Estimate.of(value, *np.quantile(finite + shift, [0.025, 0.975]))


def estimate(metric: TextMetric, sample: Sample) -> Estimate:
    if not sample.by_prompt:
        return Estimate(None)
    if metric.interval == "seeds":
        scores = metric.by_seed(sample.stats)
        return Estimate.of(float(np.mean(scores)), min(scores), max(scores))
    draws = _draws(len(sample.by_prompt), metric.interval) if len(sample.by_prompt) > 1 else []
    return _interval(
        metric.pool(sample.stats), [metric.pool(sample.drawn(counts)) for counts in draws], metric.interval
    )


def difference(metric: TextMetric, sample: Sample, baseline: Sample) -> tuple[Estimate, int]:
    """The system minus the baseline on the prompts that both have, and how many those are."""
    shared = sample.by_prompt.keys() & baseline.by_prompt.keys()
    if len(shared) < 2 or metric.interval == "seeds":
        return Estimate(None), len(shared)
    ours, theirs = sample.only(shared), baseline.only(shared)
    draws = _draws(len(shared), metric.interval)
    resampled = [metric.pool(ours.drawn(counts)) - metric.pool(theirs.drawn(counts)) for counts in draws]
    return _interval(metric.pool(ours.stats) - metric.pool(theirs.stats), resampled, metric.interval), len(shared)
