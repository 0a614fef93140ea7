"""Rollouts that keep the backbone's states, so that the critic trains with no further backbone pass."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lit_ctg.engine.steering import Steering
from lit_ctg.errors import UserError
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.generator import generate_rows
from lit_ctg.generation.prompts import Prompt
from lit_ctg.generation.rows import Row
from lit_ctg.generation.settings import Settings
from lit_ctg.methods.critic.view import View

INVENTED_TOKENS = 40
INVENTED_WORDS = range(3, 13)


class Rollouts(NamedTuple):
    """N rollouts of up to T steps. The state before step t is at position P - 1 + t, for a prompt window P."""

    states: Tensor  # [N, P + T - 1, F]; a shorter prompt is padded on the left
    is_real: Tensor  # [N, P + T - 1]
    tokens: Tensor  # [N, T]
    rewards: Tensor  # [N]
    affinities: Tensor  # [N, T] of the tokens to their topic; zero for a critic without topics

    @property
    def affinity_by_position(self) -> Tensor:
        """A token's state comes one position after the step that chose it."""
        return pad(self.affinities[:, :-1], (self.is_real.shape[1] - self.tokens.shape[1] + 1, 0))

    def steps(self, by_position: Tensor) -> Tensor:
        """The T positions at which a token was chosen."""
        return by_position[:, -self.tokens.shape[1] :]


def roll_out(rows: Sequence[Row], steering: Steering, view: View) -> Rollouts:
    """Write the rows, under a steering that reads the view's states. The rewards and affinities are left at zero."""
    steps = rows[0].settings.max_new_tokens
    shape = (len(rows), view.prompt_window + steps - 1)
    rollouts = Rollouts(
        torch.zeros(*shape, view.features, dtype=rows[0].model.placement.dtype),
        torch.zeros(shape, dtype=torch.bool),
        torch.zeros(len(rows), steps, dtype=torch.long),
        torch.zeros(len(rows)),
        torch.zeros(len(rows), steps),
    )
    for row in rows:
        row.steering, row.states = steering, []
    generate_rows(rows)
    for at, row in enumerate(rows):
        if row.error:
            raise UserError(f"A rollout failed. {row.error}")
        states, row.states = torch.cat(row.states or []), None
        own = slice((end := view.prompt_window + len(row.tokens) - 1) - len(states), end)
        rollouts.states[at, own], rollouts.is_real[at, own] = states.cpu(), True
        rollouts.tokens[at, : len(row.tokens)] = torch.tensor(row.tokens)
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
    generate_rows(rows)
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
