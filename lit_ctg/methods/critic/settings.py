"""CriticControl's own options for `generate`."""

from typing import Literal

from pydantic import Field

from lit_ctg.generation.settings import Settings

DEFAULT_CANDIDATES = {"fast": 1000, "exact": 10}


class CriticSettings(Settings):
    """How a critic steers."""

    costly = ("rule", "candidates")

    rule: Literal["fast", "exact"] = "fast"
    """`fast` scores the candidates from the current state. `exact` runs the backbone on each, as the paper does."""
    candidates: int | None = Field(None, ge=0)
    """How many of the likeliest tokens the critic reweights. By default 1000 for `fast` and 10 for `exact`."""
    exponent: float = 12.0
    """The power of the critic's ratio at strength 1. The paper's is 1."""
    max_boost: float | None = Field(6.0, gt=0)
    """A soft limit, in nats at strength 1, on the change to any token. It keeps a few words from taking over."""
    repeat_decay: float = Field(1.0, ge=0, le=1)
    """What a token's boost is multiplied by for each time that it has been written. Below 1, it prevents loops."""
    centre: bool = True
    """Compare a candidate with the other candidates. The paper compares it with the text so far."""
    steer_end: bool = False
    """Let the critic favour or avoid ending the text, as the paper does. It then tends to cut texts short."""

    @property
    def candidate_count(self) -> int:
        return DEFAULT_CANDIDATES[self.rule] if self.candidates is None else self.candidates
