"""A corpus prepared once: parsed, split and tokenised into memory-mapped Arrow files."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic_core import from_json, to_json

from lit_ctg.data.reader import Reader
from lit_ctg.data.splits import SPLITS, Splitter
from lit_ctg.errors import UserError
from lit_ctg.files import atomic, cache_entry, digest, digest_files

log = logging.getLogger(__name__)
BLOCK_BYTES = 2_000_000


class Column:
    """Values on disk, read by row number."""

    def __init__(self, path: Path) -> None:
        file = pa.ipc.open_file(pa.memory_map(str(path)))
        self.blocks = [file.get_batch(index).column(0) for index in range(file.num_record_batches)]
        self.starts = np.cumsum([0, *map(len, self.blocks)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, row: int) -> Any:
        return self._cell(row).as_py()

    def numbers(self, row: int) -> NDArray[Any]:
        """A row's list of numbers, without copying it."""
        return self._cell(row).values.to_numpy()

    def _cell(self, row: int) -> Any:
        block = int(self.starts.searchsorted(row, side="right")) - 1
        return self.blocks[block][row - self.starts[block]]

    def values(self) -> NDArray[Any]:
        return pa.chunked_array(self.blocks).to_numpy()

    def lengths(self) -> NDArray[np.int32]:
        return np.concatenate([np.diff(block.offsets.to_numpy()) for block in self.blocks])


class Corpus:
    """Rows that have every role in `needs`. The cache is keyed by content, options and the reader's own code."""

    def __init__(self, reader: Reader, needs: Sequence[str]) -> None:
        self.reader, self.needs = reader, list(needs)
        for role in needs:
            reader.roles.need(role)
        code = digest_files(sorted(Path(__file__).parent.glob("*.py")))
        self.key = digest(reader.identity, self.needs, code)

    @cached_property
    def _prepared(self) -> tuple[Path, NDArray[np.int8]]:
        with cache_entry(f"{self.key}.arrow") as path:
            index = path.with_suffix(".npz")  # written last
            if not (index.exists() and path.exists()):
                splitter = Splitter(self.reader)
                _write(path, pa.binary(), _blocks(self._usable_rows(splitter)))
                if Reader(self.reader.name, self.reader.reading).identity != self.reader.identity:
                    raise UserError(f"{self.reader.name} changed while it was being read. Run the command again.")
                with atomic(index) as draft, draft.open("wb") as file:
                    np.savez(file, splits=splitter.splits(), omissions=json.dumps(self.reader.report.omissions()))
            with np.load(index) as stored:
                for omission in json.loads(str(stored["omissions"])):
                    log.warning("Skipped %s", omission)
                return path, stored["splits"]

    def _usable_rows(self, splitter: Splitter) -> Iterator[bytes]:
        for record in self.reader:
            if not self.reader.has(record, self.needs):
                continue
            if empty := [role for role in self.needs if _is_blank(record.values[role], role)]:
                self.reader.report.skip(f"rows with an empty {empty[0]}", record.place)
            elif "prompt" in self.needs and len(self.needs) > 1 and isinstance(record.values["prompt"], list):
                self.reader.report.broken(record.place, "this method trains on plain prompts, not on conversations.")
            elif self.needs not in (["prompt"], ["messages"]) or self.reader.has_prompt(record, *self.needs):
                splitter.note(record)
                yield to_json(record.values)

    @cached_property
    def _rows(self) -> Column:
        return Column(self._prepared[0])

    def __len__(self) -> int:
        return len(self._prepared[1])

    def __getitem__(self, row: int) -> dict[str, Any]:
        return from_json(self._rows[row])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (row for block in self._read_blocks() for row in block)

    def split(self, name: str) -> NDArray[np.intp]:
        """The row numbers of a split."""
        rows = np.flatnonzero(self._prepared[1] == SPLITS.index(name))
        if not len(rows):
            raise UserError(
                f"{self.reader.name} has no {name} rows. Rows that share a text stay on one side, so give more "
                "distinct texts, or a folder with train, validation and test files."
            )
        return rows

    def derive(self, key: Any, kind: pa.DataType, compute: Callable[[list[dict[str, Any]]], list[Any]]) -> Column:
        """One value for each row, computed once. `key` must hold everything else that the values depend on."""
        self._prepared  # noqa: B018  (takes its own lock first)
        with cache_entry(f"{digest(self.key, key)}.arrow") as path:
            if not path.exists():
                _write(path, kind, map(compute, self._read_blocks()))
            return Column(path)

    def tokens(self, role: str, tokenizer: Any, max_length: int | None = None) -> Column:
        """Each row's token ids."""
        backend = type(tokenizer.backend_tokenizer).from_str(tokenizer.backend_tokenizer.to_str())  # a copy to set up
        backend.no_padding()
        backend.enable_truncation(max_length) if max_length else backend.no_truncation()

        def encode(rows: list[dict[str, Any]]) -> list[list[int]]:
            return [encoding.ids for encoding in backend.encode_batch_fast([row[role] for row in rows])]

        return self.derive(("tokens", role, backend.to_str()), pa.list_(pa.int32()), encode)

    def _read_blocks(self) -> Iterator[list[dict[str, Any]]]:
        # Read rather than mapped, so that a pass over the corpus does not hold it in memory.
        with pa.OSFile(str(self._prepared[0])) as source:
            file = pa.ipc.open_file(source)
            for index in range(file.num_record_batches):
                yield [from_json(row) for row in file.get_batch(index).column(0).to_pylist()]


def _is_blank(value: Any, role: str) -> bool:
    """An empty prompt is a prompt; an empty text or label is a gap."""
    return value is None or (role != "prompt" and isinstance(value, str) and (not value or value.isspace()))


def _blocks(rows: Iterable[bytes]) -> Iterator[list[bytes]]:
    block: list[bytes] = []
    size = 0
    for row in rows:
        block.append(row)
        if (size := size + len(row)) > BLOCK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block


def _write(path: Path, kind: pa.DataType, blocks: Iterable[list[Any]]) -> None:
    schema = pa.schema([("value", kind)])
    with atomic(path) as draft, pa.ipc.new_file(str(draft), schema) as writer:
        for block in blocks:
            writer.write_batch(pa.record_batch([pa.array(block, kind)], schema=schema))
