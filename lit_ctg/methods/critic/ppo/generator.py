"""A model that PPO has tuned."""

from torch import Tensor

from lit_ctg.engine.steering import Follower, Steering, Step
from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.backbone import LocalBackbone, Snapshot
from lit_ctg.generation.generator import TextGenerator
from lit_ctg.generation.rows import Row
from lit_ctg.generation.settings import Settings
from lit_ctg.methods.critic.ppo.options import PPOTraining
from lit_ctg.models.holder import derived
from lit_ctg.models.tuned import trainable
from lit_ctg.scoring.rewards import Reward


class TunedPolicy(TextGenerator[Settings]):
    training_state = ("critic", "kl_weight", "usual_length", "ladder")
    reward: Reward

    def __init__(
        self,
        backbone: str = "openai-community/gpt2",
        reward: Reward = Reward(),
        lora_rank: int = 16,
        invented_prompts: float = 0.5,
        fitting: PPOTraining = PPOTraining(),
        generation: Settings = Settings(),
        evaluation: Evaluation = Evaluation(),
    ) -> None:
        """Configure the method.

        Args:
            backbone: A causal language model, by Hugging Face name or folder.
            reward: What to steer towards.
            lora_rank: The rank of the adapter on every linear layer. 0 tunes the layers themselves.
            invented_prompts: The share of rollouts whose prompt the backbone writes itself.
            fitting: The rollouts, the losses and the optimiser.
            generation: The checkpoint's defaults for `generate`. Rollouts take their length and `chat` from here.
            evaluation: What `validate` and `test` measure.
        """
        super().__init__(backbone, generation, evaluation)
        self.keep_arguments(locals())
        self.backbone.need_causal("PPO")
        if not (0 <= lora_rank <= 1024 and 0 <= invented_prompts <= 1):
            raise UserError("model.lora_rank must lie in 0 to 1024, and model.invented_prompts in 0 to 1.")
        if reward.takes_control:
            raise UserError("PPO tunes a model to one aim. Write the topic in place of {control}.")
        self.reward, self.invented_prompts, self.fitting = reward, invented_prompts, fitting
        self.policy = trainable(self.backbone, lora_rank)
        self.backbone.centre_head(self.policy)

    @derived
    def tuned(self) -> LocalBackbone:
        return Snapshot(self.backbone, self.policy)

    def steering(self, settings: Settings) -> Steering:
        return _Blend(self.tuned)

    def route(self, row: Row) -> None:
        if row.power == 1:
            row.model, row.steering = self.tuned, None


class _Blend(Steering):
    """The backbone's logits at power 0, and the tuned model's at 1."""

    def __init__(self, tuned: LocalBackbone) -> None:
        super().__init__()
        self.followers = [Follower(tuned)]

    def apply(self, logits: Tensor, step: Step) -> Tensor:
        return logits.lerp_(step.followers[0], step.power)
