"""PPO's rollouts, scored as they are drawn. N rollouts, T steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lit_ctg.generation.backbone import BATCH_TOKENS, LocalBackbone
from lit_ctg.generation.guided import Guided
from lit_ctg.generation.rows import Row
from lit_ctg.generation.steppers import CausalStepper
from lit_ctg.methods.critic.rollouts import roll_out
from lit_ctg.methods.critic.view import View
from lit_ctg.models.hardware import widened
from lit_ctg.models.pretrained import by_length
from lit_ctg.training.losses import continuation_nats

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

    def select(self, index: Tensor) -> "Experience":
        return Experience(*(tensor[index] for tensor in self))

    def to(self, device: torch.device) -> "Experience":
        return Experience(*(tensor.to(device) for tensor in self))


class _Paired(Guided):
    """Samples from the policy while the backbone follows. The arithmetic is the same, so equal weights give no KL."""

    def __init__(self, plain: CausalStepper, policy: LocalBackbone, scored: dict[Row, list[list[float]]]) -> None:
        super().__init__(plain, policy.stepper())
        self.plain, self.scored = plain, scored

    def begin(self, rows: Sequence[Row]) -> None:
        self.rows, self.temperature = list(rows), rows[0].settings.temperature

    def combine(self, *scores: Tensor) -> Tensor:
        self.pending = [(part / self.temperature).log_softmax(dim=1) for part in scores]
        return scores[1]

    def note(self) -> None:
        """Score the token that each row has just been given."""
        tokens = torch.tensor([row.tokens[-1:] or [0] for row in self.rows], device=self.pending[0].device)
        pairs = torch.cat([part.gather(1, tokens) for part in self.pending], dim=1)
        for row, pair in zip(self.rows, pairs.tolist(), strict=True):
            if len(self.scored[row]) < len(row.tokens):
                self.scored[row].append(pair)

    def advance(self, tokens: Tensor) -> None:
        if self.pending:
            self.note()

    def keep(self, index: Tensor) -> None:
        self.note()
        super().keep(index)
        self.rows, self.pending = [self.rows[at] for at in index.tolist()], []


def experience(policy: LocalBackbone, backbone: LocalBackbone, view: View, rows: Sequence[Row]) -> Experience:
    """Write the rows with the policy."""
    scored: dict[Row, list[list[float]]] = {row: [] for row in rows}
    current: list[_Paired] = []

    def finish_batch() -> None:  # the loop tells a stepper nothing of its last tokens
        if current:
            current.pop().note()

    def stepper() -> _Paired:
        finish_batch()
        current.append(_Paired(view.stepper(backbone), policy, scored))
        return current[0]

    rollouts = roll_out(backbone, rows, stepper, view)
    finish_batch()
    steps = rows[0].settings.max_new_tokens
    dtype = widened(rollouts.states[:0]).dtype
    pairs = torch.tensor([scored[row] + [[0, 0]] * (steps - len(row.tokens)) for row in rows], dtype=dtype)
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
