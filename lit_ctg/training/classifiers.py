"""Training a classifier to serve as a judge or a reward."""

from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn.functional import cross_entropy
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAccuracy, BinaryMatthewsCorrCoef

from lit_ctg.data.labelled import Labelled
from lit_ctg.models.tuned import save_stock
from lit_ctg.scoring.classifier import Classifier
from lit_ctg.training.module import BaseModule


class Encoder(Classifier):
    may_lack = ("classifier", "pooler", "score")


class TextClassifier(BaseModule):
    """Tells one label from the rest. At the end it is saved in RUN/model, as a stock Hugging Face model."""

    monitor, mode = "val/matthews", "max"
    watched = ("train/loss", "val/accuracy")
    reserved_tokens = 0
    exports = True
    role = "backbone"

    def __init__(self, label: str, backbone: str = "FacebookAI/roberta-base", learning_rate: float = 3e-5) -> None:
        """Configure the classifier.

        Args:
            label: The class to detect.
            backbone: The encoder to fine-tune.
            learning_rate: AdamW's peak rate.
        """
        super().__init__()
        self.save_hyperparameters()
        self.label, self.learning_rate = label, learning_rate
        self.reads_with = self.pretrained(self.role, Encoder, backbone)
        self.model = self.reads_with.load(id2label={0: f"not {label}", 1: label}).train()
        self.model.get_input_embeddings().requires_grad_(False)  # a third of the weights, and a small corpus moves few
        self.scores = MetricCollection({"accuracy": BinaryAccuracy(), "matthews": BinaryMatthewsCorrCoef()})

    def forward(self, batch: Labelled) -> Tensor:
        return self.model(input_ids=batch.ids, attention_mask=batch.is_real).logits.float()

    def training_step(self, batch: Labelled, batch_idx: int) -> Tensor:
        loss = cross_entropy(self(batch), batch.is_wanted.long())
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Labelled, batch_idx: int) -> None:
        if batch:
            self.scores.update(self(batch).argmax(dim=1), batch.is_wanted)

    def on_validation_epoch_end(self) -> None:
        self.log_scores(self.scores.compute())
        self.scores.reset()

    def configure_optimizers(self) -> Any:
        return self.adamw(self.learning_rate, weight_decay=0.01)

    def export(self, folder: Path) -> None:
        save_stock(self.model, self.reads_with.tokenizer, folder)


class RewardClassifier(TextClassifier):
    """A first stage whose model is a later stage's reward. Its classes are `wanted` and `other`, whatever the label."""

    role = "encoder"  # the run's backbone is another model

    def __init__(self, label: str, encoder: str = "distilbert/distilroberta-base", learning_rate: float = 5e-5) -> None:
        """Configure the classifier.

        Args:
            label: The class to aim at.
            encoder: The encoder to fine-tune.
            learning_rate: AdamW's peak rate.
        """
        super().__init__(label, encoder, learning_rate)
        self.save_hyperparameters()
        self.model.config.id2label, self.model.config.label2id = {0: "other", 1: "wanted"}, {"other": 0, "wanted": 1}
