"""The dynamic sliding-window graph. Texts lie end to end as N nodes, and no window crosses from one to the next."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lit_ctg.models.hardware import inference, widened

FIRST_WIDTH, NARROWEST = 3, 2


class Graph(NamedTuple):
    widths: Tensor  # [N]: how many nodes the window that starts at each node holds
    edges: Tensor  # [2, edges], each in both directions
    weights: Tensor  # [edges]

    def degrees(self) -> Tensor:
        """How many neighbours each node has."""
        return self.edges[0].bincount(minlength=len(self.widths))


def forward_cosines(features: Tensor, reach: int) -> Tensor:
    """[N, reach]: each node's cosine with the nodes after it. Each block is multiplied with itself and the next."""
    count, size = len(features), reach + 1
    with inference():
        padded = pad(widened(features), (0, 0, 0, -count % size + size))
        products = padded.unflatten(0, (-1, size))[:-1] @ padded.unfold(0, 2 * size, size)  # [blocks, size, 2 size]
    steps = torch.arange(size, device=features.device)
    band = products[:, steps[:, None], steps[:, None] + steps].flatten(0, 1)[:count]  # its first column: squared norms
    norms = pad(band[:, 0].sqrt().clamp(min=1e-12), (0, reach), value=1).unfold(0, size, 1)
    return band[:, 1:] / (norms[:, :1] * norms[:, 1:])


def window_means(cosines: Tensor) -> Tensor:
    """[N, reach]: the mean cosine within the window of 2, 3, ... nodes that starts at each node."""
    sums = cosines.cumsum(dim=1).T.contiguous()  # so far, of the pairs that hold the window's first node
    for wider in range(1, len(sums)):
        sums[wider, :-1] += sums[wider - 1, 1:]
    widths = torch.arange(NARROWEST, NARROWEST + len(sums), device=sums.device)
    return sums.T / (widths * (widths - 1) / 2)


def window_widths(is_close: Tensor, lengths: Sequence[int]) -> Tensor:
    """The one sequential step: a window whose mean is above the threshold widens the next, and any other narrows it."""
    widest, widths = is_close.shape[1] + 1, []
    answers = iter((is_close.long() << torch.arange(widest - 1, device=is_close.device)).sum(dim=1).tolist())
    for length in lengths:
        width = min(FIRST_WIDTH, widest)
        for left, bits in zip(range(length, 0, -1), answers, strict=False):
            widths.append(held := min(width, left))
            width = min(width + 1, widest) if bits << NARROWEST >> held & 1 else max(width - 1, NARROWEST)
    return torch.tensor(widths, device=is_close.device)


def build_graph(features: Tensor, lengths: Sequence[int], threshold: float, widest: int) -> Graph:
    """A window's end never moves back, so a node's later neighbours are exactly the rest of its own window."""
    cosines = forward_cosines(features, widest - 1)
    widths = window_widths(window_means(cosines) > threshold, lengths)
    is_edge = (torch.arange(1, widest, device=widths.device) < widths[:, None]) & (cosines > 0)
    first, gap = is_edge.nonzero().T
    edges = torch.stack([first, first + gap + 1])
    return Graph(widths, torch.cat([edges, edges.flip(0)], dim=1), cosines[is_edge].repeat(2))


def calibrate(features: Tensor, lengths: Sequence[int], mean_width: float, widest: int) -> float:
    """The threshold at which these texts' windows have this mean width, by bisection."""
    means, low, high = window_means(forward_cosines(features, widest - 1)), -1.0, 1.0
    for _ in range(14):
        middle = (low + high) / 2
        is_too_wide = window_widths(means > middle, lengths).float().mean() > mean_width
        low, high = (middle, high) if is_too_wide else (low, middle)
    return (low + high) / 2
