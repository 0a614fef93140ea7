"""Losses that several methods share."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from lit_ctg.models.hardware import widened

CPU_ROWS = 32  # so few rows of a vocabulary stay in the processor's cache


def token_nats(logits: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """[N] negative log-probabilities from logits [N, V], in float32 at least. A target of -100 gives zero."""
    size = CPU_ROWS if logits.is_cpu else len(logits)
    parts = (widened(part) if temperature == 1 else widened(part) / temperature for part in logits.split(size))
    return torch.cat([cross_entropy(*pair, reduction="none") for pair in zip(parts, targets.split(size), strict=True)])


def scored_logits(model: Any, is_scored: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
    """Logits [N, V] and last states [N, D] where `is_scored` [B, L] is true. The output layer sees nothing else."""
    states: list[Tensor] = []

    def select(_: Any, given: tuple[Tensor]) -> Tensor:
        states.append(given[0][is_scored])
        return states[0]

    with model.get_output_embeddings().register_forward_pre_hook(select):
        return model(**inputs).logits, states[0]
