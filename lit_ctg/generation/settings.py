"""The options of `generate`, shared by the shell and Python."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from lit_ctg.errors import UserError
from lit_ctg.options import Options


class Settings(Options):
    """How to generate. A method subclasses this in its own `settings.py` to add options."""

    max_new_tokens: int = Field(25, ge=1)
    """The most tokens to write."""
    min_new_tokens: int = Field(0, ge=0)
    """The text cannot end by itself before this many tokens."""
    strength: list[float] = Field([1.0], min_length=1)
    """0 is no control and 1 is the checkpoint's tuned setting. Give several to get a text for each."""
    strength_unit: float = 1.0
    """What strength 1 means, in the method's own terms. `tune` sets it."""
    temperature: float = Field(1.0, ge=0)
    """0 is greedy."""
    top_p: float = Field(0.9, gt=0, le=1)
    """Sample from the likeliest tokens that together hold this probability. 1 is all."""
    top_k: int = Field(0, ge=0)
    """Sample from this many of the likeliest tokens. 0 is all."""
    no_repeat_ngram_size: int = Field(0, ge=0)
    """Never write the same n tokens twice. 0 is off."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """End the text just before any of these strings."""
    num_samples: int = Field(1, ge=1)
    """Texts for each prompt and strength."""
    seed: int = 0
    """With a row's id and sample number, this fixes its random draws."""
    chat: bool = False
    """Send each prompt as a user's turn, in the model's chat template."""
    truncate: bool = False
    """Cut the start of a prompt that does not fit the model's context, instead of refusing it."""
    batch_size: int = Field(64, ge=1)
    """The most texts to write at once. It changes the speed and not the text."""

    @property
    def powers(self) -> list[float]:
        """The strengths in the method's own terms."""
        return [strength * self.strength_unit for strength in self.strength]

    @field_validator("strength", "stop", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [value]

    @field_validator("strength")
    @classmethod
    def _distinct(cls, strengths: list[float]) -> list[float]:
        return list(dict.fromkeys(strengths))


class MixSettings(Settings):
    """With several checkpoints."""

    mix: list[float] = []
    """Each checkpoint's own strength, in their order. --strength multiplies them all. By default each has 1."""

    def weights(self, count: int) -> list[float]:
        if self.mix and len(self.mix) != count:
            raise UserError(f"--mix has {len(self.mix)} numbers for {count} checkpoints. Give one for each.")
        return self.mix or [1.0] * count
