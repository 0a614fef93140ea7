"""The baselines' own options for `generate`."""

from typing import Literal

from lit_ctg.generation.settings import Settings


class ClassConditionalSettings(Settings):
    """How a class-conditional model is used."""

    use: Literal["direct", "gedi"] = "direct"
    """`direct` lets it write. `gedi` lets it guide the backbone."""
