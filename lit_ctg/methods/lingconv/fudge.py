"""FUDGE on the attributes, over a paraphraser that is never told them. It is one of the paper's baselines."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from lit_ctg.generation.guided import Guided
from lit_ctg.methods.lingconv.attributes import COUNT
from lit_ctg.methods.lingconv.decoding import AimedStepper
from lit_ctg.methods.lingconv.extractor import Vectors
from lit_ctg.methods.lingconv.module import LingConv

CANDIDATES, WIDTH = 50, 128


class AttributeFudge(LingConv):
    """log p(x) - power·error, by a GRU that predicts a text's attributes from its start. Strength 0 is plain T5."""

    def __init__(self, injection: Any = "none", **options: Any) -> None:
        super().__init__(injection=injection, **options)
        self.predictor = nn.ModuleList([nn.GRU(self.table.shape[1], WIDTH, batch_first=True), nn.Linear(WIDTH, COUNT)])

    def predict(self, ids: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The attributes [B, L, 40] expected after each token, and the last state."""
        with torch.autocast(self.device.type, enabled=False):
            states, state = self.predictor[0](layer_norm(self.table[ids], self.table.shape[1:]), state)
            return self.predictor[1](states), state  # type: ignore[return-value]

    def training_step(self, pairs: list[Any], batch_idx: int) -> Tensor:
        ids, is_real = self.backbone.pad([[*pair.text, self.end] for pair in pairs])
        aims = self.scale(self.tensor(np.stack([pair.aim for pair in pairs])))
        error = (self.predict(ids)[0] - aims[:, None])[is_real].square().mean()
        self.log("train/predictor_error", error)
        return super().training_step(pairs, batch_idx) + error

    def rates(self) -> dict[Any, float]:
        return {self.predictor: 3 * self.injector_learning_rate}

    def at_strength(self, own: Vectors, target: Vectors, power: float) -> Vectors:
        return target

    def stepper(self, settings: Any) -> Any:
        return _Reweighted(self) if any(settings.powers) else AimedStepper(self)


class _Reweighted(Guided):
    def __init__(self, module: AttributeFudge) -> None:
        super().__init__(AimedStepper(module))
        self.module = module

    def begin(self, rows: Sequence[Any]) -> None:
        aims = self.module.scale(self.module.tensor(np.stack([row.aim for row in rows])))
        self.state |= {"aims": aims, "memory": aims.new_zeros(len(rows), WIDTH)}

    def advance(self, tokens: Tensor) -> None:
        self.state["memory"] = self.module.predict(tokens[:, None], self.state["memory"][None])[1][0]

    def combine(self, *scores: Tensor) -> Tensor:
        logits, tokens = scores[0].topk(min(CANDIDATES, scores[0].shape[1]))
        memory = self.state["memory"].repeat_interleave(tokens.shape[1], dim=0)[None]
        expected = self.module.predict(tokens.reshape(-1, 1), memory)[0].view(*tokens.shape, COUNT)
        errors = (expected - self.state["aims"][:, None]).square().mean(dim=2)
        return scores[0].fill_(-math.inf).scatter_(1, tokens, logits - self.state["power"] * errors)
