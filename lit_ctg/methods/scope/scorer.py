"""ScoPE's first stage: a masked language model, tuned on the target corpus."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchmetrics import MeanMetric

from lit_ctg.methods.scope.data import Chunks
from lit_ctg.models.hardware import Placement
from lit_ctg.models.likelihood import token_nats
from lit_ctg.models.tuned import as_stock, save_stock, trainable
from lit_ctg.scoring.masked import MaskedModel, logits_at
from lit_ctg.training.module import BaseModule

ROBERTA_ADAM = {"betas": (0.9, 0.98), "eps": 1e-6, "weight_decay": 0.01, "warm_up": 0.1}


class ScopeScorer(BaseModule):
    """At the end it is saved as a stock Hugging Face model, for the editor's stage to read."""

    exports = True

    def __init__(
        self, editor: str = "distilbert/distilroberta-base", label: str | None = None, learning_rate: float = 1e-4
    ) -> None:
        """Configure the scorer.

        Args:
            editor: The masked language model that both the scorer and the editor start from.
            label: The label of the target texts. By default every text is one.
            learning_rate: AdamW's peak rate.
        """
        super().__init__()
        self.save_hyperparameters()
        self.label, self.learning_rate = label, learning_rate
        self.reads_with = self.pretrained("editor", MaskedModel, editor)
        self.reads_with.check_family()
        self.model = trainable(self.reads_with).train()
        self.validation_loss = MeanMetric()

    def nats(self, batch: Chunks, generator: torch.Generator | None = None) -> Tensor:
        """At 15% of the tokens. Of those, 80% are masked, 10% made random and 10% left."""
        lots, kinds, random = torch.rand(3, *batch.ids.shape, generator=generator).to(batch.ids.device)
        lots[:, 0] = lots[:, -1] = 1  # <s> and </s>
        is_chosen = (lots < 0.15) | (lots == lots.min())
        ids = batch.ids.where(~is_chosen | (kinds > 0.9), (random * self.model.config.vocab_size).long())
        ids = ids.masked_fill(is_chosen & (kinds < 0.8), self.reads_with.tokenizer.mask_token_id)
        return token_nats(logits_at(self.model, ids, batch.is_real, is_chosen), batch.ids[is_chosen])

    def training_step(self, batch: Chunks, batch_idx: int) -> Tensor:
        loss = self.nats(batch).mean()
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Chunks, batch_idx: int) -> None:
        if batch:
            self.validation_loss.update(self.nats(batch, torch.Generator().manual_seed(batch_idx)))

    def on_validation_epoch_end(self) -> None:
        self.log_scores({"loss": self.validation_loss.compute()})
        self.validation_loss.reset()

    def configure_optimizers(self) -> Any:
        return self.adamw(self.learning_rate, **ROBERTA_ADAM)  # type: ignore[arg-type]

    def export(self, folder: Path) -> None:
        stock = MaskedModel(self.reads_with.name, self.reads_with.revision, Placement()).load()
        save_stock(as_stock(stock, self.model), self.reads_with.tokenizer, folder)
