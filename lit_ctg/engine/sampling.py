"""Drawing tokens: temperature, top-k, top-p and min-p, each row by its own settings. B rows, V tokens.

Off the CPU, no shape here depends on a tensor's values and nothing waits for the device, so it can be captured.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lit_ctg.engine.steering import likeliest

FAILED = -1  # in place of a token, where no token has a finite score
CPU_ROWS = 8  # so few rows of a vocabulary stay in the processor's cache between passes
# SplitMix64's increment and its two rounds (Steele et al., 2014), as signed numbers.
INCREMENT = 0x9E3779B97F4A7C15 - 2**64
ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


class Sampling(NamedTuple):
    """Each is [B, 1]."""

    stream: Tensor
    step: Tensor  # tokens drawn so far
    top_k: Tensor  # 0 is all
    temperature: Tensor  # 0 is greedy
    top_p: Tensor
    min_p: Tensor

    def select(self, rows: slice | Tensor) -> Sampling:
        return Sampling(*(part[rows] for part in self))


def uniform(stream: Tensor, counters: Tensor) -> Tensor:
    """Numbers in (0, 1), each a function of its stream and its counter alone."""
    bits = stream + (counters + 1) * INCREMENT
    for shift, factor in ROUNDS:
        bits = (bits ^ (bits >> shift & (1 << 64 - shift) - 1)) * factor
    return ((bits >> 41 & (1 << 23) - 1).float() + 0.5) / 2**23


def choose(logits: Tensor, sampling: Sampling, top_k: int, temperatures: set[float]) -> Tensor:
    """A token [B] for each row. `top_k` is the rows' highest, and `temperatures` are all of theirs."""
    if logits.is_cpu and len(logits) > CPU_ROWS:
        parts = (slice(at, at + CPU_ROWS) for at in range(0, len(logits), CPU_ROWS))
        return torch.cat([choose(logits[rows], sampling.select(rows), top_k, temperatures) for rows in parts])
    best = logits.amax(dim=1, keepdim=True)  # NaN if any logit is
    tokens = logits.argmax(dim=1, keepdim=True) if 0 in temperatures else None
    if tokens is None or len(temperatures) > 1:
        drawn = _sample(_weights(logits, best, sampling, top_k, temperatures), sampling)
        tokens = drawn if tokens is None else tokens.where(sampling.temperature == 0, drawn)
    return tokens.where(best.isfinite(), FAILED)[:, 0]


def _weights(logits: Tensor, best: Tensor, sampling: Sampling, top_k: int, temperatures: set[float]) -> Tensor:
    """Probabilities over the likeliest token's, padded with zeros to a square number."""
    side = math.isqrt(logits.shape[1] - 1) + 1
    scores = pad(logits, (0, side * side - logits.shape[1]), value=-math.inf).sub_(best)
    if top_k:
        highest = likeliest(scores, top_k)[0].sort(descending=True).values
        floor = highest.gather(1, (sampling.top_k - 1).clamp(0, highest.shape[1] - 1))
        scores.masked_fill_(scores < floor.where(sampling.top_k > 0, -math.inf), -math.inf)
    return (scores if temperatures == {1} else scores.div_(sampling.temperature.clamp(1e-30, 1e30))).exp_()


def _sample(weights: Tensor, sampling: Sampling) -> Tensor:
    """[B, 1]. A draw from all tokens stands if it lies in the nucleus. If not, one from the nucleus replaces it.

    That is exact, and on a CPU it spares most rows the sort that finds the nucleus.
    """
    tokens, total = _race(weights, sampling, 0)
    drawn, limit = weights.gather(1, tokens), (total * sampling.top_p).where(sampling.top_p < 1, math.inf)
    likelier = torch.gt(weights, drawn, out=torch.empty_like(weights)).mul_(weights).sum(dim=1, keepdim=True)
    missed = (likelier >= limit) | (drawn < sampling.min_p)
    if not weights.is_cpu:
        return tokens.where(~missed, _from_nucleus(weights, limit, sampling))
    if len(rows := missed[:, 0].nonzero()[:, 0]):
        tokens[rows] = _from_nucleus(weights[rows], limit[rows], sampling.select(rows))
    return tokens


def _from_nucleus(weights: Tensor, limit: Tensor, sampling: Sampling) -> Tensor:
    """A token lies in the nucleus when the strictly likelier tokens hold less than the limit."""
    ranked = (torch.from_numpy(np.sort(weights.numpy())) if weights.is_cpu else weights.sort().values).flip(1)
    last = torch.searchsorted(ranked.cumsum(dim=1), limit).clamp(max=ranked.shape[1] - 1)
    return _race(weights * (weights >= ranked.gather(1, last).maximum(sampling.min_p)), sampling, 1)[0]


def _race(weights: Tensor, sampling: Sampling, attempt: int) -> tuple[Tensor, Tensor]:
    """A token and the total weight, each [B, 1], by a race between blocks and then one within the winning block.

    Unlike a search of the cumulative sum, rounding changes a race only at a near tie.
    """
    side = math.isqrt(weights.shape[1])
    counters = (2 * sampling.step + attempt) * 2 * side + torch.arange(2 * side, device=weights.device)
    times = uniform(sampling.stream, counters).log_().neg_()
    blocks = (square := weights.view(-1, side, side)).sum(dim=2)
    block = (blocks / times[:, :side]).argmax(dim=1, keepdim=True)
    within = square.gather(1, block[..., None].expand(-1, 1, side))[:, 0] / times[:, side:]
    return block * side + within.argmax(dim=1, keepdim=True), blocks.sum(dim=1, keepdim=True)
