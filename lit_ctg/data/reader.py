"""The one reader: a file, a folder or a Hugging Face data set, as rows whose columns are named by role."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lit_ctg.data.filters import as_label, condition
from lit_ctg.data.folders import SPLIT_NAMES, files_under, read_folder
from lit_ctg.data.formats import read_file
from lit_ctg.data.records import Record, Report, as_text, flatten
from lit_ctg.data.roles import ROLES, Roles, find_roles
from lit_ctg.data.shapes import answer, is_task, reshaped, turns, with_input
from lit_ctg.data.source import Reading
from lit_ctg.errors import UserError, first_line, require
from lit_ctg.files import digest, digest_files, is_hub_name, shipped
from lit_ctg.generation.prompts import is_prompt, set_answer_aside

SAMPLE_ROWS = 1000  # roles are found from the opening rows, up to this many or this size
SAMPLE_CHARACTERS = 20_000_000


class Reader:
    """Iterate for the rows, in constant memory. `report` then says what was found and what was left out."""

    def __init__(self, path: str | Path, reading: Reading | None = None) -> None:
        self.name = str(path)
        self.path = shipped(self.name)
        self.reading = reading or Reading()
        self.report = Report(self.reading)
        if not self.path.exists() and not is_hub_name(self.name):
            raise UserError(f"There is no file or folder {self.name}. A Hugging Face data set is named owner/name.")
        if self.path.exists() and not (self.path.is_file() or self.path.is_dir()):
            raise UserError(f"{self.name} is a pipe or a device, which can be read only once. Save it to a file.")

    @cached_property
    def identity(self) -> str:
        """Changes when the content or the way of reading does, and not when the data is moved."""
        options = self.reading.model_dump(exclude_defaults=True)
        if not self.path.exists():
            return digest({name: part._fingerprint for name, part in self._hub_splits.items()}, options)
        files = files_under(self.path)
        # In a folder, names hold the splits and labels; a lone file's name gives only its format.
        names = [str(file.relative_to(self.path)) for file in files] if self.path.is_dir() else self.path.suffixes
        return digest(names, digest_files(files), options)

    @cached_property
    def roles(self) -> Roles:
        sample, size = [], 0
        for record in islice(self._records(Report(self.reading)), SAMPLE_ROWS):
            sample.append(record.values)
            if (size := size + len(str(record.values))) > SAMPLE_CHARACTERS:
                break
        if not sample:
            raise UserError(f"{self.name} holds no rows. Check the path.")
        return find_roles(sample, self.reading)

    def __iter__(self) -> Iterator[Record]:
        self.report = report = Report(self.reading)
        where, roles = self.reading.where, self.roles
        conditions = {text: condition(text, roles) for text in ([where] if isinstance(where, str) else where)}
        is_empty = True
        for record in self._records(report):
            if failed := next((text for text, holds in conditions.items() if not holds(record)), None):
                report.skip(f"rows that fail {failed}", record.place)
            elif (values := self._by_role(record)) is not None:
                is_empty = False
                yield record._replace(values=values)
        if is_empty:
            raise UserError(f"No row of {self.name} is left. Skipped: {'; '.join(report.omissions())}.")

    @cached_property
    def _names(self) -> dict[str, str]:
        """A column that bears a role's name without playing it must not be taken for that role."""
        names = {role: f"input_{role}" for role in ROLES}
        names |= {column: column.lower() for column in self.roles.columns if column.lower() in ("id", "control")}
        return names | {column: role for role, column in self.roles.assigned.items()}

    def _by_role(self, record: Record) -> dict[str, Any] | None:
        values = {self._names.get(name, name): value for name, value in record.values.items()}
        for role, column in self.roles.assigned.items():
            value = answer(record.values.get(column))
            if role in ("prompt", "messages") and (said := turns(record.values.get(column))):
                values[role] = set_answer_aside(said, values)
            elif role == "messages":  # refused by `has_prompt`, where a prompt is needed
                values[role] = [value] if value else None
            elif isinstance(value, list | dict):
                problem = f"{column} holds a list or an object, and the {role} must be one value, such as {column}.0."
                self.report.broken(record.place, problem)
                return None
            elif value is not None:
                values[role] = as_label(value) if role == "label" else as_text(value)
            elif role == "label" and is_task(record.values):  # not annotated yet
                values[role] = None
        if self.roles.is_instruction and isinstance(values.get("prompt"), str):
            values["prompt"] = with_input(values["prompt"], record.values)
        return values

    def has(self, record: Record, roles: Iterable[str]) -> bool:
        """Whether a row has these roles' columns. If not, it is broken."""
        if absent := next((role for role in roles if role not in record.values), None):
            self.report.broken(record.place, f"the row has no {self.roles.assigned[absent]}.")
        return not absent

    def has_prompt(self, record: Record, role: str) -> bool:
        """Whether a model can write from a row. If not, it is broken."""
        # A row with no prompt must not fall back on the text that follows the prompt.
        role = "messages" if role == "prompt" and record.values.get("messages") is not None else role
        content, column = record.values.get(role), self.roles.assigned[role]
        if content is None:
            self.report.broken(record.place, f"the row has no {column}.")
        elif not is_prompt(content):
            problem = "needs turns that each have a role and a text, and a user's turn before the answer."
            self.report.broken(record.place, f"{column} {problem}")
        return is_prompt(content)

    def _records(self, report: Report) -> Iterator[Record]:
        return reshaped(self._stored_records(report), report)

    def _stored_records(self, report: Report) -> Iterator[Record]:
        if self.path.exists():
            return _one_spelling(read_folder(self.path, report)) if self.path.is_dir() else read_file(self.path, report)
        report.found("Hugging Face data set")
        return chain.from_iterable(self._hub_records(name, report) for name in self._hub_splits)

    @cached_property
    def _hub_splits(self) -> Any:
        datasets = require("datasets", "data")
        try:
            return datasets.load_dataset(self.name, self.reading.subset)
        except Exception as error:  # the Hub and each of its builders raise their own kinds
            raise UserError(
                f"{self.name} is no file or folder, and does not load as a Hugging Face data set: {first_line(error)}"
            ) from None

    def _hub_records(self, name: str, report: Report) -> Iterator[Record]:
        part = self._hub_splits[name]
        split = next((SPLIT_NAMES[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES), None)
        classes = {column: kind.names for column, kind in part.features.items() if hasattr(kind, "names")}
        for number, values in enumerate(part, start=1):
            place = f"{self.name}, {name} row {number}"
            if split is None and len(self._hub_splits) > 1:
                report.skip(f"rows of the split {name}", place)
                continue
            for column, names in classes.items():  # -1 marks a hidden label
                values[column] = None if values[column] in (None, -1) else names[values[column]]
            yield Record(flatten(values, place), place, split)


def _one_spelling(records: Iterator[Record]) -> Iterator[Record]:
    """`Text` in one file and `text` in another are one column."""
    spellings: dict[str, str] = {}
    for record in records:
        values = {spellings.setdefault(name.casefold(), name): value for name, value in record.values.items()}
        yield record._replace(values=values) if len(values) == len(record.values) else record
