"""The paper's score of an edit, with nothing computed twice. B pairs, L positions, C changed positions."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lit_ctg.methods.scope.losses import differences, repetition
from lit_ctg.scoring.masked import MaskedModel

Memo = dict[tuple[int, int], float]  # a stored pair's number and a position; -1 for the classifier's score of it


class EditJudge:
    """Serves one batch. `memo` holds scores of the unedited pairs from earlier epochs, and `learnt` the new ones."""

    def __init__(
        self,
        scorer: MaskedModel,
        classify: Callable[[list[list[int]]], Tensor] | None,
        repetition_weight: float,
        pairs: Tensor,
        is_real: Tensor,
        numbers: Sequence[int],
        memo: Memo,
    ) -> None:
        self.scorer, self.classify, self.repetition_weight, self.is_real = scorer, classify, repetition_weight, is_real
        self.numbers, self.memo = dict(zip(self._texts(pairs), numbers, strict=True)), memo
        self.known: dict[tuple[tuple[int, ...], int], float] = {}

    @property
    def learnt(self) -> Memo:
        return {(self.numbers[ids], at): score for (ids, at), score in self.known.items() if ids in self.numbers}

    def gains(self, before: Tensor, after: Tensor) -> Tensor:
        """d [C], in the order of `after[before != after]`. Each side is scored in its own whole text."""
        is_changed = before != after
        places = is_changed.nonzero().tolist()
        sides = [[(texts[row], at) for row, at in places] for texts in map(self._texts, (before, after))]
        scores = self._look_up(sides[0] + sides[1], lambda keys: self.scorer.own_logits(*zip(*keys, strict=True)))
        if classify := self.classify:
            wholes = [(ids, -1) for ids, _ in sides[0] + sides[1]]
            scores += self._look_up(wholes, lambda keys: classify([list(ids) for ids, _ in keys]))
        repeats = torch.stack([repetition(ids, self.is_real)[is_changed.cpu()] for ids in (before, after)])
        return differences(*(scores.view(2, -1).to(repeats) + self.repetition_weight * repeats))

    def _texts(self, ids: Tensor) -> list[tuple[int, ...]]:
        return [tuple(row[:length]) for row, length in zip(ids.tolist(), self.is_real.sum(dim=1).tolist(), strict=True)]

    def _look_up(self, keys: list[tuple[tuple[int, ...], int]], compute: Callable[..., Tensor]) -> Tensor:
        found = {key: self.known.get(key, self.memo.get((self.numbers.get(key[0], -1), key[1]))) for key in keys}
        if missing := [key for key, score in found.items() if score is None]:
            self.known |= zip(missing, compute(missing).tolist(), strict=True)
        return torch.tensor([self.known.get(key, found[key]) for key in keys], dtype=torch.float64)
