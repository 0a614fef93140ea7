"""Steppers for stock causal and encoder-decoder models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from lit_ctg.generation.cache import buffered_cache, encoder_decoder_cache, is_buffered
from lit_ctg.generation.rows import Row
from lit_ctg.models.abilities import decoder_start_id
from lit_ctg.models.hardware import widened
from lit_ctg.models.pretrained import main_stream, positions

if TYPE_CHECKING:
    from lit_ctg.generation.backbone import LocalBackbone

# A CPU reads prompts in groups: few tokens give its full speed, and a further pass costs about 100 tokens' time.
CPU_TOKENS, CPU_PADDING, CPU_CACHED = 768, 96, 8192


def distinct_prompts(rows: Sequence[Row]) -> tuple[list[tuple[int, ...]], list[int]]:
    """The different prompts, and which of them each row has."""
    prompts: dict[tuple[int, ...], int] = {}
    owners = [prompts.setdefault(tuple(row.prompt_ids), len(prompts)) for row in rows]
    return list(prompts), owners


def reading_groups(unread: Sequence[int], lengths: Sequence[int]) -> list[list[int]]:
    """Prompts with about as many `unread` tokens go together. Their whole `lengths` bound a group's cache."""
    groups: list[list[int]] = []
    for at in sorted(range(len(unread)), key=lambda at: -unread[at]):
        grown = [*groups[-1], at] if groups else [at]
        read, cached = (len(grown) * max(sizes[each] for each in grown) for sizes in (unread, lengths))
        is_tight = read - sum(unread[each] for each in grown) <= CPU_PADDING
        if groups and is_tight and read <= CPU_TOKENS and cached <= CPU_CACHED:
            groups[-1] = grown
        else:
            groups.append([at])
    return groups


def _joined(groups: list[Tensor]) -> Tensor:
    """The rows of tensors [B, L, ...], padded on the left with zeros."""
    return pad_sequence([row for group in groups for row in group], batch_first=True, padding_side="left")


class CausalStepper:
    """Left-padded and cached. It can also keep the states of some `layers`, side by side as F features."""

    cache: Any
    is_real: Tensor  # [B, L], over the cache
    hidden: Tensor  # [B, F], at each row's last token
    prompt_states: Tensor  # [B, at most prompt_window, F], at the prompt's last tokens; valid after `start`

    def __init__(
        self, backbone: LocalBackbone, layers: Sequence[int] = (), prompt_window: int = 1, batching: str | None = None
    ) -> None:
        self.backbone, self.batching = backbone, batching or backbone.batching
        self.model = backbone.model
        self.layers, self.prompt_window = list(layers), prompt_window

    def start(self, rows: Sequence[Row]) -> Tensor:
        # Samples and strengths of one prompt share its pass.
        prompts, owners = distinct_prompts(rows)
        scores = self.read(prompts, room=max(row.settings.max_new_tokens for row in rows))
        if len(prompts) == len(rows):
            return scores
        index = torch.tensor(owners, device=scores.device)
        CausalStepper.keep(self, index)
        if self.layers:
            self.prompt_states = self.prompt_states[index]
        return scores[index]

    def read(self, prompts: list[tuple[int, ...]], room: int) -> Tensor:
        """Fill the cache from the prompts, leaving room for so many more tokens."""
        cache, lengths = buffered_cache(self.model.config, room), list(map(len, prompts))
        groups = reading_groups(self.unread(prompts), lengths)
        if len(groups) == 1 or self.model.device.type != "cpu" or not is_buffered(cache):
            return self.read_group(prompts, list(range(len(prompts))), room)
        scores, masks, states = [], [], []
        for group in groups:
            scores.append(self.read_group(prompts, group, room=0))
            masks.append(self.is_real)
            states += [self.prompt_states] if self.layers else []
            width = self.is_real.shape[1] + max(lengths) - max(lengths[at] for at in group)
            for layer, part in zip(cache.layers, self.cache.layers, strict=True):
                layer.place((part.keys, part.values), group, len(prompts), width)
        order = torch.tensor([at for group in groups for at in group]).argsort()
        self.cache, self.is_real = cache, _joined(masks)[order]
        if self.layers:
            self.prompt_states = _joined(states)[order]
            self.hidden = self.prompt_states[:, -1]
        return torch.cat(scores)[order]

    def unread(self, prompts: list[tuple[int, ...]]) -> list[int]:
        """How many of each prompt's tokens must pass through the model."""
        return list(map(len, prompts))

    def read_group(self, prompts: list[tuple[int, ...]], group: list[int], room: int) -> Tensor:
        """Start afresh from some of the prompts, in one pass."""
        ids, self.is_real = self.backbone.pad([prompts[at] for at in group], side="left")  # [B, P]
        self.cache = buffered_cache(self.model.config, room)
        return self._advance(ids)

    def step(self, tokens: Tensor) -> Tensor:
        self.is_real = pad(self.is_real, (0, 1), value=True)
        return self._advance(tokens[:, None])

    def keep(self, index: Tensor) -> None:
        self.cache.reorder_cache(index)
        self.is_real = self.is_real[index]
        if self.layers:
            self.hidden = self.hidden[index]

    def states(self, output: Any, last: int) -> Tensor:
        """[B, last, F] from a forward pass."""
        return torch.cat([main_stream(output.hidden_states[layer])[:, -last:] for layer in self.layers], dim=-1)

    def inputs(self, ids: Tensor) -> dict[str, Tensor]:
        return {"input_ids": ids, "position_ids": positions(self.is_real)[:, -ids.shape[1] :]}

    def _advance(self, ids: Tensor) -> Tensor:
        is_masked = self.batching == "padded" or ids.shape == self.is_real.shape
        output = self.model(
            **self.inputs(ids),
            attention_mask=self.is_real if is_masked else None,
            cache=self.cache,
            use_cache=True,
            logits_to_keep=1,
            output_hidden_states=self.layers or False,
        )
        if self.layers:
            self.prompt_states = self.states(output, self.prompt_window)
            self.hidden = self.prompt_states[:, -1]
        return widened(output.logits[:, -1])


class Seq2SeqStepper:
    """Encodes the prompts once, then steps the decoder."""

    def __init__(self, backbone: LocalBackbone) -> None:
        self.backbone = backbone
        self.model = backbone.model

    def start(self, rows: Sequence[Row]) -> Tensor:
        self.encoded, self.is_real = self.encode(rows)
        room = max(row.settings.max_new_tokens for row in rows)
        self.cache = encoder_decoder_cache(room)
        return self.step(torch.full((len(rows),), decoder_start_id(self.model), device=self.encoded.device))

    def encode(self, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
        """States [B, P, D] and their mask. Samples of one prompt share its pass."""
        prompts, owners = distinct_prompts(rows)
        ids, is_real = self.backbone.pad(prompts)
        states = self.model.get_encoder()(input_ids=ids, attention_mask=is_real).last_hidden_state
        return states[owners], is_real[owners]

    def inputs(self, tokens: Tensor) -> dict[str, Tensor]:
        return {"decoder_input_ids": tokens[:, None]}

    def step(self, tokens: Tensor) -> Tensor:
        output = self.model(
            encoder_outputs=BaseModelOutput(last_hidden_state=self.encoded),
            attention_mask=self.is_real,
            **self.inputs(tokens),
            cache=self.cache,
            use_cache=True,
        )
        return widened(output.logits[:, -1])

    def keep(self, index: Tensor) -> None:
        self.cache.reorder_cache(index)
        self.encoded, self.is_real = self.encoded[index], self.is_real[index]
