"""MAUVE (Pillutla et al., NeurIPS 2021), from its definition."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import rel_entr
from torch import Tensor

from lit_ctg.errors import require
from lit_ctg.evaluation.base import Stats, TextMetric
from lit_ctg.evaluation.references import references_of
from lit_ctg.files import digest
from lit_ctg.generation.prompts import Result
from lit_ctg.scoring.encoder import TextEncoder

SEEDS, SCALE, MIXTURES, KEPT_VARIANCE = 5, 5, 25, 0.9


def frontier_area(p: Stats, q: Stats) -> float:
    """The area under the curve (exp(-c·KL(q, r)), exp(-c·KL(p, r))), as r runs over the mixtures of two histograms."""
    weights = np.linspace(1e-6, 1 - 1e-6, MIXTURES)[:, None]
    mixtures = weights * p + (1 - weights) * q
    x, y = (np.exp(-SCALE * rel_entr(side, mixtures).sum(axis=1)) for side in (q, p))
    return float(np.trapezoid(np.r_[0, y, 1][::-1], np.r_[1, x, 0][::-1]))


def mauve_scores(texts: Stats, references: Stats) -> list[float]:
    """One score for each k-means seed, from features [N, D] and [M, D]."""
    cluster, decomposition = require("sklearn.cluster", "evaluate"), require("sklearn.decomposition", "evaluate")
    points = np.concatenate([texts, references])
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    # k-means starts from positions in the list, so the list is put in an order of its own.
    order = np.argsort(points @ np.random.default_rng(0).normal(size=points.shape[1]), kind="stable")
    points = decomposition.PCA(KEPT_VARIANCE, svd_solver="full").fit_transform(points[order])
    is_text = order < len(texts)
    buckets = max(2, round(min(len(texts), len(references)) / 10))
    scores = []
    for seed in range(SEEDS):
        found = cluster.KMeans(buckets, init="random", n_init=5, max_iter=500, random_state=seed).fit_predict(points)
        p, q = (np.bincount(found[side], minlength=buckets) / side.sum() for side in (is_text, ~is_text))
        scores.append(frontier_area(p, q))
    return scores


class Mauve(TextMetric):
    """The mean over five k-means seeds. It compares two sets, and rises as they shrink: compare equal counts."""

    higher_is_better = True
    needs = "a `reference` column, or --references"
    interval = "seeds"
    judge: TextEncoder

    def __init__(self, judge: TextEncoder, corpus: Sequence[str] = ()) -> None:
        super().__init__(judge)
        require("sklearn", "evaluate")
        self.corpus = corpus
        self.corpus_features: Stats | None = None

    def read(self, result: Result) -> Any:
        texts = [result.text.strip(), *([] if self.corpus else references_of(result)[:1])]
        return texts if self.corpus or len(texts) == 2 else None

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        """The last token's state for the text and, with no corpus, for its reference. Each window has one."""

        def last(states: Tensor) -> Tensor:
            windows = states.split(self.judge.window)
            return torch.stack([window[-1] * len(window) / len(states) for window in windows]).sum(dim=0)

        states = iter(self.judge.states([text for texts in inputs for text in texts], reduce=last))
        return [np.concatenate([next(states).numpy() for _ in texts]) for texts in inputs]

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"references": digest(self.corpus) if self.corpus else "the rows' own"}

    def by_seed(self, stats: Sequence[Stats]) -> list[float]:
        if self.corpus and self.corpus_features is None:
            self.corpus_features = np.stack(self.cached_measure([[text.strip()] for text in self.corpus]))
        features = np.stack(stats)
        sides = np.split(features, 2, axis=1) if self.corpus_features is None else (features, self.corpus_features)
        return mauve_scores(*sides) if len(features) > 1 else [np.nan]

    def pool(self, stats: Sequence[Stats]) -> float:
        return float(np.mean(self.by_seed(stats)))
