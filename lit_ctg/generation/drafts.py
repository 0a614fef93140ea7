"""Continuing a text piece by piece, where only text passes: with a local model here, or through an API."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lit_ctg.generation import loop
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.cache import is_buffered
from lit_ctg.generation.rows import Row
from lit_ctg.generation.steppers import CausalStepper


@dataclass
class Request:
    row: Row
    text: str  # what has been written after the row's prompt
    tokens: int  # the most to add, by the backbone's count
    draw: int = 0  # requests that differ in this get different random numbers
    at_least: int = 0  # tokens before the text may end, where the backbone can be told so


class Draft(NamedTuple):
    text: str
    finish_reason: str  # stop, length or error
    error: str | None = None


class Drafter(Protocol):
    whole_words: bool  # whether the text that it is given must end between words

    def draft(self, requests: Sequence[Request]) -> list[Draft]: ...


class LocalDrafter:
    """Keeps the cache between calls, and rolls it back to where the text was changed."""

    whole_words = False

    def __init__(self, backbone: LocalBackbone) -> None:
        self.backbone, self.stepper = backbone, RollbackStepper(backbone)

    def draft(self, requests: Sequence[Request]) -> list[Draft]:
        rows = [self._row(request) for request in requests]
        for _ in loop.run(self.stepper, rows, self.backbone.end_ids, self.backbone.decode):
            pass
        return [Draft(row.text, str(row.finish_reason), row.error) for row in rows]

    def _row(self, request: Request) -> Row:
        row, backbone = request.row, self.backbone
        tokens = min(request.tokens, backbone.context - 1)
        settings = row.settings.model_copy(
            update={"max_new_tokens": tokens, "min_new_tokens": request.at_least, "stop": []}
        )
        ids = backbone.encode(row.prompt, settings.chat, request.text) if request.text else row.prompt_ids
        ids = ids[tokens - backbone.context :]
        return replace(
            row, prompt_ids=ids, settings=settings, draw=request.draw, tokens=[], text="", finish_reason=None
        )


def _owner(row: Row) -> Any:
    return id(row.prompt), row.sample, row.strength


class RollbackStepper(CausalStepper):
    """Started again, it reads only the end of each prompt, from the batch's earliest change on."""

    def __init__(self, backbone: LocalBackbone) -> None:
        super().__init__(backbone)
        self.rows: list[Row] = []

    def start(self, rows: Sequence[Row]) -> Tensor:
        self.owners = {tuple(row.prompt_ids): _owner(row) for row in rows}
        scores = super().start(rows)
        self.rows = list(rows)
        return scores

    def keep(self, index: Tensor) -> None:
        super().keep(index)
        self.rows = [self.rows[at] for at in index.tolist()]

    def read(self, prompts: list[tuple[int, ...]], room: int) -> Tensor:
        if not self.rows or not is_buffered(self.cache):
            return super().read(prompts, room)
        lengths, cached = self.is_real.sum(dim=1), defaultdict(list)
        for at, (row, length) in enumerate(zip(self.rows, lengths.tolist(), strict=True)):
            cached[_owner(row)].append((at, (row.prompt_ids + row.tokens)[:length]))
        matches = [
            max(((_shared(ids, old), at) for at, old in cached[self.owners[ids]]), default=(0, 0)) for ids in prompts
        ]
        # Every row reads as many tokens, which leaves no gap in the cache.
        unread = max(1, *(len(ids) - shared for ids, (shared, _) in zip(prompts, matches, strict=True)))
        ids, is_real = self.backbone.pad(prompts, side="left")
        kept = ids.shape[1] - unread
        if not kept:
            return super().read(prompts, room)
        parents = ids.new_tensor([at for _, at in matches])
        shift = (self.is_real.shape[1] - lengths[parents]) - (~is_real).sum(dim=1)  # of each row's first token
        columns = (torch.arange(kept, device=ids.device) + shift[:, None]).clamp(0, self.is_real.shape[1] - 1)
        for layer in self.cache.layers:
            layer.rearrange(parents, columns, unread + room)
        self.is_real = is_real
        return self._advance(ids[:, kept:])


def _shared(ids: Sequence[int], other: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(ids, other, strict=False)))
