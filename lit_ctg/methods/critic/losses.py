"""The critic's targets and losses. B rollouts, T steps; `is_step` [B, T] is false after a rollout's end."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def lambda_returns(
    values: Tensor, rewards: Tensor, is_step: Tensor, gamma: float, lam: float, each_step: Tensor | None = None
) -> Tensor:
    """G_t = A_t + v_t, with A the generalised advantage of a reward [B] at the last step, and any at `each_step`."""
    returns = torch.zeros_like(values) if each_step is None else each_step.to(values.dtype, copy=True)
    ahead = rewards.to(values.dtype)
    for step in reversed(range(values.shape[1])):
        returns[:, step] += ahead
        # G_(t-1) = gamma·((1 - lam)·v_t + lam·G_t)
        blended = gamma * torch.lerp(values[:, step], returns[:, step], lam)
        ahead = torch.where(is_step[:, step], blended, ahead)
    return returns * is_step


def masked_mean(values: Tensor, is_step: Tensor) -> Tensor:
    return values.where(is_step, 0).sum() / is_step.sum()


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, is_step: Tensor, clip: float) -> Tensor:
    """The paper's squared advantage, with PPO's value clipping and the release's factor 0.1."""
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.1 * 0.5 * masked_mean(torch.maximum((values - returns) ** 2, (clipped - returns) ** 2), is_step)


def probability_loss(values: Tensor, returns: Tensor, is_step: Tensor) -> Tensor:
    """Not in the paper: cross-entropy makes sigmoid(V) the probability that the decoding rule takes it for."""
    return masked_mean(binary_cross_entropy_with_logits(values, returns, reduction="none"), is_step)
