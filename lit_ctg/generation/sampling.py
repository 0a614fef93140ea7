"""The one sampler: bans, temperature, top-k and top-p, with each row's own settings and random stream."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from lit_ctg.generation.rows import Row

FAILED = -1  # in place of a token, where no token has a finite score
CPU_ROWS = 16  # so few rows of a vocabulary stay in the processor's cache between passes


def choose(scores: Tensor, rows: Sequence[Row], end_ids: Collection[int]) -> list[int]:
    """One token for each row of log-weights [B, V]. The scores are overwritten."""
    bans = [(index, token) for index, row in enumerate(rows) for token in banned_tokens(row, end_ids)]
    if bans:
        scores[tuple(zip(*bans, strict=True))] = -math.inf
    size = CPU_ROWS if scores.is_cpu else len(rows)
    return [
        token for at in range(0, len(rows), size) for token in _choose(scores[at : at + size], rows[at : at + size])
    ]


def banned_tokens(row: Row, end_ids: Collection[int]) -> list[int]:
    banned = list(end_ids) if len(row.tokens) < row.settings.min_new_tokens else []
    banned += [run[-1] for run in row.banned if row.tokens[len(row.tokens) - len(run) + 1 :] == list(run[:-1])]
    if n := row.settings.no_repeat_ngram_size:
        text = row.prompt_ids + row.tokens
        opening = text[len(text) - n + 1 :]
        # Only n-grams that end in a new token count, so the text may quote its prompt once.
        ends = range(max(len(row.prompt_ids), n - 1), len(text))
        banned += [text[end] for end in ends if text[end - n + 1 : end] == opening]
    return banned


def _choose(scores: Tensor, rows: Sequence[Row]) -> list[int]:
    best = scores.amax(dim=1, keepdim=True)  # NaN if any score is
    usable = best.isfinite().flatten().tolist()
    tokens = [FAILED] * len(rows)
    sampled = []
    for index, row in enumerate(rows):
        if usable[index] and row.settings.temperature == 0:
            tokens[index] = int(scores[index].argmax())
        elif usable[index]:
            sampled.append(index)
    if len(sampled) < len(rows):
        scores, best, rows = scores[sampled], best[sampled], [rows[index] for index in sampled]
    if sampled:
        for index, token in zip(sampled, _sample(_weights(scores.sub_(best), rows), rows), strict=True):
            tokens[index] = token
    return tokens


def _weights(scores: Tensor, rows: Sequence[Row]) -> Tensor:
    """Unnormalised probabilities after temperature and top-k, padded with zeros to a square [B, S, S]."""
    count, vocabulary = scores.shape
    if any(row.settings.temperature != 1 for row in rows):
        scores /= scores.new_tensor([[row.settings.temperature] for row in rows]).clamp(min=1e-30)
    if any(row.settings.top_k for row in rows):
        ranks = torch.tensor([[min(row.settings.top_k, vocabulary)] for row in rows], device=scores.device)
        floor = scores.topk(int(ranks.max())).values.gather(1, (ranks - 1).clamp(min=0))
        scores.masked_fill_(scores < floor.masked_fill(ranks == 0, -math.inf), -math.inf)
    side = math.isqrt(vocabulary - 1) + 1
    return torch.nn.functional.pad(scores.exp_(), (0, side * side - vocabulary)).view(count, side, side)


def _sample(weights: Tensor, rows: Sequence[Row]) -> list[int]:
    """Exact nucleus sampling with no sort.

    A token lies in the nucleus when the strictly likelier tokens hold less than top_p. So draw from
    everything and test that; after a miss, the nucleus lies among those likelier tokens.

    A draw is a race between blocks and then one within the winning block. Unlike a search of the
    cumulative sum, rounding changes a race only at a near tie.
    """
    side = weights.shape[1]
    streams = [row.random() for row in rows]
    blocks = weights.sum(dim=2)  # [B, S]
    limits = blocks.sum(dim=1) * weights.new_tensor([row.settings.top_p for row in rows])
    tokens = torch.empty(len(rows), dtype=torch.long, device=weights.device)
    pending = torch.arange(len(rows), device=weights.device)
    while len(pending):
        clocks = np.stack([streams[index].standard_exponential((2, side)) for index in pending.tolist()])
        times = torch.as_tensor(clocks, dtype=weights.dtype, device=weights.device).clamp_(min=1e-30)
        each = torch.arange(len(pending), device=weights.device)
        block = (blocks / times[:, 0]).argmax(dim=1)
        within = (weights[each, block] / times[:, 1]).argmax(dim=1)
        tokens[pending] = block * side + within
        for row_weights, drawn in zip(weights, weights[each, block, within].tolist(), strict=True):
            torch.threshold_(row_weights, drawn, 0)
        blocks = weights.sum(dim=2)
        missed = blocks.sum(dim=1) >= limits
        pending, weights, blocks, limits = pending[missed], weights[missed], blocks[missed], limits[missed]
    return tokens.tolist()
