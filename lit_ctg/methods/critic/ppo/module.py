"""The PPO LightningModule. N rollouts, T steps."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_ctg.evaluation.diversity import Distinct
from lit_ctg.files import digest
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.prompts import Prompt, Result
from lit_ctg.generation.rows import Row
from lit_ctg.generation.settings import Settings
from lit_ctg.methods.critic.losses import clipped_value_loss, lambda_returns, masked_mean
from lit_ctg.methods.critic.networks import MemoryCritic
from lit_ctg.methods.critic.ppo.generator import TunedPolicy
from lit_ctg.methods.critic.ppo.losses import clipped_policy_loss, kl_weight_factor, quantile_of, whiten
from lit_ctg.methods.critic.ppo.rollouts import Experience, experience, token_log_probabilities
from lit_ctg.methods.critic.rollouts import invent_prompts
from lit_ctg.methods.critic.view import View
from lit_ctg.models.hardware import Placement
from lit_ctg.models.tuned import as_stock, save_stock
from lit_ctg.training.controller import Controller
from lit_ctg.training.tracking import SAMPLES, Bars

RUNGS = 128


class PPO(TunedPolicy, Controller):
    """Tunes the model to raise a reward, at a price on its KL from the backbone. It is saved in RUN/model."""

    kl_weight: Tensor
    ladder: Tensor  # quantiles of the untuned model's rewards; NaN until the first batch
    usual_length: Tensor
    exports = trains_on_own_text = True
    watched = tuple(
        f"train/{name}"
        for name in ("reward", "kl", "kl_weight", "dist_2", "tokens", "policy_loss", "value_loss", "clipped_share")
    )
    plot_name = "reward_by_sample"

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.automatic_optimization = False  # one batch of rollouts serves several updates
        # Values come from the frozen backbone's states, which hold still while the policy moves.
        self.view = View.of(self.backbone)
        self.critic = MemoryCritic(self.view.features, embedding=0, width=256, rank=0, dropout=0.0)
        self.register_buffer("kl_weight", torch.tensor(self.fitting.kl_weight))
        self.register_buffer("usual_length", torch.tensor(1.0))
        self.register_buffer("ladder", torch.full((RUNGS,), torch.nan))

    def check(self) -> dict[str, str]:
        self.rows("", truncate=True)
        return super().check()

    def export(self, folder: Path) -> None:
        stock = LocalBackbone(self.backbone.name, self.backbone.revision, Placement()).load()
        save_stock(as_stock(stock, self.policy), self.backbone.tokenizer, folder)

    # Training

    def roll_out(self, prompts: Sequence[Prompt], seed: int, at_least: int = 1) -> tuple[list[Row], Experience]:
        """No top-p, top-k or ban, under which a token could have no probability in the backbone."""
        settings = Settings(
            max_new_tokens=self.generation.max_new_tokens,
            **self.generation.model_dump(include={"chat", "chat_template_kwargs", "max_thinking_tokens"}),
            model_defaults=False,
            temperature=self.fitting.temperature,
            top_p=1,
            num_samples=max(self.fitting.samples, math.ceil(at_least / len(prompts))),
            batch_size=max(128, self.generation.batch_size),
            truncate=True,
            seed=seed,
        )
        rows = self.backbone.rows(prompts, settings)
        # One output layer for both, since two copies could be rounded differently.
        self.tuned.model.set_output_embeddings(self.backbone.model.get_output_embeddings())
        return rows, experience(self.tuned, self.view, rows).to(self.device)

    def shaped(self, rewards: Tensor, rolled: Experience) -> Tensor:
        if self.fitting.rewards == "ranked":
            rewards = quantile_of(rewards, self.ladder)
        return rewards - self.fitting.shortness_weight * (1 - rolled.lengths / self.usual_length).clamp(min=0)

    def _calibrate(self, rewards: Tensor, rolled: Experience) -> None:
        """Every process takes the first one's scales."""
        self.ladder.copy_(rewards.quantile(torch.linspace(0, 1, RUNGS).to(rewards)))
        self.critic.calibrate(rolled.states[rolled.is_real])
        self.usual_length.copy_(rolled.lengths.float().mean())
        for buffer in (self.ladder, self.usual_length, *self.critic.buffers()):
            buffer.copy_(self.trainer.strategy.broadcast(buffer.cpu()))

    def training_step(self, prompts: list[Prompt], batch_idx: int) -> None:
        fitting, is_first = self.fitting, bool(self.ladder.isnan().any())
        seed = int(digest(self.seed, self.global_step, self.global_rank)[:15], 16)
        invented = round(self.invented_prompts * len(prompts))
        prompts[:invented] = invent_prompts(self.backbone, prompts[:invented], self.generation.replace(seed=seed))
        rows, rolled = self.roll_out(prompts, seed, at_least=RUNGS if is_first else 1)
        results = [row.result() for row in rows]
        rewards = self.scorer(results, must_vary=is_first).to(self.kl_weight)
        if is_first:
            self._calibrate(rewards, rolled)

        is_step = rolled.steps(rolled.is_real)
        with torch.no_grad():
            values = rolled.steps(self.critic(rolled.states, rolled.is_real).value)
        penalties = -self.kl_weight * rolled.log_ratios
        returns = lambda_returns(values, self.shaped(rewards, rolled), is_step, fitting.gamma, fitting.lam, penalties)
        advantages = whiten(returns - values, is_step)
        self.policy.eval()  # with dropout, a token would be scored by another model than the one that drew it
        updates = [
            self._update([rows[at] for at in part], rolled.select(part), values[part], returns[part], advantages[part])
            for _ in range(fitting.passes)
            for part in _minibatches(rows, fitting.updates)
        ]
        self.lr_schedulers().step()  # type: ignore[union-attr, call-arg]

        kl = float(self.trainer.strategy.reduce(rolled.log_ratios.sum(dim=1).mean()))
        distinct = Distinct(2)
        scores: dict[str, Any] = {
            "reward": rewards.mean(),
            "kl": kl,
            "kl_weight": float(self.kl_weight),
            "dist_2": distinct.pool([stats for _, stats in distinct.scored(results)] or [[]]),  # type: ignore[list-item]
            "tokens": is_step.sum() / len(rows),
        } | {name: torch.stack([update[name] for update in updates]).mean() for name in updates[0]}
        self.log_dict({f"train/{name}": score for name, score in scores.items()}, batch_size=len(rows))
        if fitting.kl_target:
            count = len(rows) * self.trainer.world_size
            self.kl_weight *= kl_weight_factor(kl, fitting.kl_target, count, fitting.kl_horizon)

    def _update(
        self, rows: list[Row], rolled: Experience, old_values: Tensor, returns: Tensor, advantages: Tensor
    ) -> dict[str, Tensor]:
        fitting, is_step = self.fitting, rolled.steps(rolled.is_real)
        log_ratios = token_log_probabilities(self.policy, self.backbone, rows) - rolled.log_probabilities
        values = rolled.steps(self.critic(rolled.states, rolled.is_real).value)
        losses = {
            "policy_loss": clipped_policy_loss(log_ratios, advantages, is_step, fitting.clip),
            "value_loss": clipped_value_loss(values, old_values, returns, is_step, fitting.value_clip),
        }
        optimizer: Any = self.optimizers()
        self.manual_backward(losses["policy_loss"] + losses["value_loss"])
        optimizer.step()
        optimizer.zero_grad()
        clipped = masked_mean(((log_ratios.exp() - 1).abs() > fitting.clip).float(), is_step)
        return {name: loss.detach() for name, loss in losses.items()} | {"clipped_share": clipped}

    def plot(self, results: list[Result]) -> Bars:
        return {f"{at:02}": reward for at, reward in enumerate(self.scorer(results[:SAMPLES]).tolist())}

    def held_out_loss(self, prompts: list[Prompt]) -> tuple[Tensor, int]:
        """The price of the KL less the reward. By reward alone, a model that repeats one phrase would be best."""
        rows, rolled = self.roll_out(prompts, seed=0)
        rewards = self.shaped(self.scorer([row.result() for row in rows]).to(self.kl_weight), rolled)
        return (self.fitting.kl_weight * rolled.log_ratios.sum(dim=1) - rewards).mean(), len(rows)

    def configure_optimizers(self) -> Any:
        return self.adamw(self.fitting.learning_rate, rates={self.critic: self.fitting.value_learning_rate})


def _minibatches(rows: Sequence[Row], count: int) -> list[Tensor]:
    """Grouped by the length of the prompt, in random order. Rows repeat if they are too few, to keep DDP in step."""
    order = torch.tensor([len(row.prompt_ids) for row in rows]).add(torch.rand(len(rows))).argsort()
    parts = order.repeat(math.ceil(count / len(rows))).tensor_split(count)
    return [parts[at] for at in torch.randperm(count)]
