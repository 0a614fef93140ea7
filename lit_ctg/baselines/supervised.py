"""What the baselines that learn from labelled texts share."""

from abc import abstractmethod
from typing import Any

from torch import Tensor

from lit_ctg.baselines.generators.labels import LabelGenerator
from lit_ctg.data.labelled import Labelled
from lit_ctg.models.likelihood import continuation_nats
from lit_ctg.training.controller import Controller


class Supervised(LabelGenerator[Any], Controller):
    @abstractmethod
    def loss(self, batch: Labelled) -> Tensor: ...

    def training_step(self, batch: Labelled, batch_idx: int) -> Tensor:
        loss = self.loss(batch)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def held_out_loss(self, batch: Labelled) -> tuple[Tensor, int]:
        return self.loss(batch), len(batch.ids)

    def configure_optimizers(self) -> Any:
        return self.adamw(self.learning_rate, weight_decay=0.01)

    def text_nats(self, model: Any, prefixes: list[list[int]], ids: Tensor, is_real: Tensor) -> Tensor:
        """The summed negative log-likelihood of texts [B, L], each after its own prefix."""
        texts = [[*prefix, *row[real].tolist()] for prefix, row, real in zip(prefixes, ids, is_real, strict=True)]
        return continuation_nats(model, *self.backbone.pad(texts), list(map(len, prefixes))).sum()
