"""PPO's rollouts, scored as they are drawn. N rollouts, T steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lit_ctg.engine.padded import BATCH_TOKENS
from lit_ctg.engine.steering import Admission, Follower, Step
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.rows import Row
from lit_ctg.methods.critic.decoding import CriticSteering
from lit_ctg.methods.critic.rollouts import roll_out
from lit_ctg.methods.critic.view import View
from lit_ctg.models.hardware import widened
from lit_ctg.models.likelihood import continuation_nats
from lit_ctg.models.pretrained import by_length

CPU_TOKENS = 400  # enough for a CPU's full speed, so larger groups would only add padding


class Experience(NamedTuple):
    states: Tensor  # the backbone's, as in Rollouts
    is_real: Tensor
    log_probabilities: Tensor  # [N, T] of the tokens, under the policy that drew them; zero after a text's end
    log_ratios: Tensor  # [N, T], less the backbone's. A text's sum estimates the KL

    def steps(self, by_position: Tensor) -> Tensor:
        return by_position[:, -self.log_ratios.shape[1] :]

    @property
    def lengths(self) -> Tensor:
        return self.steps(self.is_real).sum(dim=1)

    def select(self, index: Tensor) -> Experience:
        return Experience(*(tensor[index] for tensor in self))

    def to(self, device: torch.device) -> Experience:
        return Experience(*(tensor.to(device) for tensor in self))


class _Paired(CriticSteering):
    """Samples from the policy, which follows the backbone."""

    def __init__(self, view: View, policy: LocalBackbone, temperature: float) -> None:
        super().__init__(view)
        self.followers, self.temperature = [Follower(policy)], temperature
        self.scored: dict[int, list[list[float]]] = {}

    def admit(self, admission: Admission) -> None:
        """A row's control is the list for its tokens' log-probabilities, under the backbone and under the policy."""
        self.scored |= zip(admission.slots, admission.controls, strict=True)

    def apply(self, logits: Tensor, step: Step) -> Tensor:
        self.pending = [(part / self.temperature).log_softmax(dim=1) for part in (logits, *step.followers)]
        return step.followers[0]

    def observe(self, tokens: Tensor, step: Step) -> None:
        pairs = torch.cat([part.gather(1, tokens[:, None]) for part in self.pending], dim=1)
        for slot, pair in zip(step.slots.tolist(), pairs.tolist(), strict=True):
            self.scored[slot].append(pair)


def experience(policy: LocalBackbone, view: View, rows: Sequence[Row]) -> Experience:
    """Write a backbone's rows with the policy."""
    for row in rows:
        row.control = []
    settings = rows[0].settings
    rollouts = roll_out(rows, _Paired(view, policy, settings.temperature), view)
    scored = [row.control + [[0, 0]] * (settings.max_new_tokens - len(row.tokens)) for row in rows]
    pairs = torch.tensor(scored, dtype=widened(rollouts.states[:0]).dtype)
    return Experience(rollouts.states, rollouts.is_real, pairs[..., 1], pairs[..., 1] - pairs[..., 0])


def token_log_probabilities(model: Any, backbone: LocalBackbone, rows: Sequence[Row]) -> Tensor:
    """[N, T] of the rows' new tokens at their temperature, with gradients."""
    settings, found = rows[0].settings, dict[int, Tensor]()
    lengths = [len(row.prompt_ids) + len(row.tokens) for row in rows]
    for group in by_length(lengths, len(rows), CPU_TOKENS if model.device.type == "cpu" else BATCH_TOKENS):
        padded = backbone.pad([rows[at].prompt_ids + rows[at].tokens for at in group])
        nats = continuation_nats(model, *padded, [len(rows[at].prompt_ids) for at in group], settings.temperature)
        found |= dict(zip(group, nats.split([len(rows[at].tokens) for at in group]), strict=True))
    return -torch.stack([pad(found[at], (0, settings.max_new_tokens - len(found[at]))) for at in range(len(rows))])
