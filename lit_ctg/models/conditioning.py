"""Conditioning a stock causal model through its inputs and its cache. B rows, S slots."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_ctg.models.pretrained import positions


class Conditioning(NamedTuple):
    added: Tensor  # [B, D], added to every token's embedding
    slots: Tensor  # [B, S, layers, 2, heads, head size]: keys and values that every token sees. They have no position
    has_slot: Tensor  # [B, S]

    def fill(self, cache: Any, dtype: torch.dtype) -> Any:
        if self.has_slot.shape[1]:
            for layer, (keys, values) in enumerate(self.slots.to(dtype).permute(2, 3, 0, 4, 1, 5)):
                cache.update(keys, values, layer)
        return cache

    def select(self, index: Tensor | list[int]) -> Conditioning:
        return Conditioning(*(part[index] for part in self))

    def mask(self, is_real: Tensor) -> Tensor:
        return torch.cat([self.has_slot, is_real], dim=1)

    def inputs(self, model: Any, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """For the last tokens `ids` under a mask that has the slots before them."""
        embedded = model.get_input_embeddings()(ids)
        places = positions(mask)[:, -ids.shape[1] :] - self.has_slot.sum(dim=1, keepdim=True)
        return {"inputs_embeds": embedded + self.added[:, None].to(embedded), "position_ids": places.clamp(min=0)}


def slot_shape(config: Any) -> tuple[int, int, int, int]:
    """Layers, 2, heads and head size."""
    config = config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_hidden_layers, 2, heads, size
