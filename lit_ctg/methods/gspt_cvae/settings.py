"""GSPT-CVAE's own options for `generate`."""

from pydantic import Field

from lit_ctg.generation.settings import Settings


class LatentSettings(Settings):
    """Where GSPT-CVAE's latent comes from. --control is an example text, and --strength multiplies its mean."""

    max_new_tokens: int = Field(256, ge=1)
    """The most tokens to write."""
    spread: float | None = Field(None, ge=0)
    """Multiplies the latent's standard deviation. By default 1, or 0.3 with an example. At 0 it is the mean."""
    towards: str | None = Field(None, min_length=1)
    """A second example. The samples of a prompt go in equal steps from --control to it."""
    blend: float | None = Field(None, ge=0, le=1)
    """Put every sample this far from --control to --towards."""
