"""Rollouts that keep the backbone's states, so that the critic trains with no further backbone pass."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lit_ctg.errors import UserError
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.rows import Prompt, Row
from lit_ctg.generation.settings import Settings
from lit_ctg.generation.steppers import CausalStepper
from lit_ctg.methods.critic.view import View
from lit_ctg.training.shards import read_shard

INVENTED_TOKENS = 40
INVENTED_WORDS = range(3, 13)


class Rollouts(NamedTuple):
    """N rollouts of up to T steps. The state before step t is at position P - 1 + t, for a prompt window P."""

    states: Tensor  # [N, P + T - 1, F]; a shorter prompt is padded on the left
    is_real: Tensor  # [N, P + T - 1]
    tokens: Tensor  # [N, T]
    rewards: Tensor  # [N]
    affinities: Tensor  # [N, T] of the tokens to their topic; zero for a critic without topics

    @classmethod
    def read(cls, path: Path) -> "Rollouts":
        tensors = read_shard(path)
        return cls(**{"affinities": torch.zeros(tensors["tokens"].shape)} | tensors)

    @property
    def affinity_by_position(self) -> Tensor:
        """A token's state comes one position after the step that chose it."""
        return pad(self.affinities[:, :-1], (self.is_real.shape[1] - self.tokens.shape[1] + 1, 0))

    def steps(self, by_position: Tensor) -> Tensor:
        """The T positions at which a token was chosen."""
        return by_position[:, -self.tokens.shape[1] :]


class _Recorder:
    """Copies each state as the token loop passes it, from a CausalStepper or from a stepper's `plain` one."""

    def __init__(self, stepper: Any, rollouts: Rollouts, slots: dict[Row, int]) -> None:
        self.stepper, self.rollouts, self.slot_of = stepper, rollouts, slots
        self.plain: CausalStepper = getattr(stepper, "plain", stepper)

    def start(self, rows: Sequence[Row]) -> Tensor:
        scores = self.stepper.start(rows)
        self.slots, self.end = torch.tensor([self.slot_of[row] for row in rows]), self.plain.prompt_window
        self._record(self.plain.prompt_states)
        return scores

    def step(self, tokens: Tensor) -> Tensor:
        scores = self.stepper.step(tokens)
        self.end += 1
        self._record(self.plain.hidden[:, None])
        return scores

    def keep(self, index: Tensor) -> None:
        self.stepper.keep(index)
        self.slots = self.slots[index.cpu()]

    def _record(self, states: Tensor) -> None:
        count = states.shape[1]
        is_real = self.plain.is_real[:, -count:].cpu()
        self.rollouts.states[self.slots, self.end - count : self.end] = states.cpu().where(is_real[..., None], 0)
        self.rollouts.is_real[self.slots, self.end - count : self.end] = is_real


def roll_out(backbone: LocalBackbone, rows: Sequence[Row], stepper: Callable[[], Any], view: View) -> Rollouts:
    """Write the rows. The rewards and affinities are left at zero."""
    steps = rows[0].settings.max_new_tokens
    shape = (len(rows), view.prompt_window + steps - 1)
    rollouts = Rollouts(
        torch.zeros(*shape, view.features, dtype=backbone.placement.dtype),
        torch.zeros(shape, dtype=torch.bool),
        torch.zeros(len(rows), steps, dtype=torch.long),
        torch.zeros(len(rows)),
        torch.zeros(len(rows), steps),
    )
    slots = {row: slot for slot, row in enumerate(rows)}
    for row in backbone.write(rows, lambda: _Recorder(stepper(), rollouts, slots)):
        if row.error:
            raise UserError(f"A rollout failed. {row.error}")
        rollouts.tokens[slots[row], : len(row.tokens)] = torch.tensor(row.tokens)
    return rollouts


def invent_prompts(backbone: LocalBackbone, prompts: Sequence[Prompt], settings: Settings) -> list[Prompt]:
    """The same ids, with sentence openings that the backbone wrote from nothing.

    A critic that has seen only the openings of reviews steers the news poorly. The backbone's own
    text covers everything that it can write.
    """
    plain = Settings(
        max_new_tokens=min(INVENTED_TOKENS, backbone.context - 1), seed=settings.seed, batch_size=settings.batch_size
    )
    rows = backbone.rows([Prompt(f"{prompt.id}/invented", "") for prompt in prompts[::2]], plain)
    for _ in backbone.write(rows):
        pass
    openings = []
    for row in rows:
        random = row.random()
        for words in map(str.split, re.split(r"(?<=[.!?])\s+|\n+", row.text)):
            if len(words) > INVENTED_WORDS.start:
                openings.append(
                    " ".join(words[: random.integers(INVENTED_WORDS.start, min(INVENTED_WORDS.stop, len(words)))])
                )
    return [
        replace(prompt, content=openings[at % len(openings)]) if openings else prompt
        for at, prompt in enumerate(prompts)
    ]
