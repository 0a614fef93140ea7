"""FUDGE on the attributes, over a paraphraser that is never told them. It is one of the paper's baselines."""

from typing import Any

import numpy as np
from torch import Tensor

from lit_ctg.methods.lingconv.module import LingConv
from lit_ctg.methods.lingconv.reweighting import ReweightedParaphraser


class AttributeFudge(ReweightedParaphraser, LingConv):
    """log p(x) - power·error, by a GRU that predicts a text's attributes from its start. Strength 0 is plain T5."""

    def training_step(self, pairs: list[Any], batch_idx: int) -> Tensor:
        ids, is_real = self.backbone.pad([[*pair.text, self.end] for pair in pairs])
        aims = self.scale(self.tensor(np.stack([pair.aim for pair in pairs])))
        error = (self.predict(ids)[0] - aims[:, None])[is_real].square().mean()
        self.log("train/predictor_error", error)
        return super().training_step(pairs, batch_idx) + error

    def rates(self) -> dict[Any, float]:
        return {self.predictor: 3 * self.injector_learning_rate}
