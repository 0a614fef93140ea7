"""Rollouts that keep the backbone's states, so that the critic trains with no further backbone pass."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.rows import Prompt, Row
from lit_ctg.generation.settings import Settings
from lit_ctg.generation.steppers import CausalStepper
from lit_ctg.methods.critic.decoding import CriticStepper

INVENTED_TOKENS = 40
INVENTED_WORDS = range(3, 13)


class Rollouts(NamedTuple):
    """N rollouts of up to T steps. The state before step t is at position P - 1 + t, for a prompt window P."""

    states: Tensor  # [N, P + T - 1, F]; a shorter prompt is padded on the left
    is_real: Tensor  # [N, P + T - 1]
    tokens: Tensor  # [N, T]
    rewards: Tensor  # [N]

    def steps(self, by_position: Tensor) -> Tensor:
        """The T positions at which a token was chosen."""
        return by_position[:, -self.tokens.shape[1] :]


class _Recorder:
    """Copies each state as the token loop passes it."""

    def __init__(self, stepper: CausalStepper | CriticStepper, rollouts: Rollouts, slots: dict[Row, int]) -> None:
        self.stepper, self.rollouts, self.slot_of = stepper, rollouts, slots
        self.plain = stepper.plain if isinstance(stepper, CriticStepper) else stepper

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


def roll_out(
    backbone: LocalBackbone,
    rows: Sequence[Row],
    stepper: Callable[[], CausalStepper | CriticStepper],
    prompt_window: int,
    features: int,
) -> Rollouts:
    """Write the rows. The rewards are left at zero."""
    steps = rows[0].settings.max_new_tokens
    shape = (len(rows), prompt_window + steps - 1)
    rollouts = Rollouts(
        torch.zeros(*shape, features, dtype=backbone.placement.dtype),
        torch.zeros(shape, dtype=torch.bool),
        torch.zeros(len(rows), steps, dtype=torch.long),
        torch.zeros(len(rows)),
    )
    slots = {row: slot for slot, row in enumerate(rows)}
    for row in backbone.write(rows, lambda: _Recorder(stepper(), rollouts, slots)):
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
