"""The critics. B rows, L positions, F features of the backbone, W hidden width, R rank."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, pad

from lit_ctg.models.hardware import widened

MEMORY_DECAY = 0.95  # a token's trace halves in 14 steps, so a long text looks like the rollouts did
KNOTS = (0.0, 0.5, 1.0, 2.0, 3.0)  # of a piecewise linear function of a token's affinity to the topic, in nats
TOPIC_RATE = 4  # lets the few topic weights keep up with the many others


class Reading(NamedTuple):
    value: Tensor  # [B, L], V(s)
    query: Tensor  # [B, L, R + 1]; its product with a token's key predicts V(s + token) - V(s)
    memory: Tensor  # [B, L, W]


class LinearCritic(nn.Module):
    """The paper's V(s) = w·h(s) + b."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.head = nn.Linear(features, 1)
        nn.init.normal_(self.head.weight, std=0.02)
        nn.init.zeros_(self.head.bias)

    def forward(self, states: Tensor, is_real: Tensor | None = None, **_: Tensor | None) -> Reading:
        with torch.autocast(states.device.type, enabled=False):  # GPT-2's raw states are too large for half precision
            value = self.head(states.to(self.head.weight.dtype))[..., 0]
        return Reading(value, states[..., :0], states[..., :0])


class MemoryCritic(nn.Module):
    """A value, and a head that scores next tokens, from the current state and a fading sum of the earlier ones.

    A language model's state describes its next token and says little of the text's tone so far.
    The sum supplies that, for no further backbone pass.
    """

    mean: Tensor
    spread: Tensor

    def __init__(
        self, features: int, embedding: int, width: int, rank: int, dropout: float, has_topics: bool = False
    ) -> None:
        """With a `rank` of 0 it gives values alone."""
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))
        self.project = nn.Linear(features, width)
        self.recall = nn.Linear(width, width, bias=False)
        self.head = nn.Sequential(nn.GELU(), nn.Dropout(dropout), nn.Linear(width, 1 + rank))
        if rank:
            key = nn.Linear(width, rank + 1)
            nn.init.zeros_(key.weight)  # an untrained critic does not steer
            self.token = nn.Sequential(nn.Linear(embedding, width), nn.GELU(), key)
        if has_topics:
            self.topic_trace = nn.Linear(len(KNOTS), width, bias=False)
            self.topic_keys = nn.Parameter(torch.zeros(rank + 1, len(KNOTS)))

    def calibrate(self, states: Tensor) -> None:
        """Standardise each feature, from states [N, F]. Medians, as a few states are a hundred times the rest."""
        states = states.to(self.mean)
        self.mean.copy_(states.median(dim=0).values)
        self.spread.copy_(1.5 * (states - self.mean).abs().median(dim=0).values.clamp(min=1e-4))

    def forward(
        self,
        states: Tensor,
        is_real: Tensor | None = None,
        memory: Tensor | None = None,
        affinity: Tensor | None = None,
    ) -> Reading:
        """`is_real` [B, L] is false at left padding. For one position, `memory` [B, W] stands for those before.

        `affinity` [B, L] is that of the token at each position, and zero in the prompt.
        """
        device = states.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.mean.dtype
        now = self.project((states.to(dtype) - self.mean.to(dtype)).div_(self.spread.to(dtype)).clamp_(-6, 6))
        if affinity is not None:
            now = now + self.topic_trace(_hinges(affinity.to(dtype)))
        traces = gelu(now) if is_real is None else gelu(now) * is_real[..., None]
        if memory is None:
            steps = torch.arange(states.shape[1], device=now.device, dtype=self.mean.dtype)
            memories = (MEMORY_DECAY ** (steps[:, None] - steps).abs()).tril() @ traces  # [B, L, W]
        else:
            memories = traces.add(memory[:, None], alpha=MEMORY_DECAY)
        output = widened(self.head(now + self.recall(memories / 4)))
        value, query = output[..., 0], output[..., 1:]
        # The constant meets a key's last entry, which is the token's effect in any context.
        return Reading(value, pad(query / query.shape[-1] ** 0.5, (0, 1), value=1), memories)

    def keys(self, embeddings: Tensor, centre: Tensor) -> Tensor:
        """[..., R + 1] from the backbone's token embeddings, and their mean over the vocabulary."""
        centred = embeddings.to(self.mean.dtype) - centre.to(self.mean.dtype)
        return widened(self.token(layer_norm(centred, centred.shape[-1:])))

    def topic_gain(self, query: Tensor, affinity: Tensor) -> Tensor:
        """[..., K]: what the candidates' affinities [..., K] add to V(s + token), from the query [..., R + 1]."""
        with torch.autocast(query.device.type, enabled=False):
            return (_hinges(affinity.to(query.dtype)) @ (TOPIC_RATE * query @ self.topic_keys)[..., None])[..., 0]


def _hinges(affinity: Tensor) -> Tensor:
    return (
        affinity[..., None] - torch.tensor(KNOTS, dtype=affinity.dtype).to(affinity.device, non_blocking=True)
    ).clamp_(0, 1)
