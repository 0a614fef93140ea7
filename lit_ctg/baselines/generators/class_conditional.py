"""A class-conditional model, which writes by itself or guides the backbone."""

import math
from functools import partial

from torch import Tensor
from torch.nn.functional import logsigmoid

from lit_ctg.baselines.generators.labels import LabelGenerator
from lit_ctg.baselines.settings import GPT2, ClassConditionalSettings
from lit_ctg.engine.steering import Admission, Follower, Steering, Step, mass_below
from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.rows import Row
from lit_ctg.generation.settings import Settings
from lit_ctg.models.holder import derived
from lit_ctg.scoring.language_model import Window, window_nats

GEDI_POWER, GEDI_FILTER, GEDI_SURE = 30, 0.8, 0.8  # the published settings


class CodedGenerator(LabelGenerator[ClassConditionalSettings]):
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
        self.keep_arguments(locals())
        self.model = self.trainable_copy(guide or backbone)
        self.codes = [
            [self.backbone.start_id, *self.backbone.tokenizer.encode(code, add_special_tokens=False)] for code in codes
        ]
        self.reserved_tokens = max(map(len, self.codes))

    @derived
    def guide(self) -> LocalBackbone:
        return self.snapshot(self.model)

    def check_settings(self, settings: Settings) -> None:
        if min(settings.powers) < 0:
            raise UserError("This baseline takes no negative strength. Train it with the other model.label.")

    def coded(self, code: list[int], prompt: list[int]) -> list[int]:
        """The code opens the document, so a start token that stands for an empty prompt goes."""
        return code + prompt[prompt[0] == self.backbone.start_id :]

    def steering(self, settings: ClassConditionalSettings) -> Steering | None:
        return _GeDi(self) if settings.use == "gedi" else None

    def route(self, row: Row) -> None:
        if not row.steering:
            row.model, row.prompt_ids = self.guide, self.coded(self.codes[0], row.prompt_ids)


class _GeDi(Steering):
    """log p + power·log q, where q is the class's probability by Bayes' rule on length-averaged likelihoods."""

    def __init__(self, module: CodedGenerator) -> None:
        super().__init__()
        self.module, self.followers = (
            module,
            [Follower(module.guide, partial(module.coded, code)) for code in module.codes],
        )

    def admit(self, admission: Admission) -> None:
        wanted, other = (self._nats(code, admission.prompts) for code in self.module.codes)
        self.state.put(admission.slots, evidence=other[:, :1] - wanted[:, :1], length=wanted[:, 1:])

    def _nats(self, code: list[int], prompts: list[list[int]]) -> Tensor:
        """[B, 2]: each prompt's nats after the code, and its length."""
        texts = (self.module.coded(code, prompt) for prompt in prompts)
        windows = [Window(at, ids, len(ids) - len(code)) for at, ids in enumerate(texts) if len(ids) > len(code)]
        return window_nats(self.module.guide, windows, len(prompts)).to(next(self.module.parameters()))

    def apply(self, logits: Tensor, step: Step) -> Tensor:
        wanted, other = (part.log_softmax(dim=1) for part in step.followers)
        self.ahead = self.state["evidence"][step.slots] + wanted - other
        log_q = logsigmoid(self.ahead / (self.state["length"][step.slots] + 1))
        weighted = logits + step.power * log_q
        # The published filter is as harsh at any power, so here it grows with it, and is whole from 30.
        share = GEDI_FILTER * (step.power / GEDI_POWER).clamp(max=1)
        is_dropped = (mass_below(log_q, weighted.softmax(dim=1)) < share) & (log_q < math.log(GEDI_SURE))
        return weighted.masked_fill_(is_dropped, -math.inf)

    def observe(self, tokens: Tensor, step: Step) -> None:
        self.state["evidence"][step.slots] = self.ahead.gather(1, tokens[:, None])
        self.state["length"][step.slots] += 1
