"""A model's hidden states for whole texts."""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from lit_ctg.models.hardware import inference
from lit_ctg.models.pretrained import Pretrained, by_length
from lit_ctg.scoring.classifier import BATCH_TOKENS

TEXTS_AT_ONCE = 256  # token states are large


class TextEncoder(Pretrained):
    may_lack = ("pooler",)

    def states(
        self, texts: Sequence[str], layer: int = -1, reduce: Callable[[Tensor], Tensor] = torch.clone
    ) -> list[Tensor]:
        """Each text's states [L, D], reduced. A text beyond the context is read in consecutive windows."""
        found: list[Tensor] = []
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            found += map(reduce, self._states(list(texts[start : start + TEXTS_AT_ONCE]), layer))
        return found

    def _states(self, texts: list[str], layer: int) -> list[Tensor]:
        windows = self.tokenizer(texts, truncation=True, max_length=self.window, return_overflowing_tokens=True)
        ids, found = windows["input_ids"], dict[int, Tensor]()
        for batch in by_length(list(map(len, ids)), BATCH_TOKENS, BATCH_TOKENS):
            padded, is_real = self.pad([ids[index] for index in batch])
            with inference():
                output = self.model(input_ids=padded, attention_mask=is_real, output_hidden_states=[layer])
            for index, states in zip(batch, output.hidden_states[layer], strict=True):
                found[index] = states[: len(ids[index])].float().cpu()
        owners = groupby(range(len(ids)), windows["overflow_to_sample_mapping"].__getitem__)
        return [torch.cat([found[index] for index in own]) for _, own in owners]

    def embed(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors [N, D], by the mean over tokens that sentence-transformers models are trained with."""
        return torch.nn.functional.normalize(torch.stack(self.states(texts, reduce=lambda states: states.mean(dim=0))))
