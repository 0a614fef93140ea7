"""How likely a model finds given tokens."""

from collections.abc import Sequence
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


def is_predicted(is_real: Tensor, starts: Sequence[int]) -> Tensor:
    """[B, L - 1]: whether the next token is real, and lies at its row's start or beyond. Padding is on the right."""
    steps = torch.arange(1, is_real.shape[1], device=is_real.device)
    return is_real[:, 1:] & (steps >= steps.new_tensor(starts)[:, None])


def continuation_nats(
    model: Any, ids: Tensor, is_real: Tensor, starts: Sequence[int], temperature: float = 1.0
) -> Tensor:
    """[N], row by row: a causal model's nats for the tokens from each row's start. It never looks at the padding."""
    is_scored = is_predicted(is_real, starts)
    logits, _ = scored_logits(model, is_scored, input_ids=ids[:, :-1], use_cache=False)
    return token_nats(logits, ids[:, 1:][is_scored], temperature)


def scored_logits(model: Any, is_scored: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
    """Logits [N, V] and last states [N, D] where `is_scored` [B, L] is true. The output layer sees nothing else."""
    states: list[Tensor] = []

    def select(_: Any, given: tuple[Tensor]) -> Tensor:
        states.append(given[0][is_scored])
        return states[0]

    with model.get_output_embeddings().register_forward_pre_hook(select):
        return model(**inputs).logits, states[0]
