"""The CriticControl LightningModule."""

from copy import deepcopy
from typing import Any, Literal, cast

import torch
from torch import Tensor

from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.settings import Settings
from lit_ctg.generation.steppers import CausalStepper
from lit_ctg.methods.critic.decoding import CriticStepper
from lit_ctg.methods.critic.losses import clipped_value_loss, lambda_returns, probability_loss
from lit_ctg.methods.critic.networks import LinearCritic, MemoryCritic
from lit_ctg.methods.critic.rollouts import Rollouts, invent_prompts, roll_out
from lit_ctg.methods.critic.settings import CriticSettings
from lit_ctg.methods.critic.training import CriticTraining
from lit_ctg.models.hardware import inference
from lit_ctg.scoring.classifier import Classifier
from lit_ctg.scoring.rewards import Reward, score
from lit_ctg.training.controller import Controller
from lit_ctg.training.module import derived
from lit_ctg.training.shards import Shard

PROMPT_WINDOW = 12  # how many of the prompt's last states the critic's memory starts from


class CriticControl(Controller):
    """A frozen model samples texts, a reward scores them, and a critic learns to foresee that score."""

    training_options = ("fitting",)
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
        """
        super().__init__(backbone, generation, evaluation)
        self.save_hyperparameters()
        self.backbone.need_causal("A critic")
        if not (0 < width <= 8192 and 0 < rank <= 8192 and 0 <= invented_prompts <= 1):
            raise UserError("model.width and model.rank must lie in 1 to 8192, and model.invented_prompts in 0 to 1.")
        self.reward, self.invented_prompts, self.fitting = reward, invented_prompts, fitting
        config = self.backbone.config.get_text_config()
        depth, is_linear = config.num_hidden_layers, critic == "linear"
        embedding = self.backbone.embedding_size
        # A middle layer holds the tone best; the last knows which tokens may come next.
        self.layers = [depth] if is_linear else sorted({round(0.6 * depth), depth})
        self.features = config.hidden_size * (len(self.layers) - 1) + embedding
        self.prompt_window = 1 if is_linear else PROMPT_WINDOW
        self.critic: LinearCritic | MemoryCritic = (
            LinearCritic(self.features)
            if is_linear
            else MemoryCritic(self.features, embedding, width, rank, fitting.dropout)
        )
        # The paper's targets and clipping come from the critic as it was when the iteration began.
        self.old_critic = deepcopy(self.critic).requires_grad_(False).eval() if fitting.refresh_steps > 1 else None
        self.register_buffer("reward_bar", torch.tensor(0.0))
        self.register_buffer("reward_spread", torch.tensor(0.0))  # zero until training has seen rollouts

    def check(self) -> dict[str, str]:
        classifier = self.helper(Classifier, self.reward.classifier)
        classifier.sides(self.reward.label)
        self.rows("", truncate=True)
        return super().check() | {"reward model": classifier.revision}

    # Decoding

    def keys(self, tokens: Tensor) -> Tensor:
        embeddings = self.backbone.embeddings[tokens]
        return cast(MemoryCritic, self.critic).keys(embeddings, self.backbone.mean_embedding)

    @derived
    def vocabulary_keys(self) -> Tensor:
        tokens = torch.arange(len(self.backbone.embeddings), device=self.device)
        with inference():
            return torch.cat([self.keys(part) for part in tokens.split(4096)])

    def check_settings(self, settings: Any) -> None:
        if settings.rule == "fast" and isinstance(self.critic, LinearCritic):
            raise UserError("The paper's linear critic has no fast head. Use --rule exact.")

    def stepper(self, settings: Any) -> Any:
        if not settings.candidate_count:
            return self._plain_stepper()
        keys = self.vocabulary_keys if settings.rule == "fast" else None
        return CriticStepper(self.backbone, self.layers, self.prompt_window, self.critic, keys, settings)

    def _plain_stepper(self) -> CausalStepper:
        return CausalStepper(self.backbone, self.layers, self.prompt_window)

    def describe(self, settings: Any) -> dict[str, Any]:
        absolute = [power * settings.exponent for power in settings.powers]
        return {"candidates": settings.candidate_count, "absolute_strength": absolute}

    # Rollouts

    def sample_step(self, shard: Shard) -> dict[str, Tensor]:
        prompts = shard.prompts()
        invented = round(self.invented_prompts * len(prompts))
        prompts[:invented] = invent_prompts(self.backbone, prompts[:invented], self.generation.replace(seed=self.seed))
        rows = self.rows(prompts, truncate=True, seed=self.seed)
        settings: Settings = rows[0].settings
        stepper = (lambda: self.stepper(settings)) if any(settings.strength) else self._plain_stepper
        rollouts = roll_out(self.backbone, rows, stepper, self.prompt_window, self.features)
        if error := next((row.error for row in rows if row.error), None):
            raise UserError(f"A rollout failed. {error}")
        rewards = score(self.reward, self.helper(Classifier, self.reward.classifier), [row.result() for row in rows])
        if len(rewards) >= 16 and rewards.std() == 0:
            raise UserError(NO_SIGNAL)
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
        reading = self.critic(batch.states, batch.is_real)
        values = batch.steps(reading.value)
        old = batch.steps(self.old_critic(batch.states, batch.is_real).value) if self.old_critic else values.detach()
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
            ahead = values.detach() + (batch.steps(reading.query) * self.keys(batch.tokens)).sum(dim=-1)
            losses["fast_head"] = loss(ahead, ahead.detach())
        return losses

    def training_step(self, batch: Rollouts, batch_idx: int) -> Tensor:
        if self.old_critic and self.global_step % self.fitting.refresh_steps == 0:
            self.old_critic.load_state_dict(self.critic.state_dict())
        losses = self.losses(batch, self.fitting.lam)
        self.log_dict({f"train/{name}_loss": loss for name, loss in losses.items()})
        return torch.stack(list(losses.values())).sum()

    def held_out_loss(self, batch: Rollouts) -> tuple[Tensor, Tensor]:
        """Against the rewards themselves, which the critic cannot move."""
        return torch.stack(list(self.losses(batch, lam=1.0).values())).sum(), batch.steps(batch.is_real).sum()

    def configure_optimizers(self) -> Any:
        return self.adamw(self.fitting.learning_rate, self.fitting.weight_decay, self.fitting.schedule == "linear")


NO_SIGNAL = (
    "Every rollout got the same reward, so there is nothing to learn. Check model.reward and the sampling settings."
)
