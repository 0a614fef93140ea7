"""Prompts for PPO to roll out from."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_ctg.data.loaders import EvaluationBatches, TrainingBatches
from lit_ctg.data.module import CorpusData
from lit_ctg.errors import UserError
from lit_ctg.generation.prompts import Prompt


class PPOData(CorpusData):
    def __init__(self, prompts: int = 4096, **data: Any) -> None:
        """Configure the data.

        Args:
            prompts: How many prompts an epoch draws. Each gets `model.fitting.samples` rollouts.
        """
        super().__init__(**data)
        if prompts < 1:
            raise UserError("data.prompts must be 1 or more.")
        self.prompt_count = prompts

    def _prompts(self, numbers: Sequence[int] | Any) -> list[Prompt]:
        contents = self.draw_prompts(len(numbers), np.random.default_rng([self.seed, *numbers]))
        return [Prompt(position, content) for position, content in enumerate(contents)]

    def train_dataloader(self) -> TrainingBatches[Any]:
        return TrainingBatches(np.arange(self.prompt_count), self._prompts, self.batch_size, self.seed)

    def held_out(self, split: str) -> EvaluationBatches[Any]:
        return EvaluationBatches(self.prompts(split), list, self.batch_size)
