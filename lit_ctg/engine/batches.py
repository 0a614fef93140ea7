"""Padded batches of stock causal and encoder-decoder models. B rows, P prompt tokens, L tokens so far."""

from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.modeling_outputs import BaseModelOutput

from lit_ctg.engine.cache import buffered_cache, encoder_decoder_cache
from lit_ctg.engine.requests import Output, Request
from lit_ctg.engine.runner import hidden_of, side_by_side
from lit_ctg.models.abilities import decoder_start_id
from lit_ctg.models.conditioning import Conditioning
from lit_ctg.models.hardware import upload, widened
from lit_ctg.models.language import LanguageModel
from lit_ctg.models.pretrained import positions


def _room(requests: Sequence[Request]) -> int:
    return max(request.settings.max_new_tokens for request in requests)


class CausalBatch:
    """Padded on the left. A recurrent model takes the padding's mask with its prompts alone."""

    def __init__(self, backbone: LanguageModel, is_recurrent: bool = False) -> None:
        self.backbone, self.model, self.is_recurrent = backbone, backbone.model, is_recurrent

    def start(self, requests: Sequence[Request], layers: Sequence[int], window: int) -> Output:
        ids, self.is_real = self.backbone.pad([request.prompt_ids for request in requests], side="left")
        self.cache = buffered_cache(self.model.config, _room(requests))
        self.begin(requests)
        return self.advance(ids, layers, window)

    def begin(self, requests: Sequence[Any]) -> None:
        """Before the prompts are read."""

    def step(self, tokens: Tensor, layers: Sequence[int]) -> Output:
        self.is_real = pad(self.is_real, (0, 1), value=True)
        return self.advance(tokens[:, None], layers, 1)

    def keep(self, index: Tensor) -> None:
        self.cache.reorder_cache(index)
        self.is_real = self.is_real[index]

    def look_ahead(self, rows: list[int], candidates: Tensor, layers: Sequence[int]) -> Tensor:
        """In a copy that has each of the rows once for each candidate."""
        trial = copy(self)
        trial.cache = deepcopy(self.cache)
        trial.keep(upload([rows], candidates.device)[0].repeat_interleave(candidates.shape[1]))
        return side_by_side(trial.step(candidates.flatten(), layers).hidden, layers).view(*candidates.shape, -1)

    def inputs(self, ids: Tensor) -> dict[str, Tensor]:
        return {"input_ids": ids, "position_ids": positions(self.is_real)[:, -ids.shape[1] :]}

    def advance(self, ids: Tensor, layers: Sequence[int], window: int) -> Output:
        output = self.model(
            **self.inputs(ids),
            attention_mask=None if self.is_recurrent and ids.shape != self.is_real.shape else self.is_real,
            cache=self.cache,
            use_cache=True,
            logits_to_keep=1,
            output_hidden_states=list(layers) or False,
        )
        return Output(widened(output.logits[:, -1]), hidden_of(output, layers, window))


class ConditionedBatch(CausalBatch):
    """The conditioning is computed once for each row, and its slots are stored in the cache once."""

    def __init__(self, backbone: LanguageModel, condition: Callable[[Sequence[Any]], Conditioning]) -> None:
        super().__init__(backbone)
        self.condition = condition

    def begin(self, requests: Sequence[Any]) -> None:
        whole = self.condition(requests)
        whole.fill(self.cache, self.model.dtype)
        self.is_real, self.conditioning = whole.mask(self.is_real), whole._replace(slots=whole.slots[:, :0].clone())

    def inputs(self, ids: Tensor) -> dict[str, Tensor]:
        return self.conditioning.inputs(self.model, ids, self.is_real)

    def keep(self, index: Tensor) -> None:
        super().keep(index)
        self.conditioning = self.conditioning.select(index)


class Seq2SeqBatch:
    """Encodes the prompts once, then steps the decoder."""

    def __init__(self, backbone: LanguageModel) -> None:
        self.backbone, self.model = backbone, backbone.model

    def start(self, requests: Sequence[Request], layers: Sequence[int], window: int) -> Output:
        self.encoded, self.is_real = self.encode(requests)
        self.cache = encoder_decoder_cache(_room(requests))
        return self.step(torch.full((len(requests),), decoder_start_id(self.model), device=self.encoded.device), ())

    def encode(self, requests: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """States [B, P, D] and their mask. Samples of one prompt share its pass."""
        prompts: dict[tuple[int, ...], int] = {}
        owners = [prompts.setdefault(tuple(request.prompt_ids), len(prompts)) for request in requests]
        ids, is_real = self.backbone.pad(list(prompts))
        states = self.model.get_encoder()(input_ids=ids, attention_mask=is_real).last_hidden_state
        return states[owners], is_real[owners]

    def inputs(self, tokens: Tensor) -> dict[str, Tensor]:
        return {"decoder_input_ids": tokens[:, None]}

    def step(self, tokens: Tensor, layers: Sequence[int]) -> Output:
        output = self.model(
            encoder_outputs=BaseModelOutput(last_hidden_state=self.encoded),
            attention_mask=self.is_real,
            **self.inputs(tokens),
            cache=self.cache,
            use_cache=True,
        )
        return Output(widened(output.logits[:, -1]), {})

    def keep(self, index: Tensor) -> None:
        self.cache.reorder_cache(index)
        self.encoded, self.is_real = self.encoded[index], self.is_real[index]
