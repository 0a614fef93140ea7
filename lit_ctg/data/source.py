"""The options that say where data is and how to read it. Every command and DataModule takes them."""

from typing import Literal

from pydantic import Field, model_validator

from lit_ctg.options import Options

FileFormat = Literal["jsonl", "json", "csv", "tsv", "parquet", "xlsx", "text", "labelled", "fasttext"]
Layout = Literal["classes", "documents", "aligned", "wikiplots", "shards"]


class Reading(Options):
    """How to read a file. The defaults work it out, and stop where there are two readings."""

    text_column: str | None = None
    """The column of texts. A nested field is `outer.inner`; with no header, columns are `column_1` and so on."""
    label_column: str | None = None
    """The column of labels."""
    prompt_column: str | None = None
    """The column of prompts."""
    messages_column: str | None = None
    """The column of conversations."""
    source_column: str | None = None
    """The column of each pair's first text."""
    target_column: str | None = None
    """The column of each pair's second text."""
    where: list[str] | str = []
    """Keep the rows that meet every condition, such as `domain=camera` or `rating>=4`."""
    format: FileFormat | None = None
    """The files' format. In `labelled`, each line is a label, a space and a text."""
    layout: Layout | None = None
    """What a folder's files are: one for each class, one for each text, line-aligned, or parts of one table."""
    header: bool | None = None
    """Whether a table's first row names its columns."""
    quoted: bool | None = None
    """Whether quotation marks in a TSV enclose cells (true) or belong to the text (false)."""
    encoding: str | None = None
    """The encoding, where it is not UTF-8, UTF-16 or Windows-1252."""
    subset: str | None = None
    """A workbook's sheet, the array of rows in a JSON object, or a Hugging Face data set's configuration."""
    skip_broken: bool = False
    """Skip and count broken rows, instead of stopping at the first."""
    validation_percent: int = Field(10, ge=0, le=100)
    """The share held out for validation, where the data has no such split."""
    test_percent: int = Field(10, ge=0, le=100)
    """The share held out for testing, where the data has no such split."""
    split_seed: int = Field(0, ge=0, lt=2**63)
    """The seed of that split."""

    @property
    def columns(self) -> list[str]:
        """The columns that the options name."""
        return [name for option, name in self if option.endswith("_column") and name]

    @model_validator(mode="after")
    def _shares_fit(self) -> Reading:
        if self.validation_percent + self.test_percent > 100:
            raise ValueError("validation_percent and test_percent add up to more than 100. Lower one.")
        return self
