"""What the baselines that learn from labelled texts share."""

from abc import abstractmethod
from typing import Any

from torch import Tensor, nn

from lit_ctg.data.labelled import Labelled
from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.backbone import LocalBackbone, Snapshot
from lit_ctg.generation.settings import Settings
from lit_ctg.training.controller import Controller
from lit_ctg.training.losses import continuation_nats


class Supervised(Controller):
    reserved_tokens = 1  # put before each text

    def __init__(
        self, backbone: str, label: str, learning_rate: float, generation: Settings, evaluation: Evaluation
    ) -> None:
        super().__init__(backbone, generation, evaluation.replace(label=evaluation.label or label))
        self.backbone.need_causal(type(self).__name__)
        self.label, self.learning_rate, self.reads_with = label, learning_rate, self.backbone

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

    def trainable_copy(self, name: str) -> Any:
        """A language model to fine-tune. Its token ids pass to and from the backbone, so they must mean the same."""
        model = self.pretrained("guide", LocalBackbone, name)
        model.need_causal(type(self).__name__)
        is_same_size = model.config.get_text_config().vocab_size == self.backbone.config.get_text_config().vocab_size
        if not is_same_size or model.tokenizer.get_vocab() != self.backbone.tokenizer.get_vocab():
            raise UserError(
                f"{name} and {self.backbone.name} have different vocabularies. Name a guide of the same family."
            )
        tuned = model.load().train()
        tuned.get_input_embeddings().requires_grad_(False)  # a third of GPT-2's weights, and a small corpus moves few
        return tuned

    def snapshot(self, model: nn.Module) -> LocalBackbone:
        """A tuned model as it is now, frozen and as fast as a backbone."""
        return Snapshot(self.needed["guide"], model)

    def text_nats(self, model: Any, prefixes: list[list[int]], ids: Tensor, is_real: Tensor) -> Tensor:
        """The summed negative log-likelihood of texts [B, L], each after its own prefix."""
        texts = [[*prefix, *row[real].tolist()] for prefix, row, real in zip(prefixes, ids, is_real, strict=True)]
        return continuation_nats(model, *self.backbone.pad(texts), list(map(len, prefixes))).sum()
