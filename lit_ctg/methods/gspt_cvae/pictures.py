"""Pictures of latents and graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lit_ctg.errors import require
from lit_ctg.methods.gspt_cvae.graph import Graph

LABELS, TOKENS = 10, 60


def draw_latents(figure: Any, means: Any, labels: Sequence[str]) -> None:
    """t-SNE, with a colour for each of the commonest labels."""
    embedding = require("sklearn.manifold", "evaluate").TSNE(
        perplexity=min(30, (len(means) - 1) / 3), init="random", random_state=0
    )
    points, (names, counts) = embedding.fit_transform(np.asarray(means)), np.unique(labels, return_counts=True)
    named, axes = names[np.argsort(-counts)][:LABELS].tolist(), figure.subplots()
    groups = {name: np.equal(labels, name) for name in named} | {"(others)": ~np.isin(labels, named)}
    dots = {
        name[:40]: axes.scatter(*points[members].T, s=9, color=None if name in named else "lightgrey")
        for name, members in groups.items()
        if members.any()
    }
    axes.set(xticks=[], yticks=[], title=f"The latents of {len(points):,} texts, by t-SNE")
    figure.legend(dots.values(), dots.keys(), loc="outside right upper", frameon=False, markerscale=2)


def draw_graph(figure: Any, graph: Graph, tokens: Sequence[str]) -> None:
    """The first tokens in a line, with an arc for each edge, darker for a greater cosine."""
    tokens, axes, angles = tokens[:TOKENS], figure.subplots(), np.linspace(0, np.pi, 30)
    for (first, second), weight in zip(graph.edges.T.tolist(), graph.weights.tolist(), strict=True):
        if first < second < len(tokens):
            radius = (second - first) / 2
            axes.plot(first + radius * (1 + np.cos(angles)), radius * np.sin(angles), color="C0", alpha=min(1, weight))
    axes.set_xticks(range(len(tokens)), [token.strip() for token in tokens], rotation=90)
    axes.set(yticks=[], ylim=(0, None))
    axes.spines[["top", "left", "right"]].set_visible(False)


def draw_degrees(figure: Any, graphs: dict[float, Graph], chosen: float) -> None:
    degrees, axes = torch.stack([graph.degrees() for graph in graphs.values()]).float().cpu(), figure.subplots()
    axes.plot(list(graphs), degrees.mean(dim=1), label="mean")
    axes.fill_between(list(graphs), *np.quantile(degrees, [0.1, 0.9], axis=1), alpha=0.2, label="80% of the tokens")
    axes.axvline(chosen, color="grey", linestyle=":", label=f"threshold {chosen:.3f}")
    axes.set(xlabel="threshold", ylabel="neighbours of a token")
    axes.legend(frameon=False)
