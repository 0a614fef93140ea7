"""What the training corpus says about attributes: their scale, their usual range, and how they move together."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_ctg.methods.lingconv.attributes import COUNT, index
from lit_ctg.methods.lingconv.extractor import Vectors

BANK, PUBLISHED_RIDGE = 1000, 1000
RIDGE = 1e-3  # some attributes are sums of others
IMPUTATIONS = ("source", "corpus", "published")


class Scale(nn.Module):
    mean: Tensor  # [40], NaN until it is fitted
    deviation: Tensor
    bounds: Tensor  # [2, 40]
    per_sentence: Tensor  # [40]: what one more sentence adds
    bank: Tensor  # [1000, 40]: training sentences' attributes
    grams: Tensor  # [3, 40, 40], for each way to impute

    def __init__(self) -> None:
        super().__init__()
        shapes = {"mean": (), "deviation": (), "bounds": (2,), "per_sentence": (), "bank": (BANK,), "grams": (3, COUNT)}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.full((*shape, COUNT), torch.nan))

    def fit(self, sources: Vectors, targets: Vectors) -> None:
        """From the training pairs. A module that is being adapted keeps the scale that it has learnt with."""
        if not self.mean.isnan().any():
            return
        deviation = np.where(np.ptp(sources, axis=0) > 0, sources.std(axis=0), 1)
        normal, changes = (sources - sources.mean(axis=0)) / deviation, (targets - sources) / deviation
        sentences, bank = normal[:, index("sentences")], farthest_first(normal, BANK)
        distinct = np.random.default_rng(0).permutation(np.unique(sources, axis=0))
        found = {
            "mean": sources.mean(axis=0),
            "deviation": deviation,
            "bounds": np.percentile(np.concatenate([sources, targets]), [0.1, 99.9], axis=0),
            "per_sentence": sentences @ normal / len(normal) * deviation / deviation[index("sentences")]
            if sentences.any()
            else sources.mean(axis=0),
            "bank": np.resize(distinct[:BANK], (BANK, COUNT)),
            "grams": np.stack(
                [gram(changes, RIDGE * len(changes)), gram(normal, RIDGE * len(normal)), gram(bank, PUBLISHED_RIDGE)]
            ),
        }
        for name, values in found.items():
            self.get_buffer(name).copy_(torch.from_numpy(values))

    def array(self, name: str) -> Vectors:
        return self.get_buffer(name).cpu().double().numpy()

    def forward(self, raw: Tensor) -> Tensor:
        return (raw - self.mean) / self.deviation

    def raw(self, normal: Tensor) -> Tensor:
        return normal * self.deviation + self.mean

    def errors(self, achieved: Vectors, target: Vectors) -> Vectors:
        """In standard deviations. The mean of their squares is the attribute error."""
        return (achieved - target) / self.array("deviation")

    def error(self, achieved: Vectors, target: Vectors) -> Any:
        return np.square(self.errors(achieved, target)).mean(axis=-1)

    def impute(self, given: Mapping[int, float], way: str = "corpus", source: Vectors | None = None) -> Vectors:
        """All 40 raw values. For `source`, what is imputed is the change from it."""
        origin, known = source if way == "source" and source is not None else self.array("mean"), list(given)
        values, deviation = np.array(list(given.values())), self.array("deviation")
        filled = origin + deviation * regress(
            self.array("grams")[IMPUTATIONS.index(way)], known, (values - origin[known]) / deviation[known]
        )
        filled[known] = values
        return filled


def gram(vectors: Vectors, ridge: float) -> Vectors:
    return vectors.T @ vectors + ridge * np.eye(vectors.shape[1])


def regress(gram: Vectors, known: list[int], values: Vectors) -> Vectors:
    """G[:, o] G[o, o]^-1 x[o], which is where chained ridge regressions converge."""
    return gram[:, known] @ np.linalg.solve(gram[np.ix_(known, known)], values)


def farthest_first(vectors: Vectors, count: int) -> Vectors:
    """The paper's bank: each pick has the greatest mean distance to those before it."""
    points = vectors.astype(np.float32)
    squares, totals = np.square(points).sum(axis=1), np.zeros(len(points))
    picks = [int(squares.argmax())]
    while len(picks) < min(count, len(points)):
        totals += np.sqrt(np.maximum(0, squares + squares[picks[-1]] - 2 * (points @ points[picks[-1]])))
        totals[picks[-1]] = -np.inf
        picks.append(int(totals.argmax()))
    return vectors[picks]
