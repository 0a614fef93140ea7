"""Lines of text from a file, gzipped or not."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, cast

import chardet

from lit_ctg.data.records import MAX_ROW_CHARACTERS, TOO_LONG
from lit_ctg.errors import UserError, first_line

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def stem(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def _open_bytes(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def _encoding(path: Path) -> str:
    with _open_bytes(path) as file:
        # ASCII reads the same in every encoding, so the evidence is the first block with anything else.
        blocks = iter(lambda: file.read(1 << 18) + file.readline(1 << 18), b"")
        evidence = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    found = chardet.detect(evidence, max_bytes=1 << 19, include_encodings=ENCODINGS)["encoding"]
    if found is None:
        raise UserError(f"{path} is not a text file. Convert it to CSV, JSON Lines, Parquet or xlsx.")
    return found


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Every kind of line end reads as \\n."""
    try:
        encoding = encoding or _encoding(path)
        with _open_bytes(path) as file:
            yield io.TextIOWrapper(file, "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding)
    except UnicodeError as error:
        raise UserError(f"{path} is not all {encoding} ({error}). Save it as UTF-8, or set encoding.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Check that the file is whole.") from None
    except LookupError as error:
        if type(error) is not LookupError:
            raise
        raise UserError(f"Unknown encoding {encoding}. Give a name such as utf-8 or cp1251.") from None


def lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Each line, with its \\n."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise UserError(f"{path}, line {number}: {TOO_LONG}")
            yield line


def opening(path: Path, encoding: str | None) -> str:
    """Enough of a file to tell its format."""
    with open_text(path, encoding) as file:
        return file.read(1 << 18)
