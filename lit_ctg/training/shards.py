"""Long sampling, done in pieces that are shared among processes and survive an interruption."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from lit_ctg.data.loaders import EvaluationBatches
from lit_ctg.errors import UserError
from lit_ctg.files import digest, write_tensors
from lit_ctg.generation.prompts import Prompt


class Shard:
    """Its content depends on its name and the seed alone, never on which process samples it."""

    def __init__(self, path: Path, prompts: Callable[[np.random.Generator], list[Any]], seed: int) -> None:
        self.path, self._prompts = path, prompts
        self.name = f"{path.parent.name}/{path.stem}"
        self.is_first = path == shard_path(path.parent, 0)
        self.random = np.random.default_rng(int(digest(seed, self.name), 16))

    def prompts(self) -> list[Prompt]:
        return [Prompt(f"{self.name}/{index}", text) for index, text in enumerate(self._prompts(self.random))]

    def fill(self, sample: Callable[[Shard], dict[str, Tensor]]) -> None:
        if not self.path.exists():
            write_tensors(self.path, {name: tensor.cpu().contiguous() for name, tensor in sample(self).items()})


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:05}.safetensors"


def shard_loader(
    folder: Path, count: int, size: int, draw: Callable[[int, np.random.Generator], list[Any]], seed: int
) -> EvaluationBatches[Any]:
    """Shards of `size` prompts from `draw`, one for each process at a time."""
    shards = [
        Shard(shard_path(folder, index), partial(draw, min(size, count - start)), seed)
        for index, start in enumerate(range(0, count, size))
    ]
    return EvaluationBatches(shards, lambda mine: mine[0] if mine else [], batch_size=1)


def shards_in(folder: Path) -> list[Path]:
    """All of a sampling stage's shards. Training on some of them would give other weights than its record says."""
    found, record = sorted(folder.glob("shard-*.safetensors")), folder / "stage.json"
    count = json.loads(record.read_bytes()).get("shards", len(found)) if record.exists() else len(found)
    if missing := [path for index in range(count) if not (path := shard_path(folder, index)).exists()]:
        raise UserError(f"{missing[0]} is missing. Resume the run that sampled it, with --ckpt_path last.")
    return found


def read_shard(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except SafetensorError:
        raise UserError(f"{path} is damaged. Delete it, and go on with --ckpt_path last.") from None
