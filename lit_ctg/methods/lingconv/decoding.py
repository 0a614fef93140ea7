"""Writing one sentence towards its target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_ctg.engine.batches import Seq2SeqBatch
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.rows import Row
from lit_ctg.methods.lingconv.extractor import Vectors
from lit_ctg.methods.lingconv.faithfulness import Facts
from lit_ctg.methods.lingconv.networks import Injector
from lit_ctg.methods.lingconv.scale import Scale
from lit_ctg.methods.lingconv.settings import ParaphraseSettings


@dataclass(eq=False)
class Sentence:
    """A part of a row's text, from its source to its paraphrase."""

    row: Row
    span: tuple[int, int]  # in the row's prompt
    source: str
    ids: list[int]
    unchanged: str | None = None  # why it has no paraphrase
    own: Vectors = field(init=False)
    facts: Facts = field(init=False)
    target: Vectors = field(init=False)
    corrections: list[str] = field(default_factory=list)
    text: str = ""
    trace: list[dict[str, Any]] = field(default_factory=list)
    taken: list[str] = field(default_factory=list)  # the paraphrases of it that earlier samples have

    @property
    def settings(self) -> ParaphraseSettings:
        return cast(ParaphraseSettings, self.row.settings)


@dataclass(eq=False)
class Draft(Row):
    sentence: Any = None
    aim: Any = None  # raw attributes
    embedded: Tensor | None = None  # [P, D], in place of the source's own embeddings

    def __post_init__(self) -> None:
        super().__post_init__()
        self.control = self.aim


class AimedBatch(Seq2SeqBatch):
    def __init__(
        self, tuned: LocalBackbone, injector: Injector, scale: Scale, embed_source: Callable[[Draft], Tensor]
    ) -> None:
        super().__init__(tuned)
        self.injector, self.scale, self.embed_source, self.position = injector, scale, embed_source, 0

    def encode(self, requests: Sequence[Draft]) -> tuple[Tensor, Tensor]:
        self.aims, self.own = aims_and_own(self.scale, requests)
        self.written = self.aims.new_zeros(len(requests), 1, self.injector.counts.shape[1])
        if self.injector.injection != "prefix" and all(draft.embedded is None for draft in requests):
            return super().encode(requests)
        embedded, is_real = padded(
            [self.embed_source(draft) if draft.embedded is None else draft.embedded for draft in requests]
        )
        encoder = self.model.get_encoder()
        return encoder(inputs_embeds=embedded.to(self.model.dtype), attention_mask=is_real).last_hidden_state, is_real

    def inputs(self, tokens: Tensor) -> dict[str, Tensor]:
        embedded = self.model.get_input_embeddings()(tokens[:, None])
        self.written += self.injector.counts[tokens[:, None]]
        added = self.injector(self.aims, self.own, self.written, self.position, self.scale)
        self.position += 1
        return {"decoder_inputs_embeds": (embedded + added).to(embedded)}

    def keep(self, index: Tensor) -> None:
        super().keep(index)
        self.aims, self.own, self.written = self.aims[index], self.own[index], self.written[index]


def aims_and_own(scale: Scale, drafts: Sequence[Draft]) -> tuple[Tensor, Tensor]:
    """The raw attributes [B, 40] that the drafts aim at, and those of their sources."""
    aims, own = [draft.aim for draft in drafts], [draft.sentence.own for draft in drafts]
    return scale.mean.new_tensor(np.stack(aims)), scale.mean.new_tensor(np.stack(own))


def padded(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    """[B, P, D] and its mask."""
    is_real = [row.new_ones(len(row)).bool() for row in rows]
    return pad_sequence(rows, batch_first=True), pad_sequence(is_real, batch_first=True)
