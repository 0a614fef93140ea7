"""A user's file as prompts."""

import logging
from pathlib import Path

from lit_ctg.data.reader import Reader
from lit_ctg.data.records import Record
from lit_ctg.data.source import Reading
from lit_ctg.data.splits import SPLITS, Splitter
from lit_ctg.errors import UserError
from lit_ctg.generation.prompts import Prompt, as_prompts

log = logging.getLogger(__name__)
PROMPT_ROLES = ("prompt", "messages", "source", "text")


def read_prompts(
    path: str | Path, reading: Reading | None = None, split: str | None = None, control: str | None = None
) -> list[Prompt]:
    """A row keeps the id that it has in the whole file, so its text does not depend on the split."""
    reader = Reader(path, reading)
    role = reader.roles.need(*PROMPT_ROLES)
    splitter = Splitter(reader)
    records: list[Record] = []
    for record in reader:
        if reader.has_prompt(record, role):
            splitter.note(record)
            records.append(record)
    for omission in reader.report.omissions():
        log.warning("Skipped %s", omission)
    prompts = as_prompts((record.values for record in records), control)
    if split:
        prompts = [prompt for prompt, side in zip(prompts, splitter.splits(), strict=True) if SPLITS[side] == split]
    if not prompts:
        raise UserError(f"{path} has no {split or 'usable'} rows. Look at it with: lit-ctg preview {path}")
    return prompts
