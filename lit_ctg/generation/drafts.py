"""Continuing a text piece by piece, where only text passes: with a local model here, or through an API."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.cache import States, buffered_cache, is_buffered
from lit_ctg.generation.rows import Row
from lit_ctg.generation.steppers import CausalStepper
from lit_ctg.generation.thinking import think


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
        think(self.backbone, list(dict.fromkeys(request.row for request in requests)))
        rows = [self._row(request) for request in requests]
        is_alone = self.backbone.batching == "alone"
        for _ in self.backbone.write(rows) if is_alone else self.backbone.run(self.stepper, rows):
            pass
        return [Draft(row.text, str(row.finish_reason), row.error) for row in rows]

    def _row(self, request: Request) -> Row:
        row, backbone = request.row, self.backbone
        tokens = min(request.tokens, backbone.context - 1)
        settings = row.settings.model_copy(
            update={"max_new_tokens": tokens, "min_new_tokens": request.at_least, "stop": []}
        )
        ids = row.prompt_ids
        if request.text:
            own = row.thoughts and ids + backbone.plain_ids([request.text])[0]
            ids = own or backbone.encode(row.prompt, settings, request.text)
        ids = backbone.last(ids, backbone.context - tokens)
        return replace(
            row, prompt_ids=ids, settings=settings, draw=request.draw, tokens=[], text="", finish_reason=None
        )


def _owner(row: Row) -> Any:
    return id(row.prompt), row.sample, row.strength


class _Past(NamedTuple):
    """What a row has read."""

    ids: list[int]
    layers: list[States]


class RollbackStepper(CausalStepper):
    """Started again, it reads each prompt only from where it differs from what its row has read."""

    def __init__(self, backbone: LocalBackbone) -> None:
        super().__init__(backbone)
        self.rows: list[Row] = []
        self.pasts: dict[Any, list[_Past]] = defaultdict(list)

    def start(self, rows: Sequence[Row]) -> Tensor:
        self._set_aside(range(len(self.rows)), lambda part: part)
        self.matches = {tuple(row.prompt_ids): self._match(row) for row in rows}
        self.pasts.clear()
        scores = super().start(rows)
        self.rows, self.matches = list(rows), {}
        return scores

    def keep(self, index: Tensor) -> None:
        self._set_aside(set(range(len(self.rows))) - set(index.tolist()), torch.clone)  # their places will be taken
        super().keep(index)
        self.rows = [self.rows[at] for at in index.tolist()]

    def _set_aside(self, places: Iterable[int], hold: Callable[[Tensor], Tensor]) -> None:
        for at in places if self.rows and is_buffered(self.cache) else ():
            row, length = self.rows[at], int(self.is_real[at].sum())
            layers: list[States] = [
                [hold(part[at : at + 1, :, -length:]) for part in (layer.keys, layer.values)]
                for layer in self.cache.layers
            ]
            self.pasts[_owner(row)].append(_Past((row.prompt_ids + row.tokens)[:length], layers))

    def _match(self, row: Row) -> _Past:
        """The longest opening of the prompt that has been read. Its last token is read again, for its scores."""
        ids = row.prompt_ids[:-1]
        found = (past._replace(ids=ids[: _shared(ids, past.ids)]) for past in self.pasts[_owner(row)])
        return max(found, key=lambda past: len(past.ids), default=_Past([], []))

    def unread(self, prompts: list[tuple[int, ...]]) -> list[int]:
        return [len(ids) - len(self.matches[ids].ids) for ids in prompts]

    def read_group(self, prompts: list[tuple[int, ...]], group: list[int], room: int) -> Tensor:
        members = [prompts[at] for at in group]
        unread = max(self.unread(members))  # every row reads as many tokens, which leaves no gap in the cache
        ids, self.is_real = self.backbone.pad(members, side="left")
        self.cache, kept = buffered_cache(self.model.config, unread + room), ids.shape[1] - unread
        for at, member in enumerate(members):
            if (own := len(member) - unread) > 0:
                for layer, states in zip(self.cache.layers, self.matches[member].layers, strict=True):
                    layer.place([part[:, :, :own] for part in states], slice(at, at + 1), len(members), kept)
        return self._advance(ids[:, kept:])


def _shared(ids: Sequence[int], other: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(ids, other, strict=False)))
