"""What an engine asks of whatever runs its model. B rows, T tokens in a pass, D features of a layer."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lit_ctg.engine.requests import Request
from lit_ctg.models.pretrained import main_stream


class Pace(NamedTuple):
    """How new prompts share a step with the texts under way."""

    cpu_tokens: float  # of prompts in a step
    gpu_tokens: float
    patience: float  # steps that a prompt waits for company, where it cannot join a running batch


BULK, INTERACTIVE, AT_ONCE = Pace(512, 8192, math.inf), Pace(32, 2048, 2), Pace(math.inf, math.inf, 0)


class Reading(NamedTuple):
    """The requests that have been read to their ends."""

    requests: list[Request]
    logits: Tensor  # [B, V]
    hidden: dict[int, Tensor]  # by layer, [T, D]
    ends: Tensor  # [B]: each request's last token among the T. Its prompt's window, if just read, lies before that


class Runner(Protocol):
    """Owns a cache. It finds each request's new token in the request."""

    def add(self, request: Request) -> None: ...

    def remove(self, request: Request) -> None: ...

    def run(self, pace: Pace) -> Reading | None: ...

    def look_ahead(self, requests: Sequence[Request], candidates: Tensor) -> Tensor:
        """The states [B, K, F] that each of the candidates [B, K] would lead to."""


def layers_of(requests: Iterable[Request]) -> list[int]:
    return sorted({layer for request in requests for layer in request.layers})


def hidden_of(output: Any, layers: Iterable[int], last: int = 0) -> dict[int, Tensor]:
    """[B, last, D] by layer, from a forward pass. With no `last`, at every position."""
    return {layer: main_stream(output.hidden_states[layer])[:, -last:] for layer in layers}


def side_by_side(hidden: dict[int, Tensor], layers: Iterable[int]) -> Tensor:
    return torch.cat([hidden[layer] for layer in layers], dim=-1)
