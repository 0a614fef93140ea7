"""CSV, TSV and workbooks: the delimiter, the quoting and the header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from lit_ctg.data.records import MAX_ROW_CHARACTERS, TOO_LONG, Record, Report, as_text
from lit_ctg.data.roles import is_known_name
from lit_ctg.data.text_files import STRAY, is_decoded, marked_lines
from lit_ctg.errors import UserError, first_line, require, unknown

Cells = tuple[str, list[str]]  # a row's place and its cells
SAMPLE_ROWS = 200
MAX_TITLE_ROWS = 10
NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")
_CELL = r'(?:"(?:[^"]++|"")*+"|[^"\t\n]*+)'
WRITTEN_BY_A_CSV_WRITER = re.compile(rf"{_CELL}(?:\t{_CELL})*+\n?")


def read_delimited(path: Path, report: Report, delimiter: str | None = None) -> Iterator[Record]:
    reading = report.reading
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    head = list(islice(marked_lines(path, report), SAMPLE_ROWS))
    declared = re.fullmatch(r"sep=(.)\n", head[0]) if head else None  # Excel's hint
    delimiter = declared[1] if declared else delimiter or max(",\t;|", key=lambda mark: _fit(head, mark))
    quoted = reading.quoted
    if quoted is None:
        quoted = delimiter != "\t" or _is_quoted_tsv(marked_lines(path, report))
    report.found("tsv" if delimiter == "\t" else "csv")
    rows = islice(_cells(path, report, delimiter, quoted, _is_spaced(head, delimiter)), 1 if declared else 0, None)
    return _records(rows, path, report, may_be_ragged=delimiter == "\t")


def _fit(head: list[str], delimiter: str) -> tuple[int, float, bool]:
    """How well a delimiter explains the opening rows: known column names first, then rows of one width."""
    rows: list[list[str]] = []
    with suppress(csv.Error):
        quoting = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
        rows.extend(row for row in csv.reader(head, delimiter=delimiter, quoting=quoting) if row)  # type: ignore[arg-type]
    widths = Counter(len(row) for row in rows if len(row) > 1)
    # A tab is rare in prose, so any row that has one counts.
    regular = (widths.total() if delimiter == "\t" else max(widths.values(), default=0)) / max(1, len(rows))
    names = [(sum(map(is_known_name, row)), len(row) > 1) for row in rows[:MAX_TITLE_ROWS]]
    count, has_columns = max(names, default=(0, False))
    # Where nothing is regular the table has one column, and the comma wins as the first candidate.
    regular *= regular > 0.5 and (has_columns or not count)
    return count, regular, delimiter != "," and regular > 0


def _is_spaced(head: list[str], delimiter: str) -> bool:
    """Whether a space follows the delimiter in the header and in every row, and so is no part of a cell."""
    rows = [line.split(delimiter) for line in head if delimiter in line]
    is_named = bool(rows) and any(map(is_known_name, rows[0]))
    return delimiter != "\t" and is_named and all(row[1].startswith(" ") for row in rows)


def _is_quoted_tsv(physical: Iterator[str]) -> bool:
    """Spreadsheets and pandas quote a TSV's cells; GLUE and `cut` do not. The whole file is the evidence."""
    taken: list[str] = []

    def noting() -> Iterator[str]:
        for line in physical:
            taken.append(line)
            yield line

    was_needed, is_everywhere = False, True
    try:
        for cells in csv.reader(noting(), delimiter="\t", strict=True):
            raw = "".join(taken)
            if '"' in raw:
                swallowed_rows = (
                    len(taken) > 1 and len(cells) > 1 and all(x.count("\t") >= len(cells) - 1 for x in taken)
                )
                if swallowed_rows or not WRITTEN_BY_A_CSV_WRITER.fullmatch(raw):
                    return False
                was_needed |= any(mark in cell for cell in cells for mark in '"\n\t')
            elif raw.strip():
                is_everywhere = False
            taken.clear()
    except csv.Error:
        return False
    return was_needed or is_everywhere


def _cells(path: Path, report: Report, delimiter: str, quoted: bool, is_spaced: bool) -> Iterator[Cells]:
    start, size = 1, 0

    def bounded() -> Iterator[str]:  # a row may span lines
        nonlocal size
        for line in marked_lines(path, report):
            size += len(line)
            if size > MAX_ROW_CHARACTERS:
                raise UserError(f"{path}, line {start}: {TOO_LONG}")
            yield line

    reader = csv.reader(
        bounded(),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
        skipinitialspace=is_spaced,
    )
    try:
        for cells in reader:
            yield f"{path}, line {start}", cells
            start, size = reader.line_num + 1, 0
    except csv.Error as error:
        # Never skipped: after a stray quote there is no telling where the next row starts.
        raise UserError(
            f'{path}, line {start}: a quoted cell is not closed properly ({error}). Double each " inside it, '
            "or set quoted to false."
        ) from None


def read_workbook(path: Path, report: Report) -> Iterator[Record]:
    report.found("xlsx")
    openpyxl = require("openpyxl", "data")
    with path.open("rb") as file:
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        except Exception as error:  # zip and XML errors of many kinds
            raise UserError(f"Cannot read {path}: {first_line(error)}. Save it again as xlsx or CSV.") from None
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # the stated size is often wrong
        filled = [sheet.title for sheet in book.worksheets if any(any(row) for row in sheet.values)]
        name = report.reading.subset
        if name is None and len(filled) > 1:
            raise UserError(f"{path} has the sheets {', '.join(filled)}. Choose one with subset.")
        if name is not None and name not in book.sheetnames:
            raise unknown("sheet", name, book.sheetnames)
        values = book[name or filled[0]].values if filled else []
        rows = ((f"{path}, row {n}", [as_text(cell) for cell in row]) for n, row in enumerate(values, start=1))
        yield from _records(rows, path, report, may_be_ragged=True, may_be_short=True)


def _filled(rows: Iterable[Cells], report: Report) -> Iterator[Cells]:
    for place, cells in rows:
        if any(cell and not cell.isspace() for cell in cells):
            yield place, cells
        else:
            report.skip("empty rows", place)


def _records(
    rows: Iterable[Cells], path: Path, report: Report, may_be_ragged: bool, may_be_short: bool = False
) -> Iterator[Record]:
    rows = _filled(rows, report)
    head = list(islice(rows, SAMPLE_ROWS))
    if not head:
        return
    start = _header_row([cells for _, cells in head], path, report)
    if start is None:
        widths = Counter(len(cells) for _, cells in head)
        width = min((n for n, count in widths.items() if count * 10 >= len(head)), default=min(widths))
        names = [f"column_{n}" for n in range(1, width + 1)]
    else:
        for place, _ in head[:start]:
            report.skip("rows above the header", place)
        (place, header), head = head[start], head[start + 1 :]
        if STRAY in "".join(header):
            raise UserError(f"{place}: a byte of the header does not fit the encoding. Mend it, or set encoding.")
        names = [cell.strip() or f"column_{n}" for n, cell in enumerate(header, start=1)]
        for name, count in Counter(names).most_common(1):
            if count > 1:
                raise UserError(f"{place}: two columns are named {name}. Rename one.")
        while not header[len(names) - 1].strip() and not any(any(cells[len(names) - 1 :]) for _, cells in head):
            names.pop()  # a delimiter ends every row
    for place, cells in chain(head, rows):
        extra = {f"column_{n}": cell for n, cell in enumerate(cells[len(names) :], start=len(names) + 1) if cell}
        if (len(cells) < len(names) and not may_be_short) or (extra and not (may_be_ragged and start is None)):
            problem = f"expected {len(names)} cells and found {len(cells)}."
            report.broken(place, f"{problem} A cell that holds the delimiter or a line break needs quotes.")
        elif is_decoded("".join(cells), place, report):
            yield Record(dict(zip(names, chain(cells, [""] * len(names)), strict=False)) | extra, place)


def _header_row(head: list[list[str]], path: Path, report: Report) -> int | None:
    """Which of the opening rows names the columns, if any does."""
    reading = report.reading
    if reading.header is False:
        return None
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in head]
    usual = Counter(filled[::-1]).most_common(1)[0][0]
    chosen = {name.casefold() for name in reading.columns}
    candidates = range(min(len(head), MAX_TITLE_ROWS))

    def looks_like_names(at: int) -> bool:
        # A name does not come again in its own column, as a label would.
        return not any(
            NUMBER.fullmatch(cell) or any(cells[n : n + 1] == [cell] and cells != head[at] for cells in head[at + 1 :])
            for n, cell in enumerate(head[at])
            if cell.strip()
        )

    # A title has fewer cells than the table under it.
    first_full = next((at for at in candidates if filled[at] >= min(usual, 2)), 0)
    names = [sum(is_known_name(cell) or cell.strip().casefold() in chosen for cell in head[at]) for at in candidates]
    for at in sorted(candidates, key=lambda at: -names[at]):
        is_under_a_title = filled[at] >= usual and max(filled[:at], default=0) < max(usual, 2)
        is_placed = at == first_full or is_under_a_title or names[at] > 1
        if names[at] and is_placed and (looks_like_names(at) or names[at] == filled[at]):
            return at
    if reading.header:
        return first_full
    words = [len(cell.split()) for cell in head[first_full]]
    if not looks_like_names(first_full) or max(words) > 4 or len(head) == 1:
        return None
    if max(words) == 1 and all(max(len(cell.split()) for cell in cells) > 1 for cells in head[first_full + 1 :][:5]):
        return first_full
    raise UserError(
        f"{path} starts with {head[first_full]}, which may be a header or a row. Set header to true or false."
    )
