"""Editing a batch of blocks. B blocks, L positions, N positions that may be edited, V tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_ctg.generation.rows import Row
from lit_ctg.methods.scope.losses import closeness
from lit_ctg.methods.scope.networks import draw
from lit_ctg.methods.scope.settings import ScopeSettings
from lit_ctg.scoring.masked import MaskedModel

BATCH = 16  # blocks in a pass: each open position has a logit for the whole vocabulary
SHORTLIST = 64  # `best` chooses among so many of the most plausible tokens
FLUENCY_CAP = 1.0  # the most that an edit gains by being likelier, or the editor would flatten any text


@dataclass(eq=False)
class Block:
    """`ids` is <s> context block look-ahead </s>. `texts` are the block's pieces, the first at `start`."""

    row: Row
    ids: list[int]
    start: int
    texts: list[str]
    following: str  # the look-ahead's text
    random: np.random.Generator

    def __post_init__(self) -> None:
        self.drafted = list(self.texts)

    @property
    def own_ids(self) -> list[int]:
        return self.ids[self.start : self.start + len(self.texts)]


class Editor(NamedTuple):
    logits: Callable[[Tensor, Tensor, Tensor], Tensor]  # [N, V] from ids, is_real and is_open
    lexicon: Tensor  # [V]: each token's log-odds for the target, times the editor's attraction
    weight: float = 1.0


def as_one(editors: Sequence[Editor], normalise: bool) -> Editor:
    """The paper's mixed logits. A raw sum of weights 10 and 1 acts as a temperature of 1/11."""
    total = sum(abs(editor.weight) for editor in editors) if normalise else 1

    def logits(*inputs: Tensor) -> Tensor:
        return torch.stack([editor.logits(*inputs) * (editor.weight / total) for editor in editors]).sum(dim=0)

    return Editor(logits, torch.stack([editor.lexicon * editor.weight for editor in editors]).sum(dim=0))


def edit(blocks: Sequence[Block], editor: Editor, vocabulary: Vocabulary, settings: ScopeSettings) -> None:
    editing = _edit_best if settings.edits == "best" else _edit_by_sampling
    editing([block for block in blocks if vocabulary.open_positions(block, settings)], editor, vocabulary, settings)


class Vocabulary:
    """Which tokens may be replaced, and by which."""

    def __init__(self, model: MaskedModel) -> None:
        self.model, self.spellings = model, model.spellings
        self.is_word = torch.tensor([_is_word(text or "") for text in self.spellings], device=model.placement.device)

    def open_positions(self, block: Block, settings: ScopeSettings) -> list[int]:
        """Never part of a character. For `best`, whole words only."""
        pieces = zip(block.own_ids, block.texts, [*block.texts[1:], block.following], strict=True)
        return [
            block.start + at
            for at, (token, text, following) in enumerate(pieces)
            if text == self.spellings[token]
            and (
                settings.edits == "sample"
                or (_is_word(text) and not (following[:1].isalnum() or following[:1] in ("'", "\u2019")))
            )
        ]

    def inputs(self, blocks: Sequence[Block], settings: ScopeSettings) -> tuple[Tensor, Tensor, Tensor]:
        ids, is_real = self.model.pad([block.ids for block in blocks])
        is_open = torch.zeros_like(is_real)
        for mask, block in zip(is_open, blocks, strict=True):
            mask[self.open_positions(block, settings)] = True
        return ids, is_real, is_open

    def put(self, block: Block, position: int, token: int) -> None:
        block.ids[position], block.texts[position - block.start] = token, str(self.spellings[token])


def _is_word(text: str) -> bool:
    return text.startswith(" ") and text[1:].isalpha()


def _batches(blocks: Sequence[Block]) -> list[Sequence[Block]]:
    return [blocks[at : at + BATCH] for at in range(0, len(blocks), BATCH)]


def _edit_by_sampling(blocks: Sequence[Block], editor: Editor, vocabulary: Vocabulary, settings: ScopeSettings) -> None:
    """The paper's rounds. After one that changed nothing, the next draws from the same logits."""
    for batch in _batches(blocks):
        totals: dict[Block, Tensor] = {}  # cumulative probabilities [open positions, V]
        rounds = {block: round(settings.rounds * block.row.power * editor.weight) for block in batch}
        for number in range(max(rounds.values())):
            going = [block for block in batch if number < rounds[block]]
            if stale := [block for block in going if block not in totals]:
                inputs = vocabulary.inputs(stale, settings)
                cumulative = editor.logits(*inputs).softmax(dim=1).cumsum(dim=1)
                totals |= zip(stale, cumulative.split(inputs[2].sum(dim=1).tolist()), strict=True)
            for block in going:
                positions, cumulative = vocabulary.open_positions(block, settings), totals[block]
                tokens = draw(cumulative, cumulative.new_tensor(block.random.random((len(positions), 1)))).tolist()
                for position, token in zip(positions, tokens, strict=True):
                    if token != block.ids[position]:
                        vocabulary.put(block, position, token)
                        totals.pop(block, None)


def _edit_best(blocks: Sequence[Block], editor: Editor, vocabulary: Vocabulary, settings: ScopeSettings) -> None:
    """Each round makes a block's one best edit. A block with none is done, since the next round would be the same."""
    for _ in range(settings.rounds):
        changed = []
        for batch in _batches(blocks):
            ids, is_real, is_open = vocabulary.inputs(batch, settings)
            owners, positions = is_open.nonzero(as_tuple=True)
            logits = editor.logits(ids, is_real, is_open)
            present = ids[is_open][:, None]
            fit_now = logits.gather(1, present)
            fits, tokens = logits.masked_fill_(~vocabulary.is_word, -torch.inf).topk(min(SHORTLIST, logits.shape[1]))
            strengths = fits.new_tensor([block.row.strength * editor.weight for block in batch])[owners, None]
            nearness = closeness(ids.shape[1]).to(fits)[positions] * is_real[owners]  # [N, L]
            is_same = torch.cat([present, tokens], dim=1)[..., None] == ids[owners, None]
            repeats = is_same.to(fits) @ nearness[..., None]
            gains = (
                (fits - fit_now).clamp(max=FLUENCY_CAP)
                + strengths * (editor.lexicon[tokens] - editor.lexicon[present])
                - settings.repetition * (repeats[:, 1:, 0] - repeats[:, :1, 0]).clamp(min=0)
            )
            gain, choice = gains.masked_fill_(fits < fit_now - settings.tolerance, -torch.inf).max(dim=1)
            for at, block in enumerate(batch):
                best = int(gain.where(owners == at, -torch.inf).argmax())
                if gain[best] > settings.margin:
                    vocabulary.put(block, int(positions[best]), int(tokens[best, choice[best]]))
                    changed.append(block)
        blocks = changed
