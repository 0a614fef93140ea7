"""The CriticControl LightningModule."""

from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from itertools import cycle
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor

from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.files import digest
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.rows import Messages, Prompt, Result
from lit_ctg.generation.settings import Settings
from lit_ctg.generation.siblings import SiblingStepper
from lit_ctg.methods.critic.decoding import CriticStepper, Steering
from lit_ctg.methods.critic.explanation import Scored, token_values, word_boosts
from lit_ctg.methods.critic.guide import Guide
from lit_ctg.methods.critic.losses import clipped_value_loss, lambda_returns, probability_loss
from lit_ctg.methods.critic.networks import LinearCritic, MemoryCritic
from lit_ctg.methods.critic.options import CriticTraining
from lit_ctg.methods.critic.rollouts import Rollouts, invent_prompts, roll_out
from lit_ctg.methods.critic.settings import CriticSettings
from lit_ctg.methods.critic.topics import Affinities, checked_topic
from lit_ctg.methods.critic.view import View
from lit_ctg.models.hardware import Placement, inference
from lit_ctg.scoring.rewards import Reward
from lit_ctg.training.module import derived
from lit_ctg.training.shards import Shard
from lit_ctg.training.tracking import Bars


class CriticControl(Guide):
    """A frozen model samples texts, a reward scores them, and a critic learns to foresee that score."""

    training_options = ("fitting",)
    page = "lit_ctg.methods.critic.page"
    plot_name = "value_by_token"
    reward: Reward
    reward_bar: Tensor
    reward_spread: Tensor

    def __init__(
        self,
        backbone: str = "openai-community/gpt2",
        reward: Reward = Reward(),
        critic: Literal["memory", "linear"] = "memory",
        width: int = 256,
        rank: int = 32,
        invented_prompts: float = 0.5,
        fitting: CriticTraining = CriticTraining(),
        generation: CriticSettings = CriticSettings(),
        evaluation: Evaluation = Evaluation(),
        topics: list[str] | None = None,
        code: str = "An article about {control}.\n\n",
    ) -> None:
        """Configure the method.

        Args:
            backbone: A causal language model, by Hugging Face name or folder.
            reward: What to steer towards.
            critic: `memory` serves both rules. `linear` is the paper's, and serves `exact` alone.
            width: The critic's hidden size.
            rank: The size of the product between a state and a candidate token.
            invented_prompts: The share of rollouts whose prompt the backbone writes itself.
            fitting: The loss and the optimiser.
            generation: How a `sample` stage samples, and the checkpoint's defaults for `generate`.
            evaluation: What `validate` and `test` measure.
            topics: The topics to train on, in turn. The critic then takes any topic as its `control`.
            code: What the backbone reads before the prompt, for a critic with topics. {Control} is capitalised.
        """
        super().__init__(backbone, generation, evaluation)
        self.save_hyperparameters()
        self.backbone.need_causal("A critic")
        if not (0 < width <= 8192 and 0 < rank <= 8192 and 0 <= invented_prompts <= 1):
            raise UserError("model.width and model.rank must lie in 1 to 8192, and model.invented_prompts in 0 to 1.")
        if bool(topics) != reward.takes_control:
            raise UserError(
                "model.topics and {control} in the reward's description go together. Give both, or neither."
            )
        self.reward, self.invented_prompts, self.fitting = reward, invented_prompts, fitting
        self.topics = [checked_topic(self.backbone, topic) for topic in topics or []]
        self.takes_control, self.code = bool(topics), code
        self.view = View.of(self.backbone, is_linear=critic == "linear")
        self.critic: LinearCritic | MemoryCritic = (
            LinearCritic(self.view.features)
            if critic == "linear"
            else MemoryCritic(
                self.view.features, self.backbone.embedding_size, width, rank, fitting.dropout, bool(topics)
            )
        )
        # The paper's targets and clipping come from the critic as it was when the iteration began.
        self.old_critic = deepcopy(self.critic).requires_grad_(False).eval() if fitting.refresh_steps > 1 else None
        self.watched = ("train/value_loss", *["train/fast_head_loss"] * (critic == "memory"))
        self.register_buffer("reward_bar", torch.tensor(0.0))
        self.register_buffer("reward_spread", torch.tensor(0.0))  # zero until training has seen rollouts

    def check(self) -> dict[str, str]:
        self.rows("", next(iter(self.topics), None), truncate=True)
        return super().check()

    # Decoding

    def keys(self, tokens: Tensor, backbone: LocalBackbone) -> Tensor:
        return cast(MemoryCritic, self.critic).keys(backbone.embeddings[tokens], backbone.mean_embedding)

    @staticmethod
    def _all_keys(critic: Any, backbone: LocalBackbone) -> Tensor:
        with inference():
            return torch.cat([critic.keys(part, backbone.mean_embedding) for part in backbone.embeddings.split(4096)])

    @derived
    def vocabulary_keys(self) -> Tensor:
        return self._all_keys(self.critic, self.backbone)

    @cached_property
    def affinities(self) -> Affinities | None:
        return Affinities(self.backbone) if self.topics and isinstance(self.critic, MemoryCritic) else None

    def _place_frozen(self, placement: Placement) -> None:
        super()._place_frozen(placement)
        vars(self).pop("affinities", None)

    def check_settings(self, settings: Any) -> None:
        if settings.rule == "fast" and isinstance(self.critic, LinearCritic):
            raise UserError("The paper's linear critic has no fast head. Use it alone, with --rule exact.")

    def topic_code(self, settings: Any) -> str | None:
        return self.code if self.topics else None

    def steering(self, settings: CriticSettings, backbone: LocalBackbone, weight: float = 1.0) -> Steering:
        is_own, keys = backbone is self.backbone, None
        device, dtype = backbone.placement.device, torch.promote_types(backbone.placement.dtype, torch.float32)
        critic = self.critic if is_own else deepcopy(self.critic).to(device, dtype)  # a copy goes to the user's model
        if settings.rule == "fast":
            keys = self.vocabulary_keys if is_own else self._all_keys(critic, backbone)
        affinities = (self.affinities if is_own else Affinities(backbone)).of if self.affinities else None
        ends = torch.tensor(sorted(backbone.end_ids), dtype=torch.long, device=device)
        return Steering(critic, keys, settings, ends, affinities, weight)

    def steerings(self, settings: Any, backbone: LocalBackbone) -> list[Steering]:
        return [self.steering(settings, backbone)] if settings.candidate_count else []

    def stepper(self, settings: Any) -> Any:
        if settings.rule == "fast" or not settings.candidate_count:
            return super().stepper(settings)
        return CriticStepper(self.view.stepper(self.backbone, SiblingStepper), self.steerings(settings, self.backbone))

    def words(self, control: str | None = None) -> list[Scored]:
        """Words of one token, from the most favoured to the most avoided, with their mean boost in nats."""
        return word_boosts(self, control)

    def values(
        self, text: str, prompt: str | Messages = "", control: str | None = None, truncate: bool = False
    ) -> list[Scored]:
        """The text in pieces, each with sigmoid(V) once it has been read."""
        return token_values(self, text, prompt, control, truncate)

    def describe(self, settings: Any) -> dict[str, Any]:
        absolute = [power * settings.exponent for power in settings.powers]
        return {"candidates": settings.candidate_count, "absolute_strength": absolute}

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
        settings: Settings = rows[0].settings
        is_plain = not any(settings.powers) or not rows[0].settings.candidate_count  # type: ignore[attr-defined]
        stepper = partial(self.view.stepper, self.backbone) if is_plain else partial(self.stepper, settings)
        rollouts = roll_out(self.backbone, rows, stepper, self.view)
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
