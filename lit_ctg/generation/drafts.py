"""Continuing a text piece by piece, where only text passes: with a local model here, or through an API."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lit_ctg.engine.scheduler import Pipeline
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.rows import Row


@dataclass
class DraftRequest:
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

    def draft(self, requests: Sequence[DraftRequest]) -> Pipeline[list[Draft]]: ...


class LocalDrafter:
    """The engine still has the text before an edit in its cache, so only what follows is read again."""

    whole_words = False

    def __init__(self, backbone: LocalBackbone) -> None:
        self.backbone = backbone

    def draft(self, requests: Sequence[DraftRequest]) -> Pipeline[list[Draft]]:
        yield (rows := [self._row(request) for request in requests])
        return [Draft(row.text, str(row.finish_reason), row.error) for row in rows]

    def _row(self, request: DraftRequest) -> Row:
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
        return row.draft(prompt_ids=ids, settings=settings, draw=request.draw)
