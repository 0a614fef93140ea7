"""Steering: a processor of logits whose state is indexed by slot. B rows, V tokens, F features, W prompt positions."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

MANY_ROWS = 4


class Admission(NamedTuple):
    """Requests whose prompts have just been read."""

    slots: list[int]
    prompts: list[list[int]]
    controls: list[Any]
    states: Tensor  # [B, W, F] at each prompt's last tokens, padded on the left with zeros
    is_real: Tensor  # [B, W]


class Step(NamedTuple):
    """The rows that get a token now. Rows change places between steps, and keep their slots."""

    slots: Tensor  # [B]
    power: Tensor  # [B, 1]: strength times strength_unit
    states: Tensor  # [B, F] at each row's last token
    followers: Sequence[Tensor] = ()  # each follower's logits [B, V]
    look_ahead: Callable[[Tensor], Tensor] | None = None  # the states [B, K, F] that candidates [B, K] would lead to


class Follower(NamedTuple):
    """A further language model that reads the same new tokens."""

    model: Any
    prompt: Callable[[list[int]], list[int]] = list  # what it reads in place of a prompt


class Slots(dict[str, Tensor]):
    """Tensors whose first dimension is the slot."""

    def put(self, slots: list[int], **values: Tensor) -> None:
        for name, value in values.items():
            held = self.get(name, value[:0])
            if (lacking := max(slots) + 1 - len(held)) > 0:
                held = self[name] = torch.cat([held, value.new_zeros(max(lacking, len(held)), *value.shape[1:])])
            held[torch.tensor(slots).to(held.device, non_blocking=True)] = value


class Steering:
    """At each step the order is `admit` for new rows, `apply`, the sampler's penalties and draw, and `observe`.

    `apply` and `observe` must not wait for the device, and a row's result must not depend on the other rows.
    """

    layers: Sequence[int] = ()  # of the model, whose states it is given side by side
    prompt_window = 1
    followers: Sequence[Follower] = ()

    def __init__(self) -> None:
        self.state = Slots()
        self.key: Hashable = object()  # steerings with equal keys are interchangeable, so one serves all their rows

    def admit(self, admission: Admission) -> None:
        """Set the whole state of these slots, which other requests may have had."""

    def apply(self, logits: Tensor, step: Step) -> Tensor:
        """The log-weights [B, V] to sample from. The logits may be overwritten."""
        return logits

    def observe(self, tokens: Tensor, step: Step) -> None:
        """Note the tokens [B] that were drawn."""

    def release(self, slot: int) -> None:
        """This slot's request has ended."""


# On a CPU, NumPy selects and sorts with vector instructions, several times faster than torch.


def likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's highest logits [B, count] and their tokens, in no order."""
    count = min(count, logits.shape[1])
    if not logits.is_cpu:
        return logits.topk(count, sorted=False)
    (rows, size), stride = logits.shape, math.isqrt(logits.shape[1] // count)
    if rows < MANY_ROWS or stride < 4:
        tokens = torch.from_numpy(logits.numpy().argpartition(-count, axis=1)[:, -count:].copy())
        return logits.gather(1, tokens), tokens
    # In two smaller rounds: the best tokens lie in the columns with the best maxima, or beyond the last whole line.
    width = size // stride
    columns = likeliest(logits[:, : stride * width].unflatten(1, (stride, width)).amax(dim=1), count)[1]
    within = (columns[:, None] + width * torch.arange(stride)[:, None]).flatten(1)
    shortlist = torch.cat([within, torch.arange(stride * width, size).expand(rows, -1)], dim=1)
    best, places = likeliest(logits.gather(1, shortlist), count)
    return best, shortlist.gather(1, places)


def ascending(values: Tensor) -> Tensor:
    """The indices that sort each row."""
    return torch.from_numpy(values.numpy().argsort(axis=1)) if values.is_cpu else values.argsort(dim=1)


def mass_below(keys: Tensor, probabilities: Tensor) -> Tensor:
    """[B, V]: each token's probability, plus that of all tokens with a lower key."""
    order = ascending(keys)
    return torch.empty_like(probabilities).scatter_(1, order, probabilities.gather(1, order).cumsum(dim=1))
