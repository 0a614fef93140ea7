"""The base of the baselines that steer to a class of labelled texts."""

from typing import Any

from torch import nn

from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.backbone import LocalBackbone, Snapshot
from lit_ctg.generation.generator import TextGenerator
from lit_ctg.generation.settings import Settings


class LabelGenerator[Own: Settings](TextGenerator[Own]):
    reserved_tokens = 1  # put before each text

    def __init__(
        self, backbone: str, label: str, learning_rate: float, generation: Own, evaluation: Evaluation
    ) -> None:
        super().__init__(backbone, generation, evaluation.replace(label=evaluation.label or label))
        self.backbone.need_causal(self.method)
        self.label, self.learning_rate, self.reads_with = label, learning_rate, self.backbone

    def trainable_copy(self, name: str) -> Any:
        """A language model to fine-tune. Its token ids pass to and from the backbone, so they must mean the same."""
        model = self.pretrained("guide", LocalBackbone, name)
        model.need_causal(self.method)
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
