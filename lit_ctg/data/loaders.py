"""Loaders that shard themselves over processes and resume exactly."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from lit_ctg.errors import UserError

Rows = NDArray[np.intp]
GROUP_BATCHES = 50  # lengths are sorted within so many batches: little padding, yet new batches in each epoch


def run_seed() -> int:
    """What `seed_everything` was given."""
    return int(os.environ.get("PL_GLOBAL_SEED", "0"))


def rank_and_world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class TrainingBatches[Batch]:
    """Shuffled batches, grouped by length where `lengths` is given.

    The nth batch is a function of the seed and n, so the only state is how many were served. That
    also holds for a checkpoint on an epoch's last batch, where a saved iterator would lose an epoch.
    """

    def __init__(
        self,
        rows: Rows,
        collate: Callable[[Rows], Batch],
        batch_size: int,
        seed: int,
        lengths: NDArray[Any] | None = None,
    ) -> None:
        self.rows, self.collate, self.batch_size, self.seed, self.lengths = rows, collate, batch_size, seed, lengths
        self.rank, self.world = rank_and_world()
        self.served = 0

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / (self.batch_size * self.world))

    def __iter__(self) -> Iterator[Batch]:
        steps: list[Rows] = []
        for _ in range(len(self)):
            epoch, position = divmod(self.served, len(self))
            if not steps or position == 0:
                steps = self._epoch(epoch)
            self.served += 1
            # Every process must take every step, so a short last step repeats rows to reach them all.
            rows = steps[position]
            yield self.collate(np.resize(rows, max(len(rows), self.world))[self.rank :: self.world])

    def _epoch(self, epoch: int) -> list[Rows]:
        random = np.random.default_rng((self.seed, epoch))
        order, size = random.permutation(len(self.rows)), self.batch_size * self.world
        if self.lengths is not None:
            order = order[np.lexsort((self.lengths[order], np.arange(len(order)) // (size * GROUP_BATCHES)))]
        return [self.rows[order[step * size : (step + 1) * size]] for step in random.permutation(len(self))]

    def state_dict(self) -> dict[str, Any]:
        return {"served": self.served, "processes": self.world}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (before := state.get("processes", self.world)) != self.world:
            raise UserError(
                f"This stage was started with {before} processes, and cannot go on with {self.world}, as its batches "
                f"would differ. Use {before}, or start a new run with --init_from CKPT."
            )
        self.served = state["served"]


class EvaluationBatches[Batch]:
    """Each item exactly once, over all processes. To keep them in step, a process's last batch may be empty."""

    def __init__(self, items: Sequence[Any], collate: Callable[[Sequence[Any]], Batch], batch_size: int) -> None:
        self.items, self.collate, self.batch_size = items, collate, batch_size

    def __len__(self) -> int:
        return math.ceil(len(self.items) / (self.batch_size * rank_and_world()[1]))

    def __iter__(self) -> Iterator[Batch]:
        rank, world = rank_and_world()
        size = self.batch_size * world
        return (self.collate(self.items[at + rank : at + size : world]) for at in range(0, len(self.items), size))
