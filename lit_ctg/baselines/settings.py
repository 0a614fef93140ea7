"""The baselines' own options for `generate`."""

from typing import Literal

from lit_ctg.generation.settings import Settings

GPT2 = "openai-community/gpt2"


class ClassConditionalSettings(Settings):
    """How a class-conditional model is used."""

    use: Literal["direct", "gedi"] = "direct"
    """`direct` lets it write. `gedi` lets it guide the backbone."""
