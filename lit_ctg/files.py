"""Atomic writes, content digests and the cache folder."""

import errno
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout
from platformdirs import user_cache_path
lazy import safetensors.torch

from lit_ctg.errors import UserError


def explained(error: OSError) -> str:
    """What the system refused, and the remedy."""
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    remedy = "Free some disk space, and run the command again." if is_full else "Check the path and its permissions."
    return f"{str(error.strerror or error).rstrip('.')}. {remedy}"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a draft to write. It takes the place of `path` once whole, so a crash leaves the old file."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
        mode = draft.stat().st_mode  # the umask's. A library may put a private file in the draft's place
        try:
            yield draft
            draft.chmod(mode)
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {explained(error)}") from None


@contextmanager
def exclusive(lock: Path, refusal: str) -> Iterator[None]:
    """Hold a lock, or refuse at once. The system frees it when its process ends, however that happens."""
    try:
        held = FileLock(lock).acquire(blocking=False)
    except Timeout:
        raise UserError(refusal) from None
    with held:
        yield


def write_tensors(path: Path, tensors: dict[str, Any]) -> None:
    with atomic(path) as draft:
        try:
            safetensors.torch.save_file(tensors, draft)
        except safetensors.SafetensorError as error:  # it gives the system's error only in words
            number = int(found[1]) if (found := re.search(r"os error (\d+)", str(error))) else errno.EIO
            raise OSError(number, os.strerror(number)) from None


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
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds copies of the user's texts
    if not (os.access(folder, os.W_OK) and folder.is_dir()):
        raise UserError(f"Cannot write to the cache folder {folder}. Set LIT_CTG_CACHE to a folder of yours.")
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
