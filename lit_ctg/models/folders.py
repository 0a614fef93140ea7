"""Models that lie in folders: what identifies one, and where it is after a move."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lit_ctg.files import digest_files

MODEL_FILES = ("*.safetensors", "*.bin", "config.json", "adapter_config.json", "tokenizer.json")
EXPORTED = "lit_ctg.safetensors"  # an export holds it beside the stock model
PREFIX = "files-"


def model_files(folder: Path) -> list[Path]:
    return [path for pattern in MODEL_FILES for path in sorted(folder.glob(pattern))]


def folder_revision(folder: Path) -> str:
    return PREFIX + digest_files(path for path in model_files(folder) if path.name != EXPORTED)


def is_runs_model(name: str) -> bool:
    """RUN/model, or RUN/stages/NAME/model. A rerun may have moved it to RUN/replaced."""
    return name.endswith("/model")


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def find_folder(name: str, revision: str | None, checkpoint: Path) -> str:
    """Where a model folder that a checkpoint names is now: in its place, near the checkpoint, or set aside."""
    path = Path(name)
    if path.is_dir() and not (revision and is_runs_model(name)):
        return name
    tails = [Path(*path.parts[at:]) for at in range(path.is_absolute(), len(path.parts))]
    places = [path, *(above / tail for above in checkpoint.absolute().parents for tail in tails)]
    if revision is None:  # with nothing to check it by, only the checkpoint's own run will do
        own = checkpoint.parent.parent.joinpath(*path.parts[-3:])
        return str(own) if path.parts[-3:-2] == ("stages",) and own.is_dir() else name
    runs = dict.fromkeys(
        [*path.absolute().parents[:3], *checkpoint.absolute().parents[:4], *(p.parent for p in places)]
    )
    places += [aside for run in runs for aside in sorted(run.glob("replaced/*/**/model"))] * is_runs_model(name)
    return next((str(place) for place in places if place.is_dir() and folder_revision(place) == revision), name)
