"""Atomic writes, content digests and the cache folder."""

import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock
from platformdirs import user_cache_path


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a draft to write. It takes the place of `path` once whole, so a crash leaves the old file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def digest(*values: Any) -> str:
    """A digest of plain data that is the same in every process."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())


def digest_files(paths: Iterable[Path]) -> str:
    """A digest of the files' contents. Sizes and times are not trusted: an edit can keep both."""
    state = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                state.update(block)
            state.update(str(file.tell()).encode())
    return state.hexdigest()


def cache_folder() -> Path:
    folder = Path(os.environ.get("LIT_CTG_CACHE") or user_cache_path("lit_ctg"))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds copies of the user's texts
    return folder


@contextmanager
def cache_entry(name: str) -> Iterator[Path]:
    """Yield a path in the cache, locked, so that one process builds it and the others wait."""
    path = cache_folder() / name
    with FileLock(f"{path}.lock"):
        for abandoned in path.parent.glob(f".{name}.*.draft"):
            abandoned.unlink()
        yield path


def shipped(name: str) -> Path:
    """A path as the user typed it. `shipped:NAME` is a file among the project's configs."""
    return configs_folder() / name.removeprefix("shipped:") if name.startswith("shipped:") else Path(name).expanduser()


def is_hub_name(name: str) -> bool:
    """Whether this could be `owner/name` on Hugging Face. A mistyped path must not be sent there."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w-]*(\.\d[\w.-]*)?", name)) and not Path(name).parent.exists()


def configs_folder() -> Path:
    """In a wheel the configs lie inside the package; in a checkout, beside it."""
    package = Path(__file__).parent
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
