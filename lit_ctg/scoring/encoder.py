"""A model's hidden states for whole texts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lit_ctg.models.hardware import inference
from lit_ctg.models.pretrained import Pretrained, by_length
from lit_ctg.scoring.classifier import BATCH_TOKENS


class TextEncoder(Pretrained):
    may_lack = ("pooler",)

    def states(
        self, texts: Sequence[str], layer: int = -1, reduce: Callable[[Tensor], Tensor] = torch.clone
    ) -> list[Tensor]:
        """Each text's states [L, D], reduced. A text beyond the context is cut at its end."""
        ids = self.tokenizer(list(texts), truncation=True, max_length=self.window)["input_ids"]
        found: dict[int, Tensor] = {}
        for batch in by_length(list(map(len, ids)), BATCH_TOKENS, BATCH_TOKENS):
            padded, is_real = self.pad([ids[index] for index in batch])
            with inference():
                output = self.model(input_ids=padded, attention_mask=is_real, output_hidden_states=[layer])
            for index, states in zip(batch, output.hidden_states[layer], strict=True):
                found[index] = reduce(states[: len(ids[index])].float().cpu())
        return [found[index] for index in range(len(ids))]

    def embed(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors [N, D], by the mean over tokens that sentence-transformers models are trained with."""
        return torch.nn.functional.normalize(torch.stack(self.states(texts, reduce=lambda states: states.mean(dim=0))))
