"""A model that has been fine-tuned to answer a prompt with a text. E is the end-of-text token."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.backbone import LocalBackbone, Snapshot
from lit_ctg.generation.generator import TextGenerator
from lit_ctg.generation.prompts import Prompt, check_unicode
from lit_ctg.generation.rows import Row
from lit_ctg.generation.settings import Settings
from lit_ctg.models.holder import derived
from lit_ctg.models.likelihood import token_nats
from lit_ctg.models.tuned import trainable
from lit_ctg.options import Options


class Tuning(Options):
    learning_rate: float = Field(3e-4, gt=0)
    """AdamW's peak rate for the pretrained weights."""
    weight_decay: float = Field(0, ge=0)
    warm_up: float = Field(0.05, gt=0, lt=1)
    """The share of the steps over which the rate rises."""
    dropout: float | None = Field(0, ge=0, lt=1)
    """None keeps the backbone's own. A single epoch has no need of it, and it is slow on a CPU."""
    lora_rank: int = Field(0, ge=0, le=1024)
    """The rank of an adapter on every linear layer. 0 tunes the layers themselves."""


class Scored(NamedTuple):
    """N scored tokens of B pairs."""

    logits: Tensor  # [N, V]
    states: Tensor  # [N, D]
    targets: Tensor  # [N]
    counts: list[int]  # [B]

    def nats(self) -> Tensor:
        """[B]"""
        return torch.stack([part.sum() for part in token_nats(self.logits, self.targets).split(self.counts)])


class PairGenerator[Own: Settings](TextGenerator[Own]):
    """A causal model reads `E prompt E text E`. An encoder-decoder reads the prompt and writes the text."""

    separator = "\n"
    prompted = True  # otherwise it learns from texts alone, and a prompt is a text's opening

    def __init__(self, backbone: str, tuning: Tuning, generation: Own, evaluation: Evaluation) -> None:
        super().__init__(backbone, generation, evaluation)
        self.tuning = tuning
        self.model = trainable(self.backbone, tuning.lora_rank, tuning.dropout).train()
        self.backbone.centre_head(self.model)
        self.end = self.backbone.tokenizer.eos_token_id

    @property
    def table(self) -> Tensor:
        return self.model.get_input_embeddings().weight

    @derived
    def tuned(self) -> LocalBackbone:
        return Snapshot(self.backbone, self.model)

    def opening(self, prompt: Sequence[int]) -> list[int]:
        """What the model reads before it writes."""
        if self.backbone.config.is_encoder_decoder:
            return [*prompt, self.end]
        return [self.backbone.start_id, *prompt, *[self.end] * self.prompted]

    def check_settings(self, settings: Own) -> None:
        if settings.chat:
            raise UserError(f"A {self.method} was tuned on plain prompts. Leave out --chat.")

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        if not isinstance(prompt.content, str):
            raise UserError(f"a {self.method} takes a plain prompt, not messages. Give a text.")
        check_unicode(prompt.content + (prompt.control or ""))
        return self.backbone.plain_ids([prompt.content])[0]

    def encode(self, prompt: Prompt, settings: Own, strength: float) -> list[int]:
        return self.opening(self.backbone.fit(self.prompt_ids(prompt), settings, reserved=len(self.opening([]))))

    def route(self, row: Row) -> None:
        row.model = self.tuned
