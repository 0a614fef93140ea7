"""Models that answer a prompt with a text, with no latent and no control."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lit_ctg.engine.batches import ConditionedBatch
from lit_ctg.engine.requests import Batch
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.pair_generator import PairGenerator, Tuning
from lit_ctg.generation.prompts import Prompt
from lit_ctg.generation.rows import Row
from lit_ctg.generation.settings import Settings
from lit_ctg.models.conditioning import Conditioning, slot_shape
from lit_ctg.models.tuned import BothWays


class TunedGenerator(PairGenerator[Settings]):
    def __init__(
        self,
        backbone: str = "distilbert/distilgpt2",
        tuning: Tuning = Tuning(),
        generation: Settings = Settings(),
        evaluation: Evaluation = Evaluation(metrics=["rouge_l", "dist_2"]),
    ) -> None:
        """Configure the baseline.

        Args:
            backbone: A causal or encoder-decoder model, by Hugging Face name or folder.
            tuning: The optimiser, dropout and LoRA.
            generation: The checkpoint's defaults for `generate`.
            evaluation: What `validate` and `test` measure, beside the perplexity of held-out texts.
        """
        super().__init__(backbone, tuning, generation, evaluation)
        self.keep_arguments(locals())


class SlotGenerator(TunedGenerator):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.backbone.need_causal("Pseudo self-attention")
        self.shape = slot_shape(self.backbone.config)
        self.encoder = BothWays(self.backbone, max(1, self.shape[0] // 2), self.tuning.dropout)
        self.to_slots = nn.Linear(self.backbone.embedding_size, torch.Size(self.shape).numel())
        nn.init.normal_(self.to_slots.weight, std=0.002)

    def opening(self, prompt: Sequence[int]) -> list[int]:
        return [self.backbone.start_id]

    def encode(self, prompt: Prompt, settings: Settings, strength: float) -> list[int]:
        self.backbone.fit(self.prompt_ids(prompt), settings, reserved=1)
        return self.opening([])

    def condition(self, prompts: Sequence[Sequence[int]]) -> Conditioning:
        ids, is_real = self.backbone.pad([[*prompt, self.end][-self.backbone.context :] for prompt in prompts])
        states = self.encoder(ids, is_real)
        return Conditioning(torch.zeros_like(states[:, 0]), self.to_slots(states).unflatten(2, self.shape), is_real)

    def route(self, row: Row) -> None:
        row.model, row.batch = self.tuned, self.batch

    def batch(self) -> Batch:
        return ConditionedBatch(self.tuned, lambda rows: self.condition([self.prompt_ids(row.prompt) for row in rows]))
