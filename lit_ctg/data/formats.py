"""One file, in any format, as records."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import ijson
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json

from lit_ctg.data.records import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, Record, Report, flatten
from lit_ctg.data.source import Reading
from lit_ctg.data.tables import read_delimited, read_workbook
from lit_ctg.data.text_files import lines, open_text, opening, suffix
from lit_ctg.errors import UserError, first_line

BY_SUFFIX = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet", ".xlsx": "xlsx", ".xlsm": "xlsx"}
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
UNREADABLE = (".xml", ".xls", ".ods", ".pdf", ".doc", ".docx", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst")


def format_of(path: Path, reading: Reading) -> str:
    """By the name where that settles it, else by the content."""
    if known := reading.format or BY_SUFFIX.get(suffix(path)):
        return known
    start = "" if suffix(path) in UNREADABLE else opening(path, reading.encoding).lstrip()
    if suffix(path) in UNREADABLE or re.match(r"<\?xml|<(\w+)>\s*<\w+>.*?</\1>", start, re.DOTALL):
        raise UserError(f"Cannot read the format of {path}. Convert it to JSON Lines or CSV, one row for each text.")
    if suffix(path) in JSON_SUFFIXES or re.match(r'\{\s*"[^"\n]*"\s*:|\[\s*\{\s*"', start):
        is_lines_of_lists = re.match(r"\[.*\][ \t]*\n\s*\[", start)
        return "json" if start.startswith("[") and not is_lines_of_lists else "jsonl"
    tabs = ["\t" in line.strip() for line in start.split("\n") if line.strip()]
    return "tsv" if sum(tabs) > len(tabs) / 2 else "text"


def read_file(path: Path, report: Report) -> Iterator[Record]:
    format_ = format_of(path, report.reading)
    if format_ in ("csv", "tsv"):
        return read_delimited(path, report, "\t" if format_ == "tsv" else None)
    report.found(format_)
    readers = {"jsonl": _json_lines, "json": _json_array, "parquet": _parquet, "xlsx": read_workbook, "text": read_text}
    return readers[format_](path, report)


def _filled_lines(path: Path, report: Report) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(lines(path, report.reading.encoding), start=1):
        place = f"{path}, line {number}"
        if line.isspace():
            report.skip("empty rows", place)
        else:
            yield place, line.removesuffix("\n")


def read_text(path: Path, report: Report) -> Iterator[Record]:
    return (Record({"text": line}, place) for place, line in _filled_lines(path, report))


def _json_record(value: Any, place: str, report: Report) -> Iterator[Record]:
    if isinstance(value, dict | str):
        yield Record(flatten(value if isinstance(value, dict) else {"text": value}, place), place)
    else:
        report.broken(place, "a row must be a JSON object or a string.")


def _json_lines(path: Path, report: Report) -> Iterator[Record]:
    for place, line in _filled_lines(path, report):
        try:
            value = from_json(line, cache_strings="keys")
        except ValueError as error:
            if "recursion limit" in str(error):
                raise UserError(f"{place}: {TOO_DEEP}") from None
            if line.strip() == "{":
                raise UserError(f"{place}: an object spans lines. Save an array of rows, or one row a line.") from None
            report.broken(place, f"not valid JSON ({str(error).replace('line 1 ', '')}).")
        else:
            yield from _json_record(value, place, report)


class _Metered:
    """Feeds ijson, and stops it once a single item has passed the limit."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self.file, self.path = file, path
        self.item, self.size = 1, 0

    @property
    def place(self) -> str:
        return f"{self.path}, item {self.item}"

    def read(self, size: int) -> bytes:
        if self.size > MAX_ROW_CHARACTERS:
            raise UserError(f"{self.place}: {TOO_LONG}")
        text = self.file.read(size)
        self.size += len(text)
        return text.encode()


def _json_array(path: Path, report: Report) -> Iterator[Record]:
    with open_text(path, report.reading.encoding) as file:
        source = _Metered(file, path)
        depth, item = 0, ijson.ObjectBuilder()
        try:
            events = ijson.basic_parse(source, buf_size=1 << 18)
            if next(events)[0] != "start_array":
                raise UserError(f"{path} is not a JSON array. Save an array of rows, or one row a line.")
            for event, value in events:
                depth += event.startswith("start_") - event.startswith("end_")
                if depth > MAX_NESTING:
                    raise UserError(f"{source.place}: {TOO_DEEP}")
                if depth >= 0:
                    item.event(event, value)
                if depth == 0:
                    yield from _json_record(item.value, source.place, report)
                    item, source.item, source.size = ijson.ObjectBuilder(), source.item + 1, 0
        except ijson.JSONError as error:
            raise UserError(f"{source.place}: not valid JSON ({first_line(error)}). Mend the file.") from None


def _parquet(path: Path, report: Report) -> Iterator[Record]:
    try:
        batches = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False).iter_batches(batch_size=256)
        for number, values in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            place = f"{path}, row {number}"
            yield Record(flatten(values, place), place)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)} Check that the file is whole.") from None
