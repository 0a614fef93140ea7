"""A padded batch's key-value cache, which is allocated ahead."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

MOST_ROOM = 256  # positions that are allocated ahead


class BufferedLayer(DynamicLayer):
    """Writes new positions into spare room. The stock layer copies the whole past at every step."""

    def __init__(self, room: int) -> None:
        super().__init__()
        self.room = min(room, MOST_ROOM)
        self.buffers: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        past, new = self.get_seq_length(), (key_states, value_states)  # [B, heads, L, head size]
        end = past + key_states.shape[2]
        if not self.buffers or end > self.buffers[0].shape[2]:
            grown = [part.new_empty(*part.shape[:2], end + self.room, part.shape[3]) for part in new]
            for buffer, old in zip(grown, self.buffers, strict=False):
                buffer[:, :, :past] = old[:, :, :past]
            self.buffers = grown
        for buffer, part in zip(self.buffers, new, strict=True):
            buffer[:, :, past:end] = part
            if not past:  # padding attends to nothing, which eager attention in float64 turns into NaN
                buffer[:, :, :end].nan_to_num_()
        return self._expose(end)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if not self.buffers:
            return
        count, length = len(beam_idx), self.get_seq_length()
        if count > len(self.buffers[0]) or not beam_idx.is_cpu:  # finding the rows that move would wait for a GPU
            self.buffers = [buffer[beam_idx] for buffer in self.buffers]
        else:  # copy only the rows that move
            moved = (beam_idx != torch.arange(count, device=beam_idx.device)).nonzero()[:, 0]
            for buffer in self.buffers:
                buffer[moved, :, :length] = buffer[beam_idx[moved], :, :length]
            self.buffers = [buffer[:count] for buffer in self.buffers]
        self._expose(length)

    def _expose(self, length: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (buffer[:, :, :length] for buffer in self.buffers)
        return self.keys, self.values


def buffered_cache(config: Any, new_tokens: int) -> Any:
    """Sliding layers keep their whole past too. The mask applies their window."""
    cache = DynamicCache(config=config)
    cache.layers = [
        BufferedLayer(new_tokens) if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) else layer
        for layer in cache.layers
    ]
    return cache


def encoder_decoder_cache(new_tokens: int) -> Any:
    """Its layers are made as they are used, since a T5's config gives its encoder's depth."""
    own, crossing = DynamicCache(), DynamicCache()
    for cache, room in ((own, new_tokens), (crossing, 0)):
        cache.layer_class_to_replicate = partial(BufferedLayer, room)  # type: ignore[assignment]
    return EncoderDecoderCache(own, crossing)
