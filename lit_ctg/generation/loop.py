"""The one token loop. Every method plugs into it as a stepper."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from lit_ctg.generation.rows import Row
from lit_ctg.generation.sampling import FAILED, choose
from lit_ctg.models.abilities import Rules
from lit_ctg.models.hardware import inference


class Stepper(Protocol):
    """Owns a model's state for one batch. Scores are the next token's log-weights [B, V], the caller's to overwrite."""

    def start(self, rows: Sequence[Row]) -> Tensor:
        """Read the prompts."""

    def step(self, tokens: Tensor) -> Tensor:
        """Append one token [B] to each row."""

    def keep(self, index: Tensor) -> None:
        """Go on with these rows only, in this order."""


def run(
    stepper: Stepper,
    rows: Sequence[Row],
    end_ids: Collection[int],
    decode: Callable[[Row], str],
    streaming: bool = False,
    rules: Mapping[Row, Rules] | None = None,
) -> Iterator[Row]:
    """Write a batch. Yield each row as it finishes or, when streaming, also whenever its text grows."""
    with inference():  # entered for each step, so that it never leaks into the caller's code between yields
        scores = stepper.start(rows)
    while True:
        with inference():
            for at, row in enumerate(rows):
                if rules and row in rules:
                    scores[at : at + 1] = rules[row](row.tokens, scores[at : at + 1])
            tokens = choose(scores, rows, end_ids)
        for row, token in zip(rows, tokens, strict=True):
            shown = row.text
            _append(row, token, end_ids)
            if row.finish_reason or streaming or row.settings.stop:
                settle(row, decode(row))
            if row.finish_reason or (streaming and row.text != shown):
                yield row
        going = _still_going(rows)
        if not going:
            return
        with inference():
            if len(going) < len(rows):
                stepper.keep(torch.tensor(going, device=scores.device))
                rows = [rows[index] for index in going]
            scores = stepper.step(torch.tensor([tokens[index] for index in going], device=scores.device))


def _still_going(rows: Sequence[Row]) -> list[int]:
    """The last rows fill the places of finished ones, so that a cache moves as little as it can."""
    going = [index for index, row in enumerate(rows) if row.finish_reason is None]
    return [going.pop() if rows[place].finish_reason else place for place in range(len(going))]


def _append(row: Row, token: int, end_ids: Collection[int]) -> None:
    if row.finish_reason:  # cancelled
        return
    if token == FAILED:
        row.finish_reason, row.error = "error", "No token has a finite score. Try --dtype float32 or fewer bans."
        return
    row.tokens.append(token)
    if token in end_ids or (row.until and row.until(row.tokens)):
        row.finish_reason = "stop"
    elif len(row.tokens) == row.settings.max_new_tokens:
        row.finish_reason = "length"


def settle(row: Row, text: str) -> None:
    """Set the row's text to the part that can no longer change."""
    stops = row.settings.stop
    if found := [text.index(stop) for stop in stops if stop in text]:
        row.text, row.finish_reason = text[: min(found)], "stop"
    elif row.finish_reason:
        row.text = text
    else:
        held = max((n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n])), default=0)
        row.text = max(row.text, text[: len(text) - held], key=len)
