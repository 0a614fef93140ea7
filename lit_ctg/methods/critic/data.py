"""Prompts to roll out from, and the stored rollouts to train on."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lit_ctg.data.loaders import EvaluationBatches, TrainingBatches
from lit_ctg.data.module import CorpusData
from lit_ctg.data.source import Reading
from lit_ctg.errors import UserError
from lit_ctg.methods.critic.rollouts import Rollouts
from lit_ctg.migrations import with_affinities
from lit_ctg.training.shards import read_shard, shard_loader, shards_in

HELD_OUT = 512  # rollouts for the validation loss, or a twentieth if that is fewer


class CriticData(CorpusData):
    training_options = (*CorpusData.training_options, "stored")

    def __init__(
        self,
        prompts: int = 4096,
        shard_size: int = 256,
        stored: list[str] | None = None,
        prompt_path: str | None = None,
        **data: Any,
    ) -> None:
        """Configure the data.

        Args:
            prompts: How many prompts a `sample` stage draws. Each gets `model.generation.num_samples` rollouts.
            shard_size: Prompts in each file of rollouts. An interruption loses at most one file.
            stored: The folders of the `sample` stages to train on.
            prompt_path: Prompts to use in place of `path`, which then serves only an earlier stage's classifier.
        """
        super().__init__(**data)
        if prompt_path:
            self.path, self.reading = prompt_path, Reading()
        if prompts < 1 or shard_size < 1:
            raise UserError("data.prompts and data.shard_size must be 1 or more.")
        self.prompt_count, self.shard_size, self.stored = prompts, shard_size, stored or []

    def sample_dataloader(self, folder: Path) -> EvaluationBatches[Any]:
        return shard_loader(folder, self.prompt_count, self.shard_size, self.draw_prompts, self.seed)

    @cached_property
    def shards(self) -> list[Rollouts]:
        """Memory-mapped, so they may be larger than memory."""
        paths = [path for folder in self.stored for path in shards_in(Path(folder))]
        if not paths or not all(shards_in(Path(folder)) for folder in self.stored):
            raise UserError(
                f"There are no rollouts in {self.stored}. Set data.stored to the folders of `sample` stages."
            )
        shards = [Rollouts(**with_affinities(read_shard(path))) for path in paths]
        if len({shard.states.shape[1:] for shard in shards}) > 1:
            raise UserError("The stored rollouts differ in shape. Give every stage the same layers and max_new_tokens.")
        return shards

    @cached_property
    def _starts(self) -> Any:
        return np.cumsum([0, *(len(shard.rewards) for shard in self.shards)])

    @property
    def _trained(self) -> int:
        return self._starts[-1] - min(HELD_OUT, self._starts[-1] // 20)

    def gather(self, rows: Sequence[int] | Any) -> Rollouts | list[Any]:
        places = [
            (self.shards[at], row - self._starts[at])
            for row in rows
            for at in [self._starts.searchsorted(row, "right") - 1]
        ]
        fields = zip(*([tensor[row] for tensor in shard] for shard, row in places), strict=True)
        return Rollouts(*map(torch.stack, fields)) if places else []

    def train_dataloader(self) -> TrainingBatches[Any]:
        return TrainingBatches(np.arange(self._trained), self.gather, self.batch_size, self.seed)

    def held_out(self, split: str) -> EvaluationBatches[Any]:
        return EvaluationBatches(range(self._trained, self._starts[-1]), self.gather, 64)
