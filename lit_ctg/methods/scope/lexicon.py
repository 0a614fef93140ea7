"""Each token's log-odds for the target. V tokens."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_ctg.methods.scope.data import ScopeData

PRIOR_TEXTS = 4
HIGHEST_ODDS = 2.5  # beyond this all words are equal, so that plausibility chooses among them
COUNTED_PIECES, CLASSIFIED_PIECES = 200_000, 3072  # the most that are read, for each side and in all
LONG_PIECE, SHORT_PIECE = 512, 32  # tokens; a book counts as many texts


def log_odds_of_words(wanted: Tensor, other: Tensor) -> Tensor:
    """[V], from how many texts on each side hold each token.

    Two standard errors are taken off, or an editor would chase the names and subjects that chance put on one side.
    """
    if not (wanted.any() and other.any()):
        return torch.zeros_like(wanted)
    shares = torch.stack([wanted.sum(), other.sum()]) / (wanted.sum() + other.sum())
    counts = torch.stack([wanted, other]) + PRIOR_TEXTS * shares[:, None]  # a token that neither side has is even
    odds = (counts[0] / shares[0]).log() - (counts[1] / shares[1]).log()
    error = (counts + 1).reciprocal().sum(dim=0).sqrt()
    return odds.sign() * (odds.abs() - 2 * error).clamp(0, HIGHEST_ODDS)


def target_odds(data: ScopeData) -> Tensor:
    """The target texts against the corpus's others or, with none, against what the backbone writes unprompted."""
    rows = _shuffled(data)
    wanted, other = rows[data.is_target[rows]], rows[~data.is_target[rows]]
    if len(other):
        return _odds(data, _pieces(data, wanted, LONG_PIECE), _pieces(data, other, LONG_PIECE))
    return _odds(data, _pieces(data, wanted, SHORT_PIECE), (ids[1:-1] for ids, start in data.pairs if start == 1))


def classifier_odds(data: ScopeData, log_odds: Callable[[list[list[int]]], Tensor]) -> Tensor:
    """The pieces of the corpus that a classifier puts in its class, against the rest."""
    pieces = [ids.tolist() for ids in islice(_pieces(data, _shuffled(data), SHORT_PIECE), CLASSIFIED_PIECES)]
    judged = list(zip(pieces, log_odds(pieces).tolist(), strict=True))
    return _odds(data, (ids for ids, odds in judged if odds > 0), (ids for ids, odds in judged if odds <= 0))


def _shuffled(data: ScopeData) -> Any:
    return np.random.default_rng(0).permutation(data.corpus.split("train"))


def _pieces(data: ScopeData, rows: Iterable[int], size: int) -> Iterator[Any]:
    for ids in (data.tokens.numbers(row)[1:-1] for row in rows):
        yield from (ids[at : at + size] for at in range(0, len(ids), size))


def _odds(data: ScopeData, wanted: Iterable[Any], other: Iterable[Any]) -> Tensor:
    counts = np.zeros((2, data.reads_with.config.vocab_size))
    for side, pieces in zip(counts, (wanted, other), strict=True):
        for ids in islice(pieces, COUNTED_PIECES):
            side[np.asarray(ids)] += 1  # once, however often a piece holds the token
    return log_odds_of_words(*torch.from_numpy(counts))
