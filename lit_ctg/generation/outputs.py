"""The JSON Lines file that `generate` writes, with its settings beside it."""

import json
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lit_ctg.errors import UserError
from lit_ctg.files import atomic, cache_folder, digest, exclusive, write_json
from lit_ctg.generation.prompts import Result
from lit_ctg.generation.settings import OPERATIONAL
from lit_ctg.migrations import has_other_columns
lazy from lit_ctg.generation.rows import Row  # a command checks its output's name before it imports torch

MAY_DIFFER = (
    "batch_size",
    "backbone",
    "timing",
    "label",
    "aim",
    "separator",
    "reward",
    "rewards",
    *OPERATIONAL,
)  # between a run and its resumption


def settings_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.settings.json")


def read_settings(output: Path) -> dict[str, Any]:
    """Empty for another tool's output."""
    path = settings_path(output)
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError:
        raise UserError(f"{path} is damaged. Delete it, or generate again.") from None


def _line(values: dict[str, Any]) -> bytes:
    # Some readers split lines at these three, which JSON leaves bare.
    text = json.dumps(values, ensure_ascii=False).translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})
    return text.encode() + b"\n"


def _replace(path: Path, lines: Iterable[bytes]) -> None:
    with atomic(path) as draft, draft.open("wb") as file:
        file.writelines(lines)


def write_results(path: Path, results: Iterable[Result], settings: dict[str, Any] | None = None) -> None:
    if settings:
        write_json(settings_path(path), settings)
    _replace(path, (_line(result.as_dict()) for result in results))


def refuse_existing(path: Path, resume: bool) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file, such as {path / 'out.jsonl'}.")
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".gz"):
        raise UserError(f"The output is JSON Lines. Name it {path.with_suffix('.jsonl')}.")
    if path.exists() and not resume:
        raise UserError(f"{path} exists. Go on from it with --resume, or choose another --output.")


def _key(row_id: Any, sample: int, strength: float) -> tuple[str, int, float]:
    return str(row_id), sample, strength


class OutputFile:
    """Each row is appended as it finishes, so an interruption loses none. The end puts them in input order."""

    def __init__(self, path: Path, rows: Sequence[Row], settings: dict[str, Any], defaults: dict[str, Any]) -> None:
        """`defaults` stand for the options that did not exist when the file was begun."""
        self.path, self.defaults = path, json.loads(json.dumps(defaults))
        self.rows = {_key(row.prompt.id, row.sample, row.strength): row for row in rows}
        inputs = digest([(row.prompt.id, row.prompt.content, row.prompt.control) for row in rows])
        columns = digest([dict(row.prompt.columns) for row in rows])
        self.settings = json.loads(json.dumps(settings | {"inputs": inputs, "columns": columns, "rows": len(rows)}))
        self.lines: dict[tuple[str, int, float], bytes] = {}

    @contextmanager
    def open(self, resume: bool) -> Iterator[list[Row]]:
        """Yield the rows that are still to write."""
        refusal = f"Another process is writing {self.path}. Wait for it, or choose another --output."
        with exclusive(cache_folder() / f"{digest(self.path.resolve())}.lock", refusal):
            refuse_existing(self.path, resume)
            if self.path.exists():
                self._read_finished()
            write_json(settings_path(self.path), self.settings)
            _replace(self.path, self.lines.values())
            with self.path.open("ab", buffering=0) as self.file:
                yield [row for key, row in self.rows.items() if key not in self.lines]
            _replace(self.path, (self.lines[key] for key in self.rows))
            write_json(settings_path(self.path), self.settings)

    def fill(self, write: Callable[[list[Row]], Iterable[Row]], usage: Counter[str], resume: bool) -> list[Row]:
        """Have the rows that it lacks written, and return them. `usage` is an API's, and grows meanwhile."""
        with self.open(resume) as remaining:
            start, before = time.perf_counter(), usage.copy()
            for row in tqdm(write(remaining), total=len(self.rows), initial=len(self.lines), unit="text", disable=None):
                self.add(row)
            if tokens := sum(len(row.tokens) for row in remaining):
                self.settings["timing"] = {"seconds": time.perf_counter() - start, "tokens": tokens}
            if usage:  # with that of the runs that this one goes on from
                self.settings["usage"] = usage - before + Counter(self.settings.get("usage"))
        logging.getLogger(__name__).info("Wrote %s texts to %s", f"{len(self.rows):,}", self.path)
        return remaining

    def add(self, row: Row) -> None:
        line = self.lines[_key(row.prompt.id, row.sample, row.strength)] = _line(row.result().as_dict())
        self.file.write(line)

    def _read_finished(self) -> None:
        old = read_settings(self.path)
        if not old:
            raise UserError(f"{self.path} has no settings file, so it cannot be resumed. Choose another --output.")
        for name, value in self.settings.items():
            before = old.get(name, self.defaults.get(name, value))
            if name in ("inputs", "columns") and before != value:
                raise self._other_input()
            if name not in MAY_DIFFER and before != value and not (name == "weights" and value is None):
                raise UserError(
                    f"{self.path} was written with other {name}: {before}, not {value}. "
                    "Repeat that command, or choose another --output."
                )
        self.settings = old | self.settings
        with self.path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if not line.endswith(b"\n"):  # cut off as it was written
                    break
                try:
                    values = json.loads(line)
                    key = _key(values["id"], values["sample"], values["strength"])
                    columns = json.loads(_line(dict(self.rows[key].prompt.columns)))
                except ValueError, KeyError, TypeError:
                    raise UserError(f"{self.path}, line {number} is not a row of this job. Delete that line.") from None
                if has_other_columns(old, values, columns):
                    raise self._other_input()
                if not values.get("error"):
                    self.lines[key] = line

    def _other_input(self) -> UserError:
        return UserError(
            f"{self.path} was written from other inputs: a prompt or another column differs. "
            "Give the same input, or choose another --output."
        )
