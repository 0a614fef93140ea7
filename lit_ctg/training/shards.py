"""Long sampling, done in pieces that are shared among processes and survive an interruption."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save_file
from torch import Tensor

from lit_ctg.data.loaders import EvaluationBatches
from lit_ctg.files import atomic, digest
from lit_ctg.generation.rows import Prompt


class Shard:
    """Its content depends on its name and the seed alone, never on which process samples it."""

    def __init__(self, path: Path, prompts: Callable[[np.random.Generator], list[Any]], seed: int) -> None:
        self.path, self._prompts = path, prompts
        self.name = f"{path.parent.name}/{path.stem}"
        self.is_first = path == shard_path(path.parent, 0)
        self.random = np.random.default_rng(int(digest(seed, self.name), 16))

    def prompts(self) -> list[Prompt]:
        return [Prompt(f"{self.name}/{index}", text) for index, text in enumerate(self._prompts(self.random))]

    def fill(self, sample: Callable[["Shard"], dict[str, Tensor]]) -> None:
        if not self.path.exists():
            tensors = {name: tensor.cpu().contiguous() for name, tensor in sample(self).items()}
            with atomic(self.path) as draft:
                save_file(tensors, draft)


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
    return sorted(folder.glob("shard-*.safetensors"))
