"""A trained critic, which steers its backbone."""

from copy import deepcopy
from functools import cached_property
from typing import Any, Literal, cast

import torch
from torch import Tensor

from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.prompts import Messages
from lit_ctg.methods.critic.decoding import Booster
from lit_ctg.methods.critic.explanation import Scored, token_values, word_boosts
from lit_ctg.methods.critic.guide import Guide
from lit_ctg.methods.critic.networks import LinearCritic, MemoryCritic
from lit_ctg.methods.critic.options import CriticTraining
from lit_ctg.methods.critic.settings import CriticSettings
from lit_ctg.methods.critic.topics import Affinities, checked_topic
from lit_ctg.methods.critic.view import View
from lit_ctg.models.hardware import Placement, inference
from lit_ctg.models.holder import derived
from lit_ctg.scoring.rewards import Reward


class Critic(Guide[CriticSettings]):
    page = "lit_ctg.methods.critic.page"
    training_state = ("old_critic", "reward_bar", "reward_spread")
    reward: Reward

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
        self.keep_arguments(locals())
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

    def keys(self, tokens: Tensor, backbone: LocalBackbone) -> Tensor:
        return cast(MemoryCritic, self.critic).keys(backbone.embeddings[tokens], backbone.mean_embedding)

    @staticmethod
    def _all_keys(critic: Any, backbone: LocalBackbone) -> Tensor:
        with inference():
            return torch.cat([critic.keys(part, backbone.mean_embedding) for part in backbone.embeddings.split(1024)])

    @derived
    def vocabulary_keys(self) -> Tensor:
        return self._all_keys(self.critic, self.backbone)

    @cached_property
    def affinities(self) -> Affinities | None:
        return Affinities(self.backbone) if self.topics and isinstance(self.critic, MemoryCritic) else None

    def _place_frozen(self, placement: Placement) -> None:
        super()._place_frozen(placement)
        vars(self).pop("affinities", None)

    def check_settings(self, settings: CriticSettings) -> None:
        if settings.rule == "fast" and isinstance(self.critic, LinearCritic):
            raise UserError("The paper's linear critic has no fast head. Use it alone, with --rule exact.")

    def topic_code(self, settings: CriticSettings) -> str | None:
        return self.code if self.topics else None

    def booster(self, settings: CriticSettings, backbone: LocalBackbone, weight: float = 1.0) -> Booster:
        is_own, keys = backbone is self.backbone, None
        device, dtype = backbone.placement.device, torch.promote_types(backbone.placement.dtype, torch.float32)
        critic = self.critic if is_own else deepcopy(self.critic).to(device, dtype)  # a copy goes to the user's model
        if settings.rule == "fast":
            keys = self.vocabulary_keys if is_own else self._all_keys(critic, backbone)
        affinities = (self.affinities if is_own else Affinities(backbone)).of if self.affinities else None
        is_end = torch.isin(torch.arange(len(backbone.embeddings)), torch.tensor(list(backbone.end_ids))).to(device)
        return Booster(critic, keys, settings, is_end, affinities, weight)

    def boosters(self, settings: CriticSettings, backbone: LocalBackbone) -> list[Booster]:
        return [self.booster(settings, backbone)] if settings.candidate_count else []

    def words(self, control: str | None = None) -> list[Scored]:
        """Words of one token, from the most favoured to the most avoided, with their mean boost in nats."""
        return word_boosts(self, control)

    def values(
        self, text: str, prompt: str | Messages = "", control: str | None = None, truncate: bool = False
    ) -> list[Scored]:
        """The text in pieces, each with sigmoid(V) once it has been read."""
        return token_values(self, self.booster(self.generation, self.backbone), text, prompt, control, truncate)

    def describe(self, settings: CriticSettings) -> dict[str, Any]:
        absolute = [power * settings.exponent for power in settings.powers]
        return {"candidates": settings.candidate_count, "absolute_strength": absolute}
