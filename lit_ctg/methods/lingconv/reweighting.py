"""A paraphraser that is never told its target, and is steered there by FUDGE."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from lit_ctg.engine.steering import Admission, Steering, Step, likeliest
from lit_ctg.methods.lingconv.attributes import COUNT
from lit_ctg.methods.lingconv.extractor import Vectors
from lit_ctg.methods.lingconv.generator import Paraphraser
from lit_ctg.methods.lingconv.settings import ParaphraseSettings

CANDIDATES, WIDTH = 50, 128


class ReweightedParaphraser(Paraphraser):
    def __init__(self, injection: Any = "none", **options: Any) -> None:
        super().__init__(injection=injection, **options)
        self.predictor = nn.ModuleList([nn.GRU(self.table.shape[1], WIDTH, batch_first=True), nn.Linear(WIDTH, COUNT)])

    def predict(self, ids: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The attributes [B, L, 40] expected after each token, and the last state."""
        with torch.autocast(ids.device.type, enabled=False):
            states, state = self.predictor[0](layer_norm(self.table[ids], self.table.shape[1:]), state)
            return self.predictor[1](states), state  # type: ignore[return-value]

    def at_strength(self, own: Vectors, target: Vectors, power: float) -> Vectors:
        return target

    def steering(self, settings: ParaphraseSettings) -> Steering | None:
        return _Reweighting(self) if any(settings.powers) else None


class _Reweighting(Steering):
    def __init__(self, module: ReweightedParaphraser) -> None:
        super().__init__()
        self.module = module

    def admit(self, admission: Admission) -> None:
        aims = self.module.scale(self.module.tensor(np.stack(admission.controls)))
        self.state.put(admission.slots, aims=aims, memory=aims.new_zeros(len(aims), WIDTH))

    def apply(self, logits: Tensor, step: Step) -> Tensor:
        best, tokens = likeliest(logits, CANDIDATES)
        memory = self.state["memory"][step.slots].repeat_interleave(tokens.shape[1], dim=0)[None]
        expected = self.module.predict(tokens.reshape(-1, 1), memory)[0].view(*tokens.shape, COUNT)
        errors = (expected - self.state["aims"][step.slots, None]).square().mean(dim=2)
        return logits.fill_(-math.inf).scatter_(1, tokens, best - step.power * errors)

    def observe(self, tokens: Tensor, step: Step) -> None:
        memory = self.state["memory"]
        memory[step.slots] = self.module.predict(tokens[:, None], memory[step.slots][None])[1][0]
