"""Generating with editors: one, or several at once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from lit_ctg.engine.scheduler import Pipeline, Task
from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.files import digest
from lit_ctg.generation.api import ApiDrafter, check_api
from lit_ctg.generation.drafts import Drafter, DraftRequest, LocalDrafter
from lit_ctg.generation.endpoint import Habits
from lit_ctg.generation.generator import TextGenerator
from lit_ctg.generation.prompts import Prompt, check_unicode
from lit_ctg.generation.rows import Row
from lit_ctg.generation.settings import ApiSettings
from lit_ctg.methods.scope.decoding import EMPTY, marked, write_blocks
from lit_ctg.methods.scope.editing import Block, Editor, Vocabulary, as_one, edit
from lit_ctg.methods.scope.networks import edit_logits, keep_head
from lit_ctg.methods.scope.options import EditorTraining
from lit_ctg.methods.scope.settings import ScopeSettings
from lit_ctg.models.hardware import Placement, inference
from lit_ctg.models.holder import derived
from lit_ctg.models.tuned import frozen_copy, trainable
from lit_ctg.scoring.classifier import Classifier
from lit_ctg.scoring.masked import MaskedModel
from lit_ctg.scoring.rewards import Reward

CLASSIFIED_CHARACTERS = 160  # of the text before a block, when drafts are compared


class BlockEditor(TextGenerator[ScopeSettings]):
    serves_any_backbone = True
    page = "lit_ctg.methods.scope.page"
    training_state = ("is_started",)
    lexicon: Tensor  # [V]: each token's log-odds for the target

    def __init__(
        self,
        backbone: str = "openai-community/gpt2",
        editor: str = "distilbert/distilroberta-base",
        scorer: str | None = None,
        label: str | None = None,
        classifier: str | None = None,
        classifier_label: str | None = None,
        longest_block: int = 32,
        fitting: EditorTraining = EditorTraining(),
        generation: ScopeSettings = ScopeSettings(),
        evaluation: Evaluation = Evaluation(metrics=["perplexity", "dist_2"]),
    ) -> None:
        """Configure the method.

        Args:
            backbone: The causal model that writes, unless `generation` names an endpoint. Any other may take its place.
            editor: A masked language model of the RoBERTa family.
            scorer: That model after tuning on the target texts. The editor starts from it, and learns from it.
            label: The label of the target texts. By default every text is one.
            classifier: A text classifier whose score also counts.
            classifier_label: Its class to aim at. Default: `label`.
            longest_block: The most tokens to edit in a training pair.
            fitting: The loss and the optimiser.
            generation: How a `sample` stage samples, and the checkpoint's defaults for `generate`.
            evaluation: What `validate` and `test` measure.
        """
        super().__init__(backbone, generation, evaluation)
        self.reads_with = self.pretrained("editor", MaskedModel, editor)
        self.reads_with.check_family()
        self.register_buffer("lexicon", torch.zeros(self.reads_with.config.vocab_size))
        self.partners: list[BlockEditor] = []
        self.habits: dict[str, Habits] = defaultdict(Habits)  # of each endpoint
        self.keep_arguments(locals())
        if longest_block < 1 or (classifier and not (classifier_label or label)):
            raise UserError("model.longest_block must be 1 or more, and a classifier needs model.classifier_label.")
        self.label, self.longest_block, self.fitting = label, longest_block, fitting
        if classifier:
            self.reward = Reward(classifier=classifier, label=str(classifier_label or label), reads="text")
            self.pretrained("classifier", Classifier, classifier)  # it chooses among drafts
        self.model = trainable(self.reads_with).train()
        self.keep = keep_head(self.reads_with.config.hidden_size) if fitting.loss == "dense" else None

    def join(self, others: Sequence[Any]) -> Self:
        for other in others:
            if not isinstance(other, BlockEditor):
                raise UserError(f"An editor cannot be mixed with a {other.method}. Give editors alone.")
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
        return self.reads_with.is_banned.to(self.placement.device)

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

    def check_settings(self, settings: ScopeSettings) -> None:
        settings.weights(1 + len(self.partners))
        for name in filter(
            partial(getattr, settings), ("no_repeat_ngram_size", "presence_penalty", "frequency_penalty")
        ):
            raise UserError(f"An editor's blocks are drafted apart, so --{name} cannot hold. Set it to 0.")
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

    def encode(self, prompt: Prompt, settings: ScopeSettings, strength: float) -> list[int]:
        if not settings.api_url:
            return super().encode(prompt, settings, strength)
        check_unicode(prompt.content)
        if settings.api == "completions" and not isinstance(prompt.content, str):
            raise UserError("messages need a chat endpoint. Give --api chat.")
        return []

    def backbone_identity(self, settings: ScopeSettings) -> dict[str, Any]:
        if settings.api_url:
            return {"backbone": settings.api_model, "revision": f"{settings.api_model} at {settings.api_url}"}
        return super().backbone_identity(settings)

    def describe(self, settings: ScopeSettings) -> dict[str, Any]:
        unit = settings.attraction if settings.edits == "best" else settings.rounds
        rewards = [editor.reward.saved() for editor in (self, *self.partners) if editor.reward]
        sent = {"api_sent": settings.sent()} if settings.api_url else {}
        return {"absolute_strength": [unit * power for power in settings.powers], "rewards": rewards, **sent}

    def warm_up(self, settings: ScopeSettings | None = None) -> None:
        """It spends nothing on an endpoint."""
        settings = settings or self.generation
        if not settings.api_url:
            self.backbone.model, self.backbone.tokenizer  # noqa: B018
        for editor in (self, *self.partners) if settings.rounds and any(settings.powers) else ():
            editor.frozen, self.vocabulary  # noqa: B018

    # Writing

    def drafter(self, settings: ScopeSettings) -> Drafter:
        if not settings.api_url:
            return LocalDrafter(self.backbone)
        habits = self.habits[digest(settings.api_url, settings.api_model, settings.api, settings.sent())]
        return ApiDrafter(settings, lambda text: self.reads_with.split(text).texts, self.usage, habits)

    def groups(self, rows: list[Row]) -> Iterable[Sequence[Row]]:
        settings = self.settings_of(rows[0])
        size = max(1, settings.batch_size // settings.drafts)
        return (rows[at : at + size] for at in range(0, len(rows), size))

    def pipeline(self, rows: Sequence[Row]) -> Pipeline[None]:
        settings = self.settings_of(rows[0])
        editing, merits = partial(self._edit, settings), partial(self._merits, settings)
        yield from write_blocks(rows, self.drafter(settings), self.reads_with, editing, merits)
        if self.usage:
            self.usage["kept_tokens"] += sum(len(row.tokens) for row in rows if not row.error)

    def plain(self, rows: list[Row]) -> Iterator[Task[Row]]:
        if not (rows and self.settings_of(rows[0]).api_url):
            return super().plain(rows)
        return (Task(group, self._ask_once(group)) for group in self.groups(rows))

    def _ask_once(self, rows: Sequence[Row]) -> Pipeline[None]:
        settings = self.settings_of(rows[0])
        drafts = yield from self.drafter(settings).draft(
            [DraftRequest(row, "", settings.max_new_tokens) for row in rows]
        )
        for row, draft in zip(rows, drafts, strict=True):
            is_empty = draft.finish_reason == "length" and not draft.text
            row.finish_reason, row.error = ("error", EMPTY) if is_empty else (draft.finish_reason, draft.error)
            row.tokens = self.reads_with.split(draft.text).ids
            row.settle(draft.text)

    def _members(self, settings: ScopeSettings) -> list[tuple[BlockEditor, Tensor, float]]:
        """Each editor that has a part, its scaled lexicon and its weight. The options given apply to the first."""
        members = []
        for editor, weight in zip((self, *self.partners), settings.weights(1 + len(self.partners)), strict=True):
            own = settings if editor is self else editor.generation
            members += [(editor, editor.lexicon * own.attraction * own.strength_unit, weight)] * bool(weight)
        return members

    def _edit(self, settings: ScopeSettings, blocks: list[Block]) -> None:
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

    def _merits(self, settings: ScopeSettings, blocks: list[Block], texts: list[str]) -> list[float]:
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

    def display(self, settings: ScopeSettings) -> Callable[[Row], str] | None:
        return marked if settings.show_edits else None
