"""An expert and an anti-expert, which follow the backbone."""

import math
from copy import deepcopy

from torch import Tensor

from lit_ctg.baselines.generators.labels import LabelGenerator
from lit_ctg.baselines.settings import GPT2
from lit_ctg.engine.steering import Follower, Steering, Step, mass_below
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.settings import Settings
from lit_ctg.models.holder import derived

NUCLEUS = 0.9


class ExpertsGenerator(LabelGenerator[Settings]):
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
        self.keep_arguments(locals())
        self.expert = self.trainable_copy(guide or backbone)
        self.anti_expert = deepcopy(self.expert)

    @derived
    def experts(self) -> list[LocalBackbone]:
        return [self.snapshot(self.expert), self.snapshot(self.anti_expert)]

    def steering(self, settings: Settings) -> Steering:
        return _Experts(self.experts)


class _Experts(Steering):
    def __init__(self, experts: list[LocalBackbone]) -> None:
        super().__init__()
        self.followers = list(map(Follower, experts))

    def apply(self, logits: Tensor, step: Step) -> Tensor:
        expert, anti_expert = step.followers
        is_outside = mass_below(logits, logits.softmax(dim=1)) <= 1 - NUCLEUS
        return expert.sub_(anti_expert).mul_(step.power).add_(logits).masked_fill_(is_outside, -math.inf)
