"""The CriticControl LightningModule."""

from copy import deepcopy
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_ctg.errors import UserError
from lit_ctg.files import digest
from lit_ctg.generation.prompts import Prompt, Result
from lit_ctg.methods.critic.decoding import CriticSteering
from lit_ctg.methods.critic.generator import Critic
from lit_ctg.methods.critic.losses import clipped_value_loss, lambda_returns, probability_loss
from lit_ctg.methods.critic.networks import MemoryCritic
from lit_ctg.methods.critic.rollouts import Rollouts, invent_prompts, roll_out
from lit_ctg.training.controller import Controller
from lit_ctg.training.shards import Shard
from lit_ctg.training.tracking import Bars


class CriticControl(Critic, Controller):
    """A frozen model samples texts, a reward scores them, and a critic learns to foresee that score."""

    training_options = ("fitting",)
    plot_name = "value_by_token"
    reward_bar: Tensor
    reward_spread: Tensor

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        fitting = self.fitting
        # The paper's targets and clipping come from the critic as it was when the iteration began.
        self.old_critic = deepcopy(self.critic).requires_grad_(False).eval() if fitting.refresh_steps > 1 else None
        self.watched = ("train/value_loss", *["train/fast_head_loss"] * isinstance(self.critic, MemoryCritic))
        self.register_buffer("reward_bar", torch.tensor(0.0))
        self.register_buffer("reward_spread", torch.tensor(0.0))  # zero until training has seen rollouts

    def check(self) -> dict[str, str]:
        self.rows("", next(iter(self.topics), None), truncate=True)
        return super().check()

    # Rollouts

    def with_topics(self, prompts: list[Prompt], random: np.random.Generator) -> list[Prompt]:
        """Each prompt that has no topic gets the next of the trained ones."""
        topics = cycle(random.permutation(self.topics).tolist() if self.topics else [None])
        return [replace(prompt, control=prompt.control or next(topics)) for prompt in prompts]

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if dataloader_idx == 0:
            batch = [
                self.with_topics([prompt], np.random.default_rng(int(digest(prompt.id), 16)))[0] for prompt in batch
            ]
        super().validation_step(batch, batch_idx, dataloader_idx)

    def sample_step(self, shard: Shard) -> dict[str, Tensor]:
        prompts = shard.prompts()
        invented = round(self.invented_prompts * len(prompts))
        prompts[:invented] = invent_prompts(self.backbone, prompts[:invented], self.generation.replace(seed=self.seed))
        rows = self.rows(self.with_topics(prompts, shard.random), truncate=True, seed=self.seed)
        is_plain = not any(self.generation.powers) or not self.generation.candidate_count
        rollouts = roll_out(rows, CriticSteering(self.view) if is_plain else self.steering(self.generation), self.view)
        rewards = self.scorer([row.result() for row in rows], must_vary=is_plain and shard.is_first)
        if self.affinities:
            for row, tokens, affinities in zip(rows, rollouts.tokens, rollouts.affinities, strict=True):
                affinities.copy_(self.affinities.of(str(row.prompt.control))[tokens])
        states = rollouts.states
        if states.dtype == torch.float32 and isinstance(self.critic, MemoryCritic):
            states = states.bfloat16()  # half the disk and memory
        return rollouts._replace(states=states, rewards=rewards)._asdict()

    # Training

    def on_fit_start(self) -> None:
        shards: list[Rollouts] = self.trainer.datamodule.shards  # type: ignore[attr-defined]
        rewards = torch.cat([shard.rewards for shard in shards[:4]])
        if not rewards.std() > 0:
            raise UserError(NO_SIGNAL)
        is_new = self.reward_spread == 0
        self.reward_bar.copy_(rewards.quantile(self.fitting.reward_bar))
        self.reward_spread.copy_(rewards.std())
        if is_new and isinstance(self.critic, MemoryCritic):  # trained weights keep the scales that they learnt on
            self.critic.calibrate(shards[0].states[shards[0].is_real][:8192])

    def losses(self, batch: Rollouts, lam: float) -> dict[str, Tensor]:
        fitting, is_step = self.fitting, batch.steps(batch.is_real)
        affinity = batch.affinity_by_position if self.topics else None
        reading = self.critic(batch.states, batch.is_real, affinity=affinity)
        values = batch.steps(reading.value)
        old = values.detach()
        if self.old_critic:
            old = batch.steps(self.old_critic(batch.states, batch.is_real, affinity=affinity).value)
        if fitting.loss == "squared":
            rewards = fitting.reward_scale * batch.rewards + fitting.reward_offset
            returns = lambda_returns(old, rewards, is_step, fitting.gamma, lam)
        else:
            standard = (batch.rewards - self.reward_bar) / self.reward_spread
            chances = torch.sigmoid(fitting.reward_scale * standard + fitting.reward_offset)
            returns = lambda_returns(old.sigmoid(), chances, is_step, fitting.gamma, lam)

        def loss(predicted: Tensor, before: Tensor) -> Tensor:
            if fitting.loss == "squared":
                return clipped_value_loss(predicted, before, returns, is_step, fitting.clip)
            return probability_loss(predicted, returns, is_step)

        losses = {"value": loss(values, old)}
        if isinstance(self.critic, MemoryCritic):
            # The fast head has the same target, but has also seen the token that was chosen.
            ahead = values.detach() + (batch.steps(reading.query) * self.keys(batch.tokens, self.backbone)).sum(dim=-1)
            if self.topics:
                ahead = ahead + self.critic.topic_gain(batch.steps(reading.query), batch.affinities[..., None])[..., 0]
            losses["fast_head"] = loss(ahead, ahead.detach())
        return losses

    def training_step(self, batch: Rollouts, batch_idx: int) -> Tensor:
        if self.old_critic and self.global_step % self.fitting.refresh_steps == 0:
            self.old_critic.load_state_dict(self.critic.state_dict())
        losses = self.losses(batch, self.fitting.lam)
        self.log_dict({f"train/{name}_loss": loss for name, loss in losses.items()})
        return torch.stack(list(losses.values())).sum()

    def plot(self, results: list[Result]) -> Bars:
        first = results[0]
        values = self.values(first.text, first.prompt, first.control, truncate=True)
        return {f"{at:03} {token}": value for at, (token, value) in enumerate(values)}

    def held_out_loss(self, batch: Rollouts) -> tuple[Tensor, Tensor]:
        """Against the rewards themselves, which the critic cannot move."""
        return torch.stack(list(self.losses(batch, lam=1.0).values())).sum(), batch.steps(batch.is_real).sum()

    def configure_optimizers(self) -> Any:
        return self.adamw(self.fitting.learning_rate, self.fitting.weight_decay, self.fitting.schedule == "linear")


NO_SIGNAL = (
    "Every rollout got the same reward, so there is nothing to learn. Check model.reward and the sampling settings."
)
