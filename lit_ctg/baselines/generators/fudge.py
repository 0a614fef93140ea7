"""An LSTM that classifies prefixes, and reweights the backbone's likeliest tokens."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, logsigmoid

from lit_ctg.baselines.generators.labels import LabelGenerator
from lit_ctg.baselines.settings import GPT2
from lit_ctg.engine.steering import Admission, Steering, Step, likeliest
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.settings import Settings
from lit_ctg.models.holder import derived

CANDIDATES = 200


class FudgeGenerator(LabelGenerator[Settings]):
    def __init__(
        self,
        backbone: str = GPT2,
        label: str = "positive",
        width: int = 128,
        learning_rate: float = 3e-3,
        generation: Settings = Settings(),
        evaluation: Evaluation = Evaluation(),
    ) -> None:
        """Configure the method.

        Args:
            backbone: The frozen model to steer. The LSTM reads its token embeddings.
            label: The class to aim at.
            width: The LSTM's hidden size.
            learning_rate: AdamW's peak rate.
            generation: The defaults for `generate`.
            evaluation: What `validate` and `test` measure.
        """
        super().__init__(backbone, label, learning_rate, generation, evaluation)
        self.keep_arguments(locals())
        self.project = nn.Sequential(nn.Dropout(0.2), nn.Linear(self.backbone.embedding_size, width))
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.head = nn.Linear(width, 1)

    def embed(self, ids: Tensor) -> Tensor:
        embeddings = self.backbone.embeddings[ids].to(self.head.weight.dtype)
        return self.project(layer_norm(embeddings, embeddings.shape[-1:]))

    @derived
    def vocabulary(self) -> Tensor:
        tokens = torch.arange(len(self.backbone.embeddings), device=self.placement.device)
        return torch.cat([self.embed(part) for part in tokens.split(4096)])

    def steering(self, settings: Settings) -> Steering:
        return _Prefixes(self)


class _Prefixes(Steering):
    """Keeps the LSTM's state, so that a candidate costs one step of it."""

    def __init__(self, module: FudgeGenerator) -> None:
        super().__init__()
        self.module = module

    def admit(self, admission: Admission) -> None:
        prompts = [self.module.vocabulary[prompt] for prompt in admission.prompts]
        hidden, cell = self.module.lstm(nn.utils.rnn.pack_sequence(prompts, enforce_sorted=False))[1]
        self.state.put(admission.slots, hidden=hidden[0], cell=cell[0])

    def apply(self, logits: Tensor, step: Step) -> Tensor:
        best, candidates = likeliest(logits, CANDIDATES)
        log_odds = self.module.head(self._read(candidates, step.slots)[0]).view_as(best)
        return logits.fill_(-math.inf).scatter_(1, candidates, best + step.power * logsigmoid(log_odds))

    def observe(self, tokens: Tensor, step: Step) -> None:
        hidden, cell = self._read(tokens[:, None], step.slots)[1]
        self.state["hidden"][step.slots], self.state["cell"][step.slots] = hidden[0], cell[0]

    def _read(self, tokens: Tensor, slots: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """One step from the current state, for each of the tokens [B, K]."""
        slots = slots.repeat_interleave(tokens.shape[1])[None]
        state = self.state["hidden"][slots], self.state["cell"][slots]
        return self.module.lstm(self.module.vocabulary[tokens.reshape(-1, 1)], state)
