"""The base of every metric: measure each text once, then pool."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lit_ctg.files import atomic, cache_entry, digest
from lit_ctg.generation.prompts import Result
from lit_ctg.models.pretrained import Pretrained

Stats = NDArray[np.float64]  # one text's numbers
CACHE_FORMAT = 2  # raise it when a judge's numbers change for the same text and settings


def is_scorable(result: Result) -> bool:
    """An empty or failed output is counted elsewhere, and never scored."""
    return not result.error and bool(result.text.strip())


class TextMetric(Metric):
    """Keeps each text's own numbers, so its value cannot depend on batches, order or processes.

    The same numbers give intervals, paired differences and groups with no further model pass.
    """

    is_differentiable = False
    full_state_update = False
    is_control: ClassVar[bool] = False
    needs: ClassVar[str] = "a text"
    # How an interval is found: the bootstrap, halves of the prompts (where a repeated text would bias it), or seeds.
    interval: ClassVar[str] = "bootstrap"
    values: list[Tensor]
    sizes: list[Tensor]

    def __init__(self, judge: Pretrained | None = None) -> None:
        super().__init__()
        self.judge = judge
        self.add_state("values", [], dist_reduce_fx="cat")
        self.add_state("sizes", [], dist_reduce_fx="cat")

    def read(self, result: Result) -> Any:
        """All of a result that its numbers depend on, as plain data. None where it cannot be scored."""
        return result.text

    @abstractmethod
    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        """A sequence of numbers for each input, with NaN where the judge failed."""

    def pool(self, stats: Sequence[Stats]) -> float:
        """By default, the mean of each text's first number."""
        return mean(stats)

    def by_seed(self, stats: Sequence[Stats]) -> list[float]:
        """For a metric that is random itself."""
        return [self.pool(stats)]

    def settings(self) -> dict[str, Any]:
        """All else that `measure` depends on. It keys the cache, and is recorded with the results."""
        judge = self.judge
        return {"model": judge.name, "revision": judge.revision, "dtype": judge.placement.dtype_name} if judge else {}

    def _measure(self, inputs: list[Any]) -> list[Stats]:
        return [
            np.asarray(numbers, dtype=np.float64).reshape(-1) for numbers in (self.measure(inputs) if inputs else [])
        ]

    def cached_measure(self, inputs: list[Any]) -> list[Stats]:
        """A model scores one list of inputs once, so adding a system to a report costs only that system."""
        if self.judge is None or not inputs:
            return self._measure(inputs)
        with cache_entry(f"{digest(CACHE_FORMAT, type(self).__qualname__, self.settings(), inputs)}.npy") as path:
            if not path.exists():
                with atomic(path) as draft, draft.open("wb") as file:
                    np.save(file, np.stack(self._measure(inputs)))
            return list(np.load(path))

    def scored(self, results: Sequence[Result], cached: bool = False) -> list[tuple[Result, Stats]]:
        """The results that could be scored, each with its numbers."""
        readable = [
            (result, read) for result in filter(is_scorable, results) if (read := self.read(result)) is not None
        ]
        stats = (self.cached_measure if cached else self._measure)([read for _, read in readable])
        return [
            (result, found) for (result, _), found in zip(readable, stats, strict=True) if not np.isnan(found).any()
        ]

    def update(self, results: Sequence[Result]) -> None:
        stats = [numbers for _, numbers in self.scored(results)]
        bits = np.concatenate([np.empty(0), *stats]).view(np.int64)  # not every device has float64
        self.values.append(torch.as_tensor(bits, device=self.device))
        self.sizes.append(torch.tensor([len(numbers) for numbers in stats], dtype=torch.long, device=self.device))

    def compute(self) -> Tensor:
        sizes = dim_zero_cat(self.sizes).tolist()
        stats = (
            [part.numpy().view(np.float64) for part in dim_zero_cat(self.values).cpu().split(sizes)] if sizes else []
        )
        return torch.tensor(self.pool(stats) if stats else math.nan, dtype=torch.float64)


def mean(stats: Sequence[Stats], column: int = 0) -> float:
    return float(np.asarray(stats)[:, column].mean())


def ratio(stats: Sequence[Stats], numerator: int = 0, denominator: int = 1) -> float:
    """A ratio of sums, which weighs each text by its size."""
    totals = np.sum(stats, axis=0)
    return float(totals[numerator] / totals[denominator]) if totals[denominator] else math.nan
