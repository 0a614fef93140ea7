"""Labelled texts, tokenised for the module that trains on them."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lit_ctg.data.corpus import Column
from lit_ctg.data.filters import as_label
from lit_ctg.data.loaders import EvaluationBatches, TrainingBatches
from lit_ctg.data.module import CorpusData
from lit_ctg.errors import UserError
from lit_ctg.models.pretrained import Pretrained


class Labelled(NamedTuple):
    ids: Tensor  # [B, L], padded on the right
    is_real: Tensor  # [B, L]
    is_wanted: Tensor  # [B]: whether the text has the module's label


class LabelledTexts(CorpusData):
    """The module gives `label`, the class that it aims at, and `reads_with`, the model whose tokenizer to use."""

    def __init__(self, max_tokens: int = 64, eval_texts: int = 256, **data: Any) -> None:
        """Configure the data.

        Args:
            max_tokens: Only so many tokens from the start of each text are trained on.
            eval_texts: The most texts for the validation loss.
        """
        super().__init__(**data)
        if max_tokens < 2 or eval_texts < 1:
            raise UserError("data.max_tokens must be 2 or more, and data.eval_texts 1 or more.")
        self.max_tokens, self.eval_texts = max_tokens, eval_texts

    def needs(self) -> list[str]:
        return ["text", "label"]

    @cached_property
    def labels(self) -> Column:
        return self.corpus.derive("label", pa.string(), lambda rows: [row["label"] for row in rows])

    def check(self, module: Any) -> str:
        identity = super().check(module)
        counts = Counter(self.labels.values()[self.corpus.split("train")])
        if as_label(module.label) not in counts or len(counts) < 2:
            found = ", ".join(name for name, _ in counts.most_common(10))
            raise UserError(
                f"Training needs texts with the label {module.label} and without it. "
                f"The labels are: {found}. Set model.label."
            )
        if self.max_tokens + module.reserved_tokens > module.reads_with.context:
            raise UserError(f"data.max_tokens exceeds the context of {module.reads_with.name}. Lower it.")
        return identity

    @property
    def module(self) -> Any:
        assert self.trainer is not None
        return self.trainer.lightning_module

    @cached_property
    def tokens(self) -> Column:
        return self.corpus.tokens("text", self.module.reads_with.tokenizer, self.max_tokens)

    def gather(self, rows: Sequence[int] | Any) -> Labelled | list[Any]:
        if not len(rows):
            return []
        model: Pretrained = self.module.reads_with
        is_wanted = torch.tensor([self.labels[row] == as_label(self.module.label) for row in rows])
        return Labelled(*model.pad([self.tokens[row] for row in rows]), is_wanted)

    def train_dataloader(self) -> TrainingBatches[Any]:
        rows = self.corpus.split("train")
        return TrainingBatches(rows, self.gather, self.batch_size, self.seed, self.tokens.lengths()[rows])

    def held_out(self, split: str) -> EvaluationBatches[Any]:
        rows = np.random.default_rng(0).permutation(self.corpus.split(split))[: self.eval_texts]
        return EvaluationBatches(rows.tolist(), self.gather, self.batch_size)


class ClassifierTexts(LabelledTexts):
    """For a module that writes no text, and so takes no prompts."""

    def val_dataloader(self) -> Any:
        return self.held_out("validation")

    def test_dataloader(self) -> Any:
        return self.held_out("test")
