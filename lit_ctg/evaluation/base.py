"""The base of every metric: measure each text once, then pool."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lit_ctg.generation.rows import Result
from lit_ctg.models.pretrained import Pretrained

Stats = NDArray[np.float64]  # one text's numbers


def is_scorable(result: Result) -> bool:
    """An empty or failed output is counted elsewhere, and never scored."""
    return not result.error and bool(result.text.strip())


class TextMetric(Metric):
    """Keeps each text's own numbers, so its value cannot depend on batches, order or processes.

    The same numbers give intervals, paired differences and groups with no further model pass.
    """

    is_differentiable = False
    full_state_update = False
    values: list[Tensor]
    sizes: list[Tensor]

    def __init__(self, judge: Pretrained | None = None) -> None:
        super().__init__()
        self.judge = judge
        self.add_state("values", [], dist_reduce_fx="cat")
        self.add_state("sizes", [], dist_reduce_fx="cat")

    def read(self, result: Result) -> Any:
        """All of a result that its numbers depend on, as plain data."""
        return result.text

    @abstractmethod
    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        """A sequence of numbers for each input."""

    def pool(self, stats: Sequence[Stats]) -> float:
        """By default, the mean of each text's first number."""
        return float(np.mean([numbers[0] for numbers in stats]))

    def settings(self) -> dict[str, Any]:
        """All else that `measure` depends on. It keys the cache, and is recorded with the results."""
        judge = self.judge
        return {"model": judge.name, "revision": judge.revision, "dtype": judge.placement.dtype_name} if judge else {}

    def stats(self, results: Sequence[Result]) -> list[Stats]:
        inputs = [self.read(result) for result in results]
        return [
            np.asarray(numbers, dtype=np.float64).reshape(-1) for numbers in (self.measure(inputs) if inputs else [])
        ]

    def update(self, results: Sequence[Result]) -> None:
        stats = self.stats([result for result in results if is_scorable(result)])
        self.values.append(torch.as_tensor(np.concatenate([np.empty(0), *stats]), device=self.device))
        self.sizes.append(torch.tensor([len(numbers) for numbers in stats], dtype=torch.long, device=self.device))

    def compute(self) -> Tensor:
        sizes = dim_zero_cat(self.sizes).tolist()
        stats = [part.numpy() for part in dim_zero_cat(self.values).cpu().split(sizes)] if sizes else []
        return torch.tensor(self.pool(stats) if stats else math.nan, dtype=torch.float64, device=self.device)


def ratio(stats: Sequence[Stats], numerator: int = 0, denominator: int = 1) -> float:
    """A ratio of sums, which weighs each text by its size."""
    totals = np.sum(stats, axis=0)
    return float(totals[numerator] / totals[denominator]) if totals[denominator] else math.nan
