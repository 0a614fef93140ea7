"""JSON Lines, a JSON array, and an object that wraps an array."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import ijson
from pydantic_core import from_json

from lit_ctg.data.records import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, Record, Report, flatten
from lit_ctg.data.roles import is_name_for
from lit_ctg.data.shapes import is_turn
from lit_ctg.data.source import Reading
from lit_ctg.data.text_files import STRAY, filled_lines, is_decoded, open_marked, opening, suffix
from lit_ctg.errors import UserError, first_line, unknown

AS_RECORDS = 'Save an array of rows or one row a line (in pandas, orient="records")'
OUTLINE_KEYS = 1000


def read_json(path: Path, report: Report, format_: str) -> Iterator[Record]:
    is_object = report.reading.format != "jsonl" and opening(path, report).lstrip().startswith("{")
    key = _key_of_rows(_outline(path, report), path, report.reading) if is_object else None
    if key is None and format_ == "jsonl":
        report.found("jsonl")
        return _lines(path, report)
    report.found("json" if key is None else f"json (rows under {key})")
    return _array(path, report, key or "")


def _record(value: Any, place: str, report: Report) -> Iterator[Record]:
    if isinstance(value, dict | str):
        yield Record(flatten(value if isinstance(value, dict) else {"text": value}, place), place)
    else:
        report.broken(place, 'a row must be a JSON object or a string (in pandas, save with orient="records").')


def _lines(path: Path, report: Report) -> Iterator[Record]:
    for place, line in filled_lines(path, report):
        try:
            value = from_json(line, cache_strings="keys")
        except ValueError as error:
            if "recursion limit" in str(error):
                raise UserError(f"{place}: {TOO_DEEP}") from None
            if line.strip() == "{":
                raise UserError(f"{place}: an object spans lines. {AS_RECORDS}.") from None
            report.broken(place, f"not valid JSON ({str(error).replace('line 1 ', '')}).")
        else:
            yield from _record(value, place, report)


class _Stream:
    """A file's JSON events. Stops once a single item has passed a limit."""

    def __init__(self, file: IO[str], place: str, multiple_values: bool = False) -> None:
        self.file, self.place, self.size = file, place, 0
        self.stray = ""  # the current item's last text with an undecodable byte
        self.events = ijson.basic_parse(self, buf_size=1 << 18, multiple_values=multiple_values)

    def read(self, size: int) -> bytes:
        if self.size > MAX_ROW_CHARACTERS:
            raise UserError(f"{self.place}: {TOO_LONG}")
        text = self.file.read(size)
        self.size += len(text)
        return text.encode()

    def seek_array(self, name: str | None) -> bool:
        """Go to the start of the array with this dotted name, or else to the end."""
        keys: list[str] = []
        for event, value in self.events:
            self.size = 0
            if event == "start_array" and ".".join(keys) == name:
                return True
            if event == "map_key":
                keys[-1:] = [value]
            elif event.startswith("start_"):
                keys.append("[]")
            elif event.startswith("end_"):
                del keys[-1:]
            if len(keys) > MAX_NESTING:
                raise UserError(f"{self.place}: {TOO_DEEP}")
        return False

    def fill(self, whole: Any, depth: int = 1, as_outline: bool = False) -> Any:
        """Read a list or an object that has just started. An outline keeps only the opening of each."""
        if depth > MAX_NESTING:
            raise UserError(f"{self.place}: {TOO_DEEP}")
        key, is_list = "", isinstance(whole, list)
        for event, value in self.events:
            if isinstance(value, str) and STRAY in value:
                self.stray = value
            if event in ("end_map", "end_array"):
                break
            if event == "map_key":
                key = value
                continue
            item = _started(event, value)
            if as_outline:
                self.size = 0
            if not as_outline or len(whole) < (1 if is_list else OUTLINE_KEYS):
                whole.append(item) if is_list else whole.__setitem__(key, item)
            if item is not value:
                self.fill(item, depth + 1, as_outline)
        return whole


def _started(event: str, value: Any) -> Any:
    return {} if event == "start_map" else [] if event == "start_array" else value


def _array(path: Path, report: Report, key: str) -> Iterator[Record]:
    with open_marked(path, report) as file:
        stream = _Stream(file, f"{path}, item 1")
        try:
            if not stream.seek_array(key):
                raise UserError(f"{path} is not a JSON array. {AS_RECORDS}.")
            for number, (event, value) in enumerate(stream.events, start=1):
                if event == "end_array":
                    break
                stream.stray = value if event == "string" else ""
                item = stream.fill(_started(event, value)) if event.startswith("start_") else value
                if is_decoded(stream.stray, stream.place, report):
                    yield from _record(item, stream.place, report)
                stream.place, stream.size = f"{path}, item {number + 1}", 0
            stream.seek_array(None)  # the rest must be valid too
        except ijson.JSONError as error:
            raise UserError(f"{stream.place}: not valid JSON ({first_line(error)}). Mend the file.") from None


def _outline(path: Path, report: Report) -> dict[str, Any]:
    """The outline of the one object that the file holds, as far as it is valid. Empty where it holds several."""
    outline: dict[str, Any] = {}
    with open_marked(path, report) as file:
        stream = _Stream(file, str(path), multiple_values=True)
        try:
            next(stream.events)
            stream.fill(outline, as_outline=True)
        except ijson.JSONError:
            return {} if "\n{" in opening(path, report) else outline
        with suppress(ijson.JSONError):
            return {} if next(stream.events, None) else outline
    return {}


def _key_of_rows(outline: dict[str, Any], path: Path, reading: Reading) -> str | None:
    """The name of the array that an object wraps, or None where the object is itself a row."""
    flat = flatten(outline, str(path))
    filled = {name: value[0] for name, value in flat.items() if isinstance(value, list) and value}
    lists = [name for name, first in filled.items() if not is_turn(first) or "text" in first]
    if reading.subset and lists:
        if reading.subset not in lists:
            raise unknown("array", reading.subset, lists)
        return reading.subset
    tables = [name for name in lists if isinstance(filled[name], dict)]
    is_lines = suffix(path) in (".jsonl", ".ndjson")
    is_row = len(lists) < len(filled) or any(
        name in reading.columns
        or (is_lines and len(value.split()) > 2)
        or (is_name_for(last := name.rpartition(".")[2], "text", "prompt", "target") and last != "description")
        for name, value in flat.items()
        if isinstance(value, str)
    )
    if _is_keyed(outline, is_lines) or ({"columns", "data"} <= {*lists} and "data" not in tables):
        raise UserError(f"{path} holds a table as one object. {AS_RECORDS}. If it is one row, set format to jsonl.")
    if not lists or (is_row and (is_lines or not tables)):
        return None
    if is_row or len(tables or lists) > 1:
        raise UserError(
            f"{path} is one object, with the arrays {', '.join(lists[:10])}. Choose the array of rows with subset or, "
            f"if the object is one row, set format to jsonl. If they are columns: {AS_RECORDS}."
        )
    return (tables or lists)[0]


def _is_keyed(outline: dict[str, Any], is_lines: bool) -> bool:
    """Whether an object's keys are a table's index or its columns, as pandas writes by default."""
    inner = [tuple(value) if isinstance(value, dict) else () for value in outline.values()]
    if not all(inner):
        inner = []
    is_numbered = any(keys and all(key.isdigit() for key in keys) for keys in (tuple(outline), *inner[:1]))
    return is_numbered or (not is_lines and len(inner) > 1 and len(set(inner)) == 1)
