"""FUDGE (Yang and Klein, NAACL 2021)."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lit_ctg.baselines.generators.fudge import FudgeGenerator
from lit_ctg.baselines.supervised import Supervised
from lit_ctg.data.labelled import Labelled


class Fudge(FudgeGenerator, Supervised):
    """log p(x) + power·log P(class | text + x) over the 200 likeliest tokens, by an LSTM that classifies prefixes."""

    def forward(self, ids: Tensor) -> Tensor:
        """The class's log-odds [B, L] after each token."""
        with torch.autocast(self.device.type, enabled=False):  # not every CPU has a half-precision LSTM
            return self.head(self.lstm(self.embed(ids))[0])[..., 0]

    def loss(self, batch: Labelled) -> Tensor:
        logits = self(batch.ids)
        targets = batch.is_wanted[:, None].expand_as(logits).to(logits.dtype)
        return binary_cross_entropy_with_logits(logits[batch.is_real], targets[batch.is_real])
