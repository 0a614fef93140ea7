"""LingConv's own options for `generate`."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from lit_ctg.generation.settings import Settings
from lit_ctg.methods.lingconv.attributes import NAMES, index


class ParaphraseSettings(Settings):
    """What LingConv aims at. --control is a reference sentence. With no aim given, each sample's is random."""

    costly = ("candidates", "steps", "search_rounds")

    max_new_tokens: int = Field(128, ge=1)
    """The most tokens to write for each sentence."""
    temperature: float = Field(0.0, ge=0)
    """0 is greedy."""
    targets: list[str] = []
    """Attributes by name, as in `words=12 clauses=1`. The rest are imputed. `lit-ctg attributes --list` names them."""
    level: Literal["simpler", "harder"] | None = None
    """Lower or raise the reading level."""
    epsilon: float | None = Field(None, ge=-20, le=20)
    """Move the source's own attributes by so many steps, each what one more sentence adds."""
    imputation: Literal["source", "corpus", "published"] = "source"
    """`source` moves the source's attributes as paraphrases usually do. The others ignore the source."""
    quality_control: Literal["select", "search", "none"] = "select"
    """`select` keeps the candidate that the extractor finds nearest. `search` is the paper's gradient line search."""
    candidates: int = Field(16, ge=1, le=256)
    """For `select`: how many to write for each sentence."""
    candidate_temperature: float = Field(0.7, ge=0)
    """For `select`: that of the candidates that are sampled."""
    steps: list[float] = Field([1000, 2250, 5062.5, 11390.625], min_length=1, max_length=16)
    """For `search`: the step sizes to try, in order."""
    good_enough: float = Field(1, ge=0)
    """For `search`: it stops below this error."""
    search_rounds: int = Field(10, ge=1, le=100)
    """For `search`: the most steps to take."""
    same_meaning: float = Field(0.9, ge=0, le=1)
    """The least probability, by the semantic module, that quality control accepts."""
    faithful: bool = True
    """Refuse a paraphrase that loses a name, changes a number or a negation, or pads by repetition."""
    by_sentence: bool = True
    """Paraphrase each sentence alone, and keep the layout between them."""
    show_attributes: bool = False
    """In the terminal, show each attribute's target and what was achieved."""

    @field_validator("targets", mode="before")
    @classmethod
    def _spelled(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            given = [f"{name}={value}" for name, value in given.items()]
        parts = (part for item in ([given] if isinstance(given, str) else given) for part in str(item).split(","))
        return [f"{NAMES[at]}={value}" for at, value in _values(list(filter(str.strip, parts))).items()]

    @model_validator(mode="after")
    def _one_aim(self) -> ParaphraseSettings:
        if self.aims > 1:
            raise ValueError("Give only one of --targets, --level and --epsilon.")
        return self

    @property
    def aims(self) -> int:
        return bool(self.targets) + bool(self.level) + (self.epsilon is not None)

    @property
    def given(self) -> dict[int, float]:
        return _values(self.targets)


def _values(targets: list[str]) -> dict[int, float]:
    found = {}
    for target in targets:
        name, _, value = target.partition("=")
        at = index(name)
        try:
            found[at] = float(value)
        except ValueError:
            found[at] = math.nan
        if not math.isfinite(found[at]):
            raise ValueError(f"Give {NAMES[at]} a number, as in {NAMES[at]}=2")
    return found
