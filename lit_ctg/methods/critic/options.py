"""How a critic is fitted to stored rollouts. None of these options changes the rollouts."""

from typing import Literal

from pydantic import Field

from lit_ctg.options import Options


class CriticTraining(Options):
    loss: Literal["cross_entropy", "squared"] = "cross_entropy"
    """`squared` is the paper's, on scale·R + offset. `cross_entropy` aims at sigmoid(scale·z + offset), where z is
    the reward's distance above the bar, in standard deviations."""
    reward_bar: float = Field(0.88, ge=0, le=1)
    """The quantile of plain rollouts' rewards that counts as success. Steering fades once a text is likely to pass."""
    reward_scale: float = Field(10.0, gt=0)
    """See `loss`."""
    reward_offset: float = 0.0
    """See `loss`. With `squared`, steering fades as V rises above zero, so a lower offset asks for more."""
    gamma: float = Field(1.0, gt=0, le=1)
    """The discount."""
    lam: float = Field(0.7, ge=0, le=1)
    """GAE's lambda: 0 learns from the next state's value, and 1 from the reward alone."""
    clip: float = Field(0.2, gt=0)
    """PPO's value clipping, for the `squared` loss."""
    refresh_steps: int = Field(1, ge=1)
    """Steps between updates of the frozen values that targets and clipping use."""
    learning_rate: float = Field(1e-3, gt=0)
    weight_decay: float = Field(1.0, ge=0)
    schedule: Literal["linear", "constant"] = "linear"
    dropout: float = Field(0.2, ge=0, lt=1)
