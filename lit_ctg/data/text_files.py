"""Lines of text from a file, gzipped or not."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, cast

import chardet

from lit_ctg.data.records import MAX_ROW_CHARACTERS, TOO_LONG, Report
from lit_ctg.data.source import Reading
from lit_ctg.errors import UserError, first_line

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
STRAY = "\ufdd0\ufdef"  # stands for bytes that do not decode: two noncharacters, which no text holds
UNDECODED = "a byte does not fit the file's encoding, {}. If the whole file has another, set encoding."
codecs.register_error("lit_ctg.mark", lambda error: (STRAY, cast(UnicodeDecodeError, error).end))


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def stem(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def _open_bytes(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def _encoding(path: Path) -> str:
    with _open_bytes(path) as file:
        # ASCII reads the same in every encoding, so the evidence is the first blocks with anything else.
        blocks = iter(lambda: file.read(1 << 16) + file.readline(1 << 16), b"")
        evidence = b"".join(islice((block for block in blocks if not block.isascii() or b"\0" in block), 8))
    found = chardet.detect(evidence, max_bytes=1 << 20, include_encodings=ENCODINGS, compat_names=False)["encoding"]
    if found is None:
        raise UserError(f"{path} is not a text file. Convert it to CSV, JSON Lines, Parquet or xlsx.")
    return "utf-8" if found == "cp1252" and _is_mostly_utf8(evidence) else found


def _is_mostly_utf8(evidence: bytes) -> bool:
    """chardet rules UTF-8 out for a single stray byte, while other encodings seldom form its sequences by chance."""
    text, strays = re.subn(f"(?:{STRAY})+", "", evidence.decode("utf-8", "lit_ctg.mark"))
    return len(text) - len(text.encode("ascii", "ignore")) >= strays


@contextmanager
def _open(path: Path, encoding: str | None, errors: str) -> Iterator[io.TextIOWrapper]:
    try:
        encoding = encoding or _encoding(path)
        with _open_bytes(path) as file:
            yield io.TextIOWrapper(file, "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding, errors)
    except UnicodeError as error:
        if errors == "strict":
            all(lines(path, encoding))  # names the line
        raise UserError(f"{path} is not all {encoding} ({error}). Save it as UTF-8, or set encoding.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Check that the file is whole.") from None
    except LookupError as error:
        if type(error) is not LookupError:
            raise
        raise UserError(f"Unknown encoding {encoding}. Give a name such as utf-8 or cp1251.") from None


def open_text(path: Path, encoding: str | None) -> AbstractContextManager[IO[str]]:
    """Every kind of line end reads as \\n, and a byte that does not decode is refused."""
    return _open(path, encoding, "strict")


@contextmanager
def open_marked(path: Path, report: Report) -> Iterator[IO[str]]:
    """For readers of rows: a byte that does not decode reads as STRAY, and `is_decoded` must see each row."""
    with _open(path, report.reading.encoding, "lit_ctg.mark") as file:
        report.encodings[file.encoding.removesuffix("-sig")] = None
        yield file


def is_decoded(text: str, place: str, report: Report) -> bool:
    if STRAY in text:
        report.broken(place, UNDECODED.format(" or ".join(report.encodings)))
    return STRAY not in text


def marked_lines(path: Path, report: Report) -> Iterator[str]:
    """Each line, with its \\n."""
    with open_marked(path, report) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise UserError(f"{path}, line {number}: {TOO_LONG}")
            yield line


def lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Each line of a file that has no rows to leave out."""
    report = Report(Reading(encoding=encoding))
    for number, line in enumerate(marked_lines(path, report), start=1):
        if STRAY in line:
            raise UserError(f"{path}, line {number}: {UNDECODED.format(*report.encodings)} Otherwise mend the line.")
        yield line


def filled_lines(path: Path, report: Report) -> Iterator[tuple[str, str]]:
    """Each row's place and text, where a line is a row."""
    for number, line in enumerate(marked_lines(path, report), start=1):
        place = f"{path}, line {number}"
        if line.isspace():
            report.skip("empty rows", place)
        elif is_decoded(line, place, report):
            yield place, line.removesuffix("\n")


def opening(path: Path, report: Report) -> str:
    """Enough of a file to tell its format."""
    with open_marked(path, report) as file:
        return file.read(1 << 18)
