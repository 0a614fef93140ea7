"""The latent's distributions and schedule. B texts, Z latent dimensions."""

import math
from typing import NamedTuple

from torch import Tensor


class Gaussian(NamedTuple):
    mean: Tensor  # [B, Z]
    log_variance: Tensor

    def draw(self, noise: Tensor) -> Tensor:
        return self.mean + (self.log_variance / 2).exp() * noise

    def log_density(self, latents: Tensor) -> Tensor:
        squares = (latents - self.mean).square() / self.log_variance.exp()
        return -(squares + self.log_variance + math.log(2 * math.pi)).sum(dim=-1) / 2


def kl_divergence(posterior: Gaussian, prior: Gaussian) -> Tensor:
    """[B], in nats."""
    log_ratio = posterior.log_variance - prior.log_variance
    squares = (posterior.mean - prior.mean).square() / prior.log_variance.exp()
    return (log_ratio.exp() - log_ratio + squares - 1).sum(dim=-1) / 2


def cyclic_beta(step: int, cycle: int, lowest: float) -> float:
    """Flat for half a cycle, rising for a quarter, and then 1."""
    return lowest + (1 - lowest) * min(max(4 * (step % cycle) / cycle - 2, 0), 1)


def importance_nats(log_weights: Tensor) -> Tensor:
    """-log of the mean weight, from log p(y | z) + log p(z) - log q(z) [samples, B]."""
    return math.log(len(log_weights)) - log_weights.logsumexp(dim=0)
