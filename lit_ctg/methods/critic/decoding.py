"""Critic-guided decoding. B rows, K candidates, V tokens in the vocabulary."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.rows import Row
from lit_ctg.generation.siblings import SiblingStepper
from lit_ctg.generation.steppers import CausalStepper
from lit_ctg.methods.critic.networks import Reading
from lit_ctg.methods.critic.settings import CriticSettings


def boosts(value: Tensor, ahead: Tensor, logits: Tensor, settings: CriticSettings) -> Tensor:
    """log q - log p [B, K] at strength 1, from V(s) [B] and each candidate's V(s + x) and logit [B, K].

    The paper's rule is q(x) = p(x) · sigmoid(V(s + x)) / sigmoid(V(s)). Other tokens keep their p.
    """
    ratios = logsigmoid(ahead) - logsigmoid(value)[:, None]
    if settings.centre:  # a large exponent would magnify any error in V(s), and hand the draw to the tail or deny it
        ratios = ratios - (ratios * logits.softmax(dim=1)).sum(dim=1, keepdim=True)
    ratios = settings.exponent * ratios
    return ratios if settings.max_boost is None else settings.max_boost * torch.tanh(ratios / settings.max_boost)


class CriticStepper:
    """Steers with the token `keys` [V, R + 1] of the fast head or, given none, by the exact rule."""

    memory: Tensor

    def __init__(
        self,
        backbone: LocalBackbone,
        layers: Sequence[int],
        prompt_window: int,
        critic: nn.Module,
        keys: Tensor | None,
        settings: CriticSettings,
    ) -> None:
        self.plain = (SiblingStepper if keys is None else CausalStepper)(backbone, layers, prompt_window)
        self.critic, self.keys, self.settings = critic, keys, settings
        self.ends = torch.tensor(sorted(backbone.end_ids), dtype=torch.long, device=backbone.placement.device)

    def start(self, rows: Sequence[Row]) -> Tensor:
        scores = self.plain.start(rows)
        self.strengths = scores.new_tensor([[row.power] for row in rows])
        states = self.plain.prompt_states
        return self._steer(scores, self.critic(states, self.plain.is_real[:, -states.shape[1] :]))

    def step(self, tokens: Tensor) -> Tensor:
        scores = self.plain.step(tokens)
        return self._steer(scores, self.critic(self.plain.hidden[:, None], memory=self.memory))

    def keep(self, index: Tensor) -> None:
        self.plain.keep(index)
        self.strengths, self.memory = self.strengths[index], self.memory[index]

    def _steer(self, scores: Tensor, reading: Reading) -> Tensor:
        value, query, self.memory = (part[:, -1] for part in reading)
        logits, candidates = scores.topk(min(self.settings.candidate_count, scores.shape[1]), sorted=False)
        ahead = self._ahead(candidates, value, query)
        if not self.settings.steer_end:
            ahead = torch.where(torch.isin(candidates, self.ends), value[:, None], ahead)
        return scores.scatter_add_(1, candidates, self.strengths * boosts(value, ahead, logits, self.settings))

    def _ahead(self, candidates: Tensor, value: Tensor, query: Tensor) -> Tensor:
        """V(s + x) [B, K]."""
        if isinstance(self.plain, SiblingStepper):
            states = self.plain.look_ahead(candidates).flatten(0, 1)[:, None]  # [B · K, 1, F]
            memory = self.memory.repeat_interleave(candidates.shape[1], dim=0)
            return self.critic(states, memory=memory).value.view_as(candidates)
        assert self.keys is not None
        return value[:, None] + (self.keys[candidates] @ query[..., None])[..., 0]
