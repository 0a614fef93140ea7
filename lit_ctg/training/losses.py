"""Losses that several methods share."""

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
