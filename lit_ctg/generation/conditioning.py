"""Conditioning a stock causal model through its inputs and its cache. B rows, S slots."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.cache import buffered_cache
from lit_ctg.generation.rows import Row
from lit_ctg.generation.steppers import CausalStepper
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

    def select(self, index: Tensor | list[int]) -> "Conditioning":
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


class ConditionedStepper(CausalStepper):
    """The conditioning is computed once for each row, and its slots are stored in the cache once."""

    def __init__(
        self, backbone: LocalBackbone, condition: Callable[[Sequence[Row]], Conditioning], layers: Sequence[int] = ()
    ) -> None:
        super().__init__(backbone, layers)
        self.condition = condition

    def start(self, rows: Sequence[Row]) -> Tensor:
        self.whole = self.condition(rows)
        scores = self.read([tuple(row.prompt_ids) for row in rows], max(row.settings.max_new_tokens for row in rows))
        self.conditioning = self.whole = self.whole._replace(slots=self.whole.slots[:, :0].clone())  # they are cached
        return scores

    def read_group(self, prompts: list[tuple[int, ...]], group: list[int], room: int) -> Tensor:
        self.conditioning = self.whole.select(group)
        ids, is_real = self.backbone.pad([prompts[at] for at in group], side="left")
        self.cache = self.conditioning.fill(buffered_cache(self.model.config, room), self.model.dtype)
        self.is_real = self.conditioning.mask(is_real)
        return self._advance(ids)

    def inputs(self, ids: Tensor) -> dict[str, Tensor]:
        return self.conditioning.inputs(self.model, ids, self.is_real)

    def keep(self, index: Tensor) -> None:
        super().keep(index)
        self.conditioning = self.conditioning.select(index)
