"""A masked language model of the RoBERTa family. B rows, L positions, C positions that are asked for, V tokens."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

from lit_ctg.errors import UserError
from lit_ctg.models.hardware import inference, widened
from lit_ctg.models.pretrained import Pretrained, by_length

FAMILY = ("roberta", "xlm-roberta", "camembert")
BATCH_TOKENS = 4096


class _OnlyAt(nn.Module):
    """A last layer that makes queries, and runs its feed-forward part, only where `wanted` [B, C] points."""

    def __init__(self, layer: Any, wanted: Tensor, is_real: Tensor) -> None:
        super().__init__()
        self.layer, self.wanted, self.is_real = layer, wanted, is_real

    def forward(self, states: Tensor, *_: Any, **__: Any) -> Tensor:
        attention = self.layer.attention.self
        chosen = states.take_along_dim(self.wanted[..., None], dim=1)
        parts = (attention.query(chosen), attention.key(states), attention.value(states))
        heads = [widened(part).unflatten(2, (attention.num_attention_heads, -1)).transpose(1, 2) for part in parts]
        dropout = attention.dropout.p if attention.training else 0.0
        with torch.autocast("cpu", enabled=False):
            mixed = scaled_dot_product_attention(heads[0], heads[1], heads[2], self.is_real[:, None, None], dropout)
        mixed = mixed.transpose(1, 2).flatten(2).to(chosen.dtype).contiguous()
        return self.layer.feed_forward_chunk(self.layer.attention.output(mixed, chosen))


def features_at(model: Any, ids: Tensor, is_real: Tensor, wanted: Tensor) -> Tensor:
    """[B, C, D]: what the output layer reads, at the positions in `wanted` [B, C]."""
    layers = model.base_model.encoder.layer
    last = layers[-1]
    layers[-1] = _OnlyAt(last, wanted, is_real)
    try:
        states = model.base_model(input_ids=ids, attention_mask=is_real)[0]
    finally:
        layers[-1] = last
    return model.lm_head.layer_norm(gelu(model.lm_head.dense(states)))


def where(is_wanted: Tensor) -> tuple[Tensor, Tensor]:
    """A mask [B, L] as positions [B, C], and which of those are not padding."""
    positions = (~is_wanted).byte().argsort(dim=1, stable=True)[:, : max(1, int(is_wanted.sum(dim=1).max()))]
    return positions, is_wanted.gather(1, positions)


def logits_at(model: Any, ids: Tensor, is_real: Tensor, is_wanted: Tensor) -> Tensor:
    """[wanted positions, V], in the order of `ids[is_wanted]`."""
    positions, is_used = where(is_wanted)
    return model.lm_head.decoder(features_at(model, ids, is_real, positions)[is_used])


class Pieces(NamedTuple):
    """A text as tokens. The texts join to it exactly; a token that ends inside a character has an empty one."""

    ids: list[int]
    texts: list[str]


class MaskedModel(Pretrained):
    auto_class = transformers.AutoModelForMaskedLM

    def check_family(self) -> None:
        if self.config.model_type not in FAMILY:
            raise UserError(f"{self.name} is a {self.config.model_type}. Name a masked model of the RoBERTa family.")

    @cached_property
    def spellings(self) -> list[str | None]:
        """Each token's text. None for one that must never be written: special, filler, or part of a character."""
        texts = self.token_texts(range(self.config.vocab_size))
        is_text = (text.replace("\n", " ").isprintable() and "\ufffd" not in text for text in texts)
        return [
            text if text and ok and "madeupword" not in text and "<|" not in text else None
            for text, ok in zip(texts, is_text, strict=True)
        ]

    @cached_property
    def is_banned(self) -> Tensor:
        return torch.tensor([text is None for text in self.spellings])

    def split(self, text: str) -> Pieces:
        """A user's or a model's "<mask>" stays text."""
        if text.endswith("\n") and (longer := self.split(f"{text}A")).texts[-1] == "A":
            return Pieces(longer.ids[:-1], longer.texts[:-1])  # line breaks at the very end would merge
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, split_special_tokens=True, verbose=False
        )
        if not encoded["input_ids"]:
            return Pieces([], [])
        starts, ends = zip(*encoded["offset_mapping"], strict=True)
        cuts = [0]
        for end, following in zip(ends, starts[1:], strict=False):
            cuts.append(max(cuts[-1], min(end, following)))
        return Pieces(encoded["input_ids"], [text[at:to] for at, to in zip(cuts, [*cuts[1:], len(text)], strict=True)])

    def wrap(self, ids: Sequence[int]) -> list[int]:
        return [self.tokenizer.cls_token_id, *ids, self.tokenizer.sep_token_id]

    def own_logits(self, texts: Sequence[Sequence[int]], positions: Sequence[int]) -> Tensor:
        """[N]: the raw logit of each text's token at its position, with that position alone masked.

        Texts that differ only there share a pass, and no logits are made for the rest of the vocabulary.
        """
        masked: dict[tuple[tuple[int, ...], int], int] = {}
        mask = self.tokenizer.mask_token_id
        owners = [
            masked.setdefault(((*ids[:at], mask, *ids[at + 1 :]), at), len(masked))
            for ids, at in zip(texts, positions, strict=True)
        ]
        inputs, device = list(masked), self.placement.device
        with inference():
            head = self.model.lm_head.decoder
            features = torch.empty(len(inputs), self.config.hidden_size, dtype=self.placement.dtype, device=device)
            for batch in by_length([len(ids) for ids, _ in inputs], BATCH_TOKENS, BATCH_TOKENS):
                wanted = torch.tensor([[inputs[index][1]] for index in batch], device=device)
                padded = self.pad([inputs[index][0] for index in batch])
                features[batch] = features_at(self.model, *padded, wanted)[:, 0]
            tokens = [ids[at] for ids, at in zip(texts, positions, strict=True)]
            return (widened(features[owners]) * widened(head.weight[tokens])).sum(dim=1) + head.bias[tokens]
