"""The editor. N positions that may be edited, V tokens."""

from typing import Any

import torch
from torch import Tensor, nn

from lit_ctg.models.hardware import widened
from lit_ctg.scoring.masked import features_at, where

NEVER = -1e4  # the logit of a banned token; finite, so that a loss can multiply it by zero


def edit_logits(
    model: Any, keep: nn.Module | None, banned: Tensor, ids: Tensor, is_real: Tensor, is_open: Tensor
) -> Tensor:
    """[N, V] for the positions in `is_open`, from one pass over the unmasked text.

    A masked model that sees a token all but copies it, whether it fits or not. So the default
    editor has a `keep` head, which gives the log-odds of the present token against all others.
    """
    positions, is_used = where(is_open)
    features = features_at(model, ids, is_real, positions)[is_used]
    logits = widened(model.lm_head.decoder(features)).masked_fill(banned, NEVER)
    if keep is None:
        return logits
    present = ids[is_open][:, None]
    others = logits.scatter(1, present, NEVER)
    rivals = others.logsumexp(dim=1, keepdim=True)
    lead = (logits.gather(1, present) - rivals).clamp(-20, 40) / 10
    with torch.autocast(ids.device.type, enabled=False):
        odds = keep(torch.cat([features.to(logits.dtype), lead], dim=1))
    return others.scatter(1, present, rivals + odds)


def draw(cumulative: Tensor, lots: Tensor) -> Tensor:
    """A token [N] for each row of cumulative probabilities [N, V], from uniform lots [N, 1]."""
    return torch.searchsorted(cumulative, lots.clamp(min=1e-30) * cumulative[:, -1:])[:, 0]


def keep_head(width: int) -> nn.Linear:
    head = nn.Linear(width + 1, 1)
    nn.init.zeros_(head.weight)
    nn.init.constant_(head.bias, -5)
    with torch.no_grad():
        head.weight[0, -1] = 5  # a token that the model is less sure to copy fits less well
    return head
