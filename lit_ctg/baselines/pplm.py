"""PPLM (Dathathri et al., ICLR 2020), with a classifier."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lit_ctg.baselines.generators.pplm import PerturbingGenerator
from lit_ctg.baselines.supervised import Supervised
from lit_ctg.data.labelled import Labelled
from lit_ctg.models.hardware import inference


class PPLM(PerturbingGenerator, Supervised):
    """At each token, gradient steps move the key-value cache towards the class. The power is their size."""

    def loss(self, batch: Labelled) -> Tensor:
        with inference():
            states = self.backbone.model.base_model(input_ids=batch.ids, use_cache=False).last_hidden_state
            is_real = batch.is_real[..., None]
            mean = (states.to(self.head.weight.dtype) * is_real).sum(dim=1) / is_real.sum(dim=1)
        with torch.autocast(self.device.type, enabled=False):  # GPT-2's raw states are too large for half precision
            return binary_cross_entropy_with_logits(self.head(mean)[:, 0], batch.is_wanted.to(mean.dtype))
