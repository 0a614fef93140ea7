"""Writing one sentence towards its target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_ctg.generation.rows import Row
from lit_ctg.generation.steppers import Seq2SeqStepper
from lit_ctg.methods.lingconv.extractor import Vectors
from lit_ctg.methods.lingconv.faithfulness import Facts

if TYPE_CHECKING:
    from lit_ctg.methods.lingconv.module import LingConv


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
    def settings(self) -> Any:
        return self.row.settings


@dataclass(eq=False)
class Draft(Row):
    sentence: Any = None
    aim: Any = None  # raw attributes
    embedded: Tensor | None = None  # [P, D], in place of the source's own embeddings


class AimedStepper(Seq2SeqStepper):
    def __init__(self, module: LingConv) -> None:
        super().__init__(module.tuned)
        self.module, self.position = module, 0

    def encode(self, rows: Sequence[Any]) -> tuple[Tensor, Tensor]:
        self.aims, self.own = aims_and_own(self.module, rows)
        self.written = self.aims.new_zeros(len(rows), 1, self.module.injector.counts.shape[1])
        if rows[0].embedded is None and self.module.injector.injection != "prefix":
            return super().encode(rows)
        embedded, is_real = padded(
            [self.module.embed_source(row) if row.embedded is None else row.embedded for row in rows]
        )
        encoder = self.model.get_encoder()
        return encoder(inputs_embeds=embedded.to(self.model.dtype), attention_mask=is_real).last_hidden_state, is_real

    def inputs(self, tokens: Tensor) -> dict[str, Tensor]:
        module, embedded = self.module, self.model.get_input_embeddings()(tokens[:, None])
        self.written += module.injector.counts[tokens[:, None]]
        added = module.injector(self.aims, self.own, self.written, self.position, module.scale)
        self.position += 1
        return {"decoder_inputs_embeds": (embedded + added).to(embedded)}

    def keep(self, index: Tensor) -> None:
        super().keep(index)
        self.aims, self.own, self.written = self.aims[index], self.own[index], self.written[index]


def aims_and_own(module: LingConv, drafts: Sequence[Draft]) -> tuple[Tensor, Tensor]:
    """The raw attributes [B, 40] that the drafts aim at, and those of their sources."""
    aims, own = [draft.aim for draft in drafts], [draft.sentence.own for draft in drafts]
    return module.tensor(np.stack(aims)), module.tensor(np.stack(own))


def padded(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    """[B, P, D] and its mask."""
    is_real = [row.new_ones(len(row)).bool() for row in rows]
    return pad_sequence(rows, batch_first=True), pad_sequence(is_real, batch_first=True)
