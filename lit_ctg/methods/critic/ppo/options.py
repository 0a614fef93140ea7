"""How PPO trains."""

from typing import Literal

from pydantic import Field

from lit_ctg.options import Options


class PPOTraining(Options):
    samples: int = Field(2, ge=1)
    """Rollouts for each prompt."""
    temperature: float = Field(1.0, gt=0)
    """Of the rollouts. They are drawn from the whole vocabulary, and scored at the same temperature."""
    passes: int = Field(1, ge=1)
    """How often each rollout is trained on."""
    updates: int = Field(4, ge=1)
    """Optimiser steps in each pass over a batch's rollouts."""
    rewards: Literal["ranked", "raw"] = "ranked"
    """`ranked` is a reward's quantile among the untuned model's texts, so that any scale and shape of reward serves."""
    shortness_weight: float = Field(0.5, ge=0)
    """The price of a text of no length, falling to zero at the untuned model's mean. Ending early saves KL."""
    kl_weight: float = Field(0.015, gt=0)
    """The first price of a nat of KL from the backbone. best.ckpt is always chosen at this price."""
    kl_target: float | None = Field(12.0, gt=0)
    """The KL, in nats a text, that the price is adapted to reach. None keeps the price fixed."""
    kl_horizon: int = Field(1000, ge=1)
    """The price changes by at most a fifth over so many rollouts."""
    clip: float = Field(0.2, gt=0)
    """How far a token's probability ratio may move from 1 and still be pushed on."""
    value_clip: float = Field(0.2, gt=0)
    """The same, for a value."""
    gamma: float = Field(1.0, gt=0, le=1)
    """The discount."""
    lam: float = Field(0.9, ge=0, le=1)
    """GAE's lambda."""
    learning_rate: float = Field(4e-4, gt=0)
    """AdamW's peak rate. This suits LoRA; full tuning needs about a tenth of it."""
    value_learning_rate: float = Field(1e-3, gt=0)
