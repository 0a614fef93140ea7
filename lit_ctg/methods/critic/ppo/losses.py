"""PPO's arithmetic (Schulman et al. 2017; the KL control is Ziegler et al.'s, 2019). B rollouts, T steps."""

import math

import torch
from torch import Tensor

from lit_ctg.methods.critic.losses import masked_mean


def clipped_policy_loss(log_ratios: Tensor, advantages: Tensor, is_step: Tensor, clip: float) -> Tensor:
    """-min(r·A, clip(r)·A), for r the new probability of a token over the one that it was sampled with."""
    ratios = log_ratios.where(is_step, 0).exp()
    return -masked_mean(torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages), is_step)


def whiten(values: Tensor, is_step: Tensor) -> Tensor:
    centred = (values - masked_mean(values, is_step)) * is_step
    return centred / (masked_mean(centred**2, is_step) + 1e-8).sqrt()


def kl_weight_factor(kl: float, target: float, rollouts: int, horizon: int) -> float:
    """What the price of KL is multiplied by. As an exponential, it stays positive for any batch."""
    return math.exp(min(0.2, max(-0.2, kl / target - 1)) * rollouts / horizon)


def quantile_of(rewards: Tensor, ladder: Tensor) -> Tensor:
    """The share of an ascending ladder that each reward beats. A tie counts half."""
    return (torch.searchsorted(ladder, rewards) + torch.searchsorted(ladder, rewards, right=True)) / (2 * len(ladder))
