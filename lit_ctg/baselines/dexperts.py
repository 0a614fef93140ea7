"""DExperts (Liu et al., ACL 2021)."""

import math
from copy import deepcopy

from torch import Tensor

from lit_ctg.baselines.supervised import Supervised
from lit_ctg.baselines.untrained import GPT2
from lit_ctg.data.labelled import Labelled
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.guided import Guided, mass_below
from lit_ctg.generation.settings import Settings
from lit_ctg.training.module import derived

NUCLEUS = 0.9


class DExperts(Supervised):
    """Logits z + power·(z_expert - z_anti), within the backbone's own nucleus."""

    def __init__(
        self,
        backbone: str = GPT2,
        guide: str | None = None,
        label: str = "positive",
        learning_rate: float = 1e-4,
        generation: Settings = Settings(strength_unit=3.2),
        evaluation: Evaluation = Evaluation(),
    ) -> None:
        """Configure the method.

        Args:
            backbone: The frozen model to steer.
            guide: The model that both experts are tuned from. Default: the backbone.
            label: The expert's class. The anti-expert learns from all other rows.
            learning_rate: AdamW's peak rate.
            generation: The defaults for `generate`.
            evaluation: What `validate` and `test` measure.
        """
        super().__init__(backbone, label, learning_rate, generation, evaluation)
        self.save_hyperparameters()
        self.expert = self.trainable_copy(guide or backbone)
        self.anti_expert = deepcopy(self.expert)

    def loss(self, batch: Labelled) -> Tensor:
        total = []
        for model, is_its in ((self.expert, batch.is_wanted), (self.anti_expert, ~batch.is_wanted)):
            # DDP needs a gradient for every weight, so an expert with no text here reads one and discounts it.
            rows = is_its.nonzero()[:, 0].tolist() or [0]
            nats = self.text_nats(model, [[self.backbone.start_id]] * len(rows), batch.ids[rows], batch.is_real[rows])
            total.append(nats * is_its.any())
        return (total[0] + total[1]) / batch.is_real.sum()

    @derived
    def experts(self) -> list[LocalBackbone]:
        return [self.snapshot(self.expert), self.snapshot(self.anti_expert)]

    def stepper(self, settings: Settings) -> Guided:
        return _Experts(*(model.stepper() for model in (self.backbone, *self.experts)))


class _Experts(Guided):
    def combine(self, *scores: Tensor) -> Tensor:
        plain, expert, anti_expert = scores
        is_outside = mass_below(plain, plain.softmax(dim=1)) <= 1 - NUCLEUS
        return expert.sub_(anti_expert).mul_(self.state["power"]).add_(plain).masked_fill_(is_outside, -math.inf)
