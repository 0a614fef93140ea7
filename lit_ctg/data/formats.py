"""One file, in any format, as records."""

import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from lit_ctg.data.json_files import read_json
from lit_ctg.data.records import Record, Report, flatten
from lit_ctg.data.tables import read_delimited, read_workbook
from lit_ctg.data.text_files import filled_lines, opening, suffix
from lit_ctg.errors import UserError, first_line

BY_SUFFIX = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet", ".xlsx": "xlsx", ".xlsm": "xlsx"}
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
UNREADABLE = (".xml", ".xls", ".ods", ".pdf", ".doc", ".docx", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst")
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)[ \t]*")
LIKELY_LABEL = re.compile(r"\s*([-+]?\d\d?|pos|neg|positive|negative|neutral|spam|ham) +\S", re.IGNORECASE)


def format_of(path: Path, report: Report) -> str:
    """By the name where that settles it, else by the content."""
    if known := report.reading.format or BY_SUFFIX.get(suffix(path)):
        return known
    start = "" if suffix(path) in UNREADABLE else opening(path, report).lstrip()
    if suffix(path) in UNREADABLE or re.match(r"<\?xml|<(\w+)>\s*<\w+>.*?</\1>", start, re.DOTALL):
        raise UserError(f"Cannot read the format of {path}. Convert it to JSON Lines or CSV, one row for each text.")
    if suffix(path) in JSON_SUFFIXES or re.match(r'\{\s*"[^"\n]*"\s*:|\[\s*\{\s*"', start):
        is_lines_of_lists = re.match(r"\[.*\][ \t]*\n\s*\[", start)
        return "json" if start.startswith("[") and not is_lines_of_lists else "jsonl"
    return _format_of_lines([line for line in start.split("\n") if line.strip()], path)


def _format_of_lines(head: list[str], path: Path) -> str:
    if sum("\t" in line.strip() for line in head) > len(head) / 2:
        return "tsv"
    if sum(bool(FASTTEXT_LABEL.search(line)) for line in head) > len(head) / 2:
        return "fasttext"
    labels = [found[1] for line in head if (found := LIKELY_LABEL.match(line))]
    is_counting = len(labels) > 9 and len(set(labels)) == len(labels)
    if len(labels) < max(2, 0.8 * len(head)) or is_counting:
        return "text"
    if set(labels) in ({"0", "1"}, {"-1", "1"}, {"-1", "+1"}) and len(labels) > 2:
        return "labelled"
    raise UserError(
        f"The lines of {path} start with {', '.join(list(dict.fromkeys(labels))[:5])}, which may be labels or part "
        "of the text. Set format to labelled or text."
    )


def read_file(path: Path, report: Report) -> Iterator[Record]:
    format_ = format_of(path, report)
    if format_ in ("csv", "tsv"):
        return read_delimited(path, report, "\t" if format_ == "tsv" else None)
    if format_ in ("json", "jsonl"):
        return read_json(path, report, format_)
    report.found(format_)
    readers = {
        "parquet": _parquet,
        "xlsx": read_workbook,
        "text": read_text,
        "labelled": _labelled,
        "fasttext": _fasttext,
    }
    return readers[format_](path, report)


def read_text(path: Path, report: Report) -> Iterator[Record]:
    return (Record({"text": line}, place) for place, line in filled_lines(path, report))


def _labelled(path: Path, report: Report) -> Iterator[Record]:
    is_stated = report.reading.format is not None
    for place, line in filled_lines(path, report):
        label, *text = line.split(maxsplit=1)
        if is_stated or label in ("0", "1", "-1", "+1"):
            yield Record({"text": "".join(text), "label": label}, place)
        else:
            report.broken(
                place, "the line does not start with the others' labels. For any labels, set format to labelled."
            )


def _fasttext(path: Path, report: Report) -> Iterator[Record]:
    for place, line in filled_lines(path, report):
        if len(labels := FASTTEXT_LABEL.findall(line)) == 1:
            yield Record({"text": FASTTEXT_LABEL.sub("", line).strip(), "label": labels[0]}, place)
        else:
            report.broken(place, f"the line has {len(labels)} words that start with __label__, and needs one.")


def _parquet(path: Path, report: Report) -> Iterator[Record]:
    try:
        batches = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False).iter_batches(batch_size=256)
        for number, values in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            place = f"{path}, row {number}"
            yield Record(flatten(values, place), place)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)} Check that the file is whole.") from None
