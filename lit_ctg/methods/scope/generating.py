"""Generating with editors: one, or several at once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.files import digest
from lit_ctg.generation.api import ApiDrafter, check_api
from lit_ctg.generation.backbone import batches
from lit_ctg.generation.drafts import Drafter, LocalDrafter, Request
from lit_ctg.generation.endpoint import Habits
from lit_ctg.generation.loop import settle
from lit_ctg.generation.rows import Prompt, Row, check_unicode
from lit_ctg.generation.settings import ApiSettings
from lit_ctg.methods.scope.decoding import EMPTY, marked, write_blocks
from lit_ctg.methods.scope.editing import Block, Editor, Vocabulary, as_one, edit
from lit_ctg.methods.scope.networks import edit_logits
from lit_ctg.methods.scope.settings import ScopeSettings
from lit_ctg.models.hardware import Placement, inference
from lit_ctg.models.tuned import frozen_copy
from lit_ctg.scoring.classifier import Classifier
from lit_ctg.scoring.masked import MaskedModel
from lit_ctg.training.controller import Controller
from lit_ctg.training.module import derived

CLASSIFIED_CHARACTERS = 160  # of the text before a block, when drafts are compared


class Editing(Controller):
    serves_any_backbone = True
    generation: ScopeSettings
    model: Any
    keep: nn.Module | None
    lexicon: Tensor  # [V]: each token's log-odds for the target

    def __init__(self, backbone: str, editor: str, generation: ScopeSettings, evaluation: Evaluation) -> None:
        super().__init__(backbone, generation, evaluation)
        self.reads_with = self.pretrained("editor", MaskedModel, editor)
        self.reads_with.check_family()
        self.register_buffer("lexicon", torch.zeros(self.reads_with.config.vocab_size))
        self.partners: list[Editing] = []
        self.habits: dict[str, Habits] = defaultdict(Habits)  # of each endpoint

    def join(self, others: Sequence[Any]) -> Self:
        for other in others:
            if not isinstance(other, Editing):
                raise UserError(f"An editor cannot be mixed with a {type(other).__name__}. Give editors alone.")
            if other.reads_with.tokenizer.get_vocab() != self.reads_with.tokenizer.get_vocab():
                raise UserError("The editors have different vocabularies. Train them from models of one family.")
        self.partners = list(others)
        return self

    def _place_frozen(self, placement: Placement) -> None:
        super()._place_frozen(placement)
        vars(self).pop("vocabulary", None)
        for partner in self.partners:
            partner.place(str(placement.device), placement.dtype_name)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.reads_with)

    @property
    def banned(self) -> Tensor:
        return self.reads_with.is_banned.to(self.device)

    @property
    def classifier(self) -> Classifier:
        assert self.reward is not None
        return self.helper(Classifier, self.reward.classifier)

    @derived
    def frozen(self) -> Any:
        """The editor as it is now, as fast as a frozen model."""
        model = frozen_copy(self.model, self.placement.dtype)
        self.reads_with.prepare(model)
        return model

    # Before any work

    def check_settings(self, settings: Any) -> None:
        settings.weights(1 + len(self.partners))
        if settings.no_repeat_ngram_size:
            raise UserError("An editor's blocks are drafted apart, so --no_repeat_ngram_size cannot hold. Set it to 0.")
        if settings.edits == "sample" and min(settings.powers) < 0:
            raise UserError("With --edits sample, strength multiplies the rounds and cannot be negative.")
        if settings.edits == "best" and any(editor.keep is None for editor in (self, *self.partners)):
            raise UserError("An editor that was trained with the paper's loss needs --edits sample.")
        if settings.api_url or settings.api_model:
            check_api(settings)
        elif given := [
            name for name in ApiSettings.own_fields() if getattr(settings, name) != getattr(ApiSettings(), name)
        ]:
            raise UserError(f"--{min(given)} is for an endpoint. Give --api_url and --api_model too, or leave it out.")
        else:
            self.backbone.need_causal("An editor")

    def encode(self, prompt: Prompt, settings: Any, strength: float) -> list[int]:
        if not settings.api_url:
            return super().encode(prompt, settings, strength)
        check_unicode(prompt.content)
        if settings.api == "completions" and not isinstance(prompt.content, str):
            raise UserError("messages need a chat endpoint. Give --api chat.")
        return []

    def backbone_identity(self, settings: Any) -> dict[str, Any]:
        if settings.api_url:
            return {"backbone": settings.api_model, "revision": f"{settings.api_model} at {settings.api_url}"}
        return super().backbone_identity(settings)

    def describe(self, settings: Any) -> dict[str, Any]:
        unit = settings.attraction if settings.edits == "best" else settings.rounds
        rewards = [editor.reward.saved() for editor in (self, *self.partners) if editor.reward]
        sent = {"api_sent": settings.sent()} if settings.api_url else {}
        return {"absolute_strength": [unit * power for power in settings.powers], "rewards": rewards, **sent}

    def warm_up(self, settings: Any = None) -> None:
        """It spends nothing on an endpoint."""
        settings = settings or self.generation
        if not settings.api_url:
            self.backbone.model, self.backbone.tokenizer  # noqa: B018
        for editor in (self, *self.partners) if settings.rounds and any(settings.powers) else ():
            editor.frozen, self.vocabulary  # noqa: B018

    # Writing

    def drafter(self, settings: Any) -> Drafter:
        if not settings.api_url:
            return LocalDrafter(self.backbone)
        habits = self.habits[digest(settings.api_url, settings.api_model, settings.api, settings.sent())]
        return ApiDrafter(settings, lambda text: self.reads_with.split(text).texts, self.usage, habits)

    def write(self, rows: Sequence[Row], streaming: bool = False) -> Iterator[Row]:
        if not rows or not rows[0].settings.api_url:  # type: ignore[attr-defined]
            return super().write(rows, streaming)
        steered = [row for row in rows if row.power]
        return chain(self._ask_once([row for row in rows if not row.power]), self.steer(steered, streaming))

    def _ask_once(self, rows: list[Row]) -> Iterator[Row]:
        for batch in batches(rows):
            settings = batch[0].settings
            drafts = self.drafter(settings).draft([Request(row, "", settings.max_new_tokens) for row in batch])
            for row, draft in zip(batch, drafts, strict=True):
                is_empty = draft.finish_reason == "length" and not draft.text
                row.finish_reason, row.error = ("error", EMPTY) if is_empty else (draft.finish_reason, draft.error)
                row.tokens = self.reads_with.split(draft.text).ids
                settle(row, draft.text)
                yield row

    def steer(self, rows: Sequence[Row], streaming: bool) -> Iterator[Row]:
        for batch in batches(rows, rows[0].settings.drafts if rows else 1):  # type: ignore[attr-defined]
            settings = batch[0].settings
            editing, merits = partial(self._edit, settings), partial(self._merits, settings)
            for row in write_blocks(batch, self.drafter(settings), self.reads_with, editing, merits, streaming):
                if row.finish_reason and not row.error and self.usage:
                    self.usage["kept_tokens"] += len(row.tokens)
                yield row

    def _members(self, settings: Any) -> list[tuple["Editing", Tensor, float]]:
        """Each editor that has a part, its scaled lexicon and its weight. The options given apply to the first."""
        members = []
        for editor, weight in zip((self, *self.partners), settings.weights(1 + len(self.partners)), strict=True):
            own = settings if editor is self else editor.generation
            members += [(editor, editor.lexicon * own.attraction * own.strength_unit, weight)] * bool(weight)
        return members

    def _edit(self, settings: Any, blocks: list[Block]) -> None:
        if not settings.rounds:
            return
        editors = [
            Editor(partial(edit_logits, editor.frozen, editor.keep, editor.banned), lexicon, weight)
            for editor, lexicon, weight in self._members(settings)
        ]
        if len(editors) > 1 and settings.combine != "in_turn":
            editors = [as_one(editors, normalise=settings.combine == "mean")]
        with inference():
            for editor in editors:
                edit(blocks, editor, self.vocabulary, settings)

    def _merits(self, settings: Any, blocks: list[Block], texts: list[str]) -> list[float]:
        """The log-odds of a block's different words, and the classifier's for the text that it ends."""
        total = torch.zeros(len(blocks), dtype=torch.float64)
        for editor, _, weight in self._members(settings):
            total += weight * torch.stack([editor.lexicon[sorted(set(block.own_ids))].sum() for block in blocks]).cpu()
            if editor.reward:
                ends = [
                    text[-CLASSIFIED_CHARACTERS:] + "".join(block.texts)
                    for text, block in zip(texts, blocks, strict=True)
                ]
                total += weight * editor.classifier.log_odds(ends, editor.reward.label)
        return [merit if block.row.power > 0 else -merit for merit, block in zip(total.tolist(), blocks, strict=True)]

    def can_stream(self, settings: Any) -> bool:
        return not settings.show_edits

    def display(self, row: Row) -> str:
        if "blocks" not in row.notes:
            return super().display(row)
        return " ".join((self.shown_prompt(row) + marked(row.notes["blocks"])).split())
