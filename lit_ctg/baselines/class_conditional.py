"""A class-conditional language model, which writes by itself or guides the backbone as GeDi (Krause et al., 2021)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn.functional import logsigmoid

from lit_ctg.baselines.settings import ClassConditionalSettings
from lit_ctg.baselines.supervised import Supervised
from lit_ctg.baselines.untrained import GPT2
from lit_ctg.data.labelled import Labelled
from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.guided import Guided, mass_below
from lit_ctg.generation.loop import Stepper
from lit_ctg.generation.rows import Row
from lit_ctg.generation.settings import Settings
from lit_ctg.generation.steppers import CausalStepper
from lit_ctg.scoring.language_model import Window, window_nats
from lit_ctg.training.module import derived

GEDI_POWER, GEDI_FILTER, GEDI_SURE = 30, 0.8, 0.8  # the published settings


class ClassConditional(Supervised):
    """A model fine-tuned with a class code before each text. Used directly it has no strength, only on and off."""

    def __init__(
        self,
        backbone: str = GPT2,
        guide: str | None = None,
        label: str = "positive",
        codes: tuple[str, str] = ("Positive review:\n", "Negative review:\n"),
        learning_rate: float = 1e-4,
        generation: ClassConditionalSettings = ClassConditionalSettings(),
        evaluation: Evaluation = Evaluation(),
    ) -> None:
        """Configure the method.

        Args:
            backbone: The frozen model that GeDi steers, and that strength 0 gives.
            guide: The model to fine-tune. Default: the backbone.
            label: The class to aim at.
            codes: The text before rows of that class, and before all others.
            learning_rate: AdamW's peak rate.
            generation: The defaults for `generate`.
            evaluation: What `validate` and `test` measure.
        """
        super().__init__(backbone, label, learning_rate, generation, evaluation)
        self.save_hyperparameters()
        self.model = self.trainable_copy(guide or backbone)
        self.codes = [
            [self.backbone.start_id, *self.backbone.tokenizer.encode(code, add_special_tokens=False)] for code in codes
        ]
        self.reserved_tokens = max(map(len, self.codes))

    def loss(self, batch: Labelled) -> Tensor:
        codes = [self.codes[not is_wanted] for is_wanted in batch.is_wanted.tolist()]
        return self.text_nats(self.model, codes, batch.ids, batch.is_real) / batch.is_real.sum()

    @derived
    def guide(self) -> LocalBackbone:
        return self.snapshot(self.model)

    def check_settings(self, settings: Settings) -> None:
        if min(settings.powers) < 0:
            raise UserError("This baseline takes no negative strength. Train it with the other model.label.")

    def stepper(self, settings: Any) -> Stepper:
        wanted, other = (_Coded(self.guide, code) for code in self.codes)
        return wanted if settings.use == "direct" else _GeDi(self.backbone.stepper(), wanted, other)


class _Coded(CausalStepper):
    def __init__(self, model: LocalBackbone, code: list[int]) -> None:
        super().__init__(model)
        self.code = code

    def coded(self, row: Row) -> list[int]:
        # The code opens the document, so a start token that stands for an empty prompt goes.
        return self.code + row.prompt_ids[row.prompt_ids[0] == self.backbone.start_id :]

    def start(self, rows: Sequence[Row]) -> Tensor:
        return super().start([replace(row, prompt_ids=self.coded(row)) for row in rows])

    def prompt_nats(self, rows: Sequence[Row]) -> Tensor:
        """[B, 2]: each prompt's nats after the code, and its length."""
        windows = [Window(at, ids, len(ids) - len(self.code)) for at, ids in enumerate(map(self.coded, rows))]
        return window_nats(self.backbone, [window for window in windows if window.scored], len(rows))


class _GeDi(Guided):
    """log p + power·log q, where q is the class's probability by Bayes' rule on length-averaged likelihoods."""

    def __init__(self, plain: Stepper, wanted: _Coded, other: _Coded) -> None:
        super().__init__(plain, wanted, other)
        self.guides = wanted, other

    def begin(self, rows: Sequence[Row]) -> None:
        wanted, other = (guide.prompt_nats(rows).to(self.state["power"]) for guide in self.guides)
        self.state |= {"evidence": other[:, :1] - wanted[:, :1], "length": wanted[:, 1:]}

    def advance(self, tokens: Tensor) -> None:
        self.state |= {"evidence": self.state["ahead"].gather(1, tokens[:, None]), "length": self.state["length"] + 1}

    def combine(self, *scores: Tensor) -> Tensor:
        plain, wanted, other = scores
        state = self.state
        state["ahead"] = state["evidence"] + wanted.log_softmax(dim=1) - other.log_softmax(dim=1)
        log_q = logsigmoid(state["ahead"] / (state["length"] + 1))
        weighted = plain + state["power"] * log_q
        # The published filter is as harsh at any power, so here it grows with it, and is whole from 30.
        share = GEDI_FILTER * (state["power"] / GEDI_POWER).clamp(max=1)
        is_dropped = (mass_below(log_q, weighted.softmax(dim=1)) < share) & (log_q < math.log(GEDI_SURE))
        return weighted.masked_fill_(is_dropped, -math.inf)
