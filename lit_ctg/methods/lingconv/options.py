"""How LingConv measures texts, and what it trains on."""

from typing import Any, Literal

from pydantic import ValidationInfo, field_validator

from lit_ctg.options import Options
from lit_ctg.plugins import STORED


class Extraction(Options):
    ages: str | None = None
    """A table of ages of acquisition, with the columns `word` and `age`. Default: a stand-in from word frequency."""
    common_words: str | None = None
    """A file of lemmas, one to a line and commonest first. The first 2,000 are not sophisticated. Default: wordfreq."""
    slot_18: Literal["dependent_clauses", "coordinate_phrases"] = "dependent_clauses"
    """What the attribute `dependent_clauses` counts: the paper has the first, and its authors' release the second."""

    @field_validator("ages", "common_words")
    @classmethod
    def _no_stored_path(cls, path: Any, info: ValidationInfo) -> Any:
        """A checkpoint holds the lists themselves, and cannot name a file to read."""
        return None if info.context == STORED else path
