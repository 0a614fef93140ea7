"""ScoPE's own options for `generate`."""

from typing import Literal

from pydantic import Field

from lit_ctg.generation.settings import ApiSettings, MixSettings


class ScopeSettings(ApiSettings, MixSettings):
    """How an editor steers."""

    costly = ("block_size", "rounds", "drafts", "edits", "editor_context")

    max_new_tokens: int = Field(128, ge=1)
    """The most tokens to write, by the editor's count."""
    block_size: int = Field(16, ge=1, le=128)
    """Tokens that the backbone writes before each edit."""
    rounds: int = Field(5, ge=0)
    """Passes of the editor over each block."""
    drafts: int = Field(1, ge=1, le=64)
    """Blocks that the backbone writes each time. Each is edited, and the one that scores highest is kept."""
    edits: Literal["best", "sample"] = "best"
    """`best` changes one word a round, where that raises the score. `sample` redraws every token, as the paper does."""
    attraction: float = 6.0
    """For `best`: the nats of plausibility that a nat of a word's log-odds for the target is worth, at strength 1."""
    margin: float = Field(2.5, ge=0)
    """For `best`: what an edit must gain, in nats."""
    tolerance: float = Field(3.0, ge=0)
    """For `best`: how many nats less plausible than the present word a new one may be, whatever it gains."""
    repetition: float = Field(10.0, ge=0)
    """For `best`: the weight of the repetition score."""
    editor_context: int = Field(32, ge=0)
    """How many tokens before the block the editor reads."""
    combine: Literal["in_turn", "mean", "sum"] = "in_turn"
    """Several editors take turns on a block, or edit as one by the weighted mean or sum of their logits."""
    show_edits: bool = False
    """Mark what was edited in each block, and give the output a column `blocks`."""
