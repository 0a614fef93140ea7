"""The editor's scores and losses. B rows, L positions, N edited or supervised positions, V tokens."""

import torch
from torch import Tensor

from lit_ctg.models.hardware import widened

CLIP = 10


def closeness(length: int) -> Tensor:
    """[L, L]: 1 / |i - t|, and zero at i = t. On the CPU, as not every device has float64."""
    steps = torch.arange(length, dtype=torch.float64)
    return (steps[:, None] - steps).abs().reciprocal().fill_diagonal_(0)


def repetition(ids: Tensor, is_real: Tensor) -> Tensor:
    """[B, L]: r_t = -sum over the other equal tokens i of 1 / |i - t|. The paper's equation 9 misprints this."""
    is_same = (ids[:, :, None] == ids[:, None]) & is_real[:, None] & is_real[:, :, None]
    return -(is_same.cpu() * closeness(ids.shape[1])).sum(dim=2)


def differences(before: Tensor, after: Tensor) -> Tensor:
    """d, from the scores of the changed positions."""
    return (after - before).clamp(-CLIP, CLIP)


def weighted_likelihood(logits: Tensor, tokens: Tensor, gains: Tensor) -> Tensor:
    """Equation 6, negated: -sum of d · p · log p, with no gradient through d · p. Logits [N, V]; the rest [N]."""
    log_p = widened(logits).log_softmax(dim=1).gather(1, tokens[:, None])[:, 0]
    return -(gains.to(log_p) * log_p.detach().exp() * log_p).sum()


def dense_loss(logits: Tensor, scorer_logits: Tensor) -> Tensor:
    """Not in the paper: the summed KL from the scorer's masked distribution, over the whole vocabulary."""
    target = widened(scorer_logits).log_softmax(dim=1)
    return (target.exp() * (target - widened(logits).log_softmax(dim=1))).sum()
