"""The stages that train quality control's two networks."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.methods.lingconv.data import Example
from lit_ctg.methods.lingconv.extractor import Extractor
from lit_ctg.methods.lingconv.networks import FLAN_T5, Discriminator, SemanticModule
from lit_ctg.methods.lingconv.options import Extraction
from lit_ctg.methods.lingconv.scale import Scale
from lit_ctg.training.module import LossModule


class Checker(LossModule):
    def __init__(
        self,
        backbone: str = FLAN_T5,
        extraction: Extraction = Extraction(),
        checker_layers: int | None = 3,
        learning_rate: float = 1e-3,
    ) -> None:
        """Configure the stage.

        Args:
            backbone: The generator's T5 model, whose encoder is tuned.
            extraction: The extractor's word lists.
            checker_layers: How many of the encoder's layers to keep. None is all.
            learning_rate: AdamW's peak rate.
        """
        super().__init__()
        self.save_hyperparameters()
        self.backbone, self.extraction = self.pretrained("backbone", LocalBackbone, backbone), extraction
        self.learning_rate = learning_rate
        self.build(checker_layers)

    @abstractmethod
    def build(self, layers: int | None) -> None: ...

    @cached_property
    def extractor(self) -> Extractor:
        return Extractor(self.extraction)

    def configure_optimizers(self) -> Any:
        head = next(child for child in self.children() if hasattr(child, "head")).head
        return self.adamw(self.learning_rate, 0.01, rates={head: 10 * self.learning_rate})  # type: ignore[dict-item]


class DiscriminatorTraining(Checker):
    def build(self, layers: int | None) -> None:
        self.discriminator, self.scale = Discriminator(self.backbone, layers), Scale()

    def on_fit_start(self) -> None:
        self.scale.fit(*self.trainer.datamodule.training_attributes())  # type: ignore[attr-defined]

    def losses(self, batch: list[Example]) -> dict[str, Tensor]:
        found = self.discriminator([[*example.text, self.discriminator.end] for example in batch])
        return {"loss": mse_loss(found, self.scale(found.new_tensor(np.stack([example.aim for example in batch]))))}


class SemanticTraining(Checker):
    """Each paraphrase is ranked above its neighbour's in the batch, and above one that turns into that half way."""

    def build(self, layers: int | None) -> None:
        self.semantic = SemanticModule(self.backbone, layers)

    def losses(self, batch: list[Example]) -> dict[str, Tensor]:
        texts = [example.text for example in batch]
        others = [*texts[1:], texts[0] if len(texts) > 1 else texts[0][::-1]]
        spliced = [
            [*text[: len(text) // 2], *other[len(other) // 2 :]] for text, other in zip(texts, others, strict=True)
        ]
        logits = (
            self.semantic.log_odds([example.prompt for example in batch] * 3, texts + others + spliced).view(3, -1).T
        )
        is_true = torch.zeros_like(logits).index_fill_(1, logits.new_zeros(1, dtype=torch.long), 1)
        # Ranking ignores a shift of all logits, which would leave the threshold of 0.9 with no meaning.
        calibration = binary_cross_entropy_with_logits(logits, is_true, pos_weight=logits.new_tensor(2))
        return {
            "loss": cross_entropy(logits, is_true) + calibration,
            "accuracy": (logits.argmax(dim=1) == 0).float().mean(),
        }
