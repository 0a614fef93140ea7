"""Generating with critics: one, or several at once."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import nn

from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.generator import Prompts, TextGenerator
from lit_ctg.generation.prompts import Prompt
from lit_ctg.generation.rows import Row
from lit_ctg.generation.settings import MixSettings, Settings
from lit_ctg.methods.critic.decoding import Booster, CriticSteering
from lit_ctg.methods.critic.processor import CriticProcessor
from lit_ctg.methods.critic.topics import checked_topic, coded
from lit_ctg.methods.critic.view import View
from lit_ctg.models.hardware import Placement


class Guide[Own: Settings](TextGenerator[Own]):
    view: View

    def boosters(self, settings: Own, backbone: LocalBackbone) -> list[Booster]:
        raise NotImplementedError

    def topic_code(self, settings: Own) -> str | None:
        """The template of what goes before the prompt. None where no topic is steered to."""
        raise NotImplementedError

    def steering(self, settings: Own) -> CriticSteering:
        return CriticSteering(self.view, self.boosters(settings, self.backbone))

    def encode(self, prompt: Prompt, settings: Own, strength: float) -> list[int]:
        if not strength or (code := self.topic_code(settings)) is None:
            return super().encode(prompt, settings, strength)
        topic = checked_topic(self.backbone, prompt.control)
        # Steering away from a topic must not begin by naming it.
        return self.backbone.encode_after(coded(code, topic) if strength > 0 else "", prompt, settings)

    def rows(self, prompts: Prompts, control: str | None = None, **options: Any) -> list[Row]:
        rows = super().rows(prompts, control, **options)
        spellings = cache(self.backbone.spellings)
        for row in rows:
            if row.strength > 0 and (code := self.topic_code(self.settings_of(row))):
                # A model likes to repeat what it has read.
                row.banned = spellings(coded(code, str(row.prompt.control)).strip())
        return rows

    def logits_processor(self, model: Any, strength: float = 1.0, control: str | None = None, **options: Any) -> Any:
        """For `model.generate(..., logits_processor=[...])`. The model is the backbone, and is not loaded again."""
        settings = self.generation.replace(**options, strength=strength)
        if getattr(settings, "rule", "fast") != "fast":
            raise UserError("A logits processor has only the fast rule. Use this critic's own generate.")
        self.check_settings(settings)
        if self.topic_code(settings) is not None:
            control = checked_topic(self.backbone, control)
        elif control:
            raise UserError("This critic has one fixed aim and takes no control text. Leave it out.")
        steering = CriticSteering(self.view, self.boosters(settings, self.backbone.borrowing(model)))
        return CriticProcessor(model, steering, settings.powers[0], control)

    def join(self, others: Sequence[TextGenerator[Any]]) -> TextGenerator[Any]:
        return Panel([self, *others])


class Panel(Guide[MixSettings]):
    """Several critics on one pass of their backbone. Each keeps its own decoding options, and their boosts add."""

    def __init__(self, critics: Sequence[Any]) -> None:
        first = critics[0]
        shared = {name: getattr(first.generation, name) for name in Settings.model_fields}
        super().__init__(first.backbone.name, MixSettings(**shared | {"strength_unit": 1}), Evaluation())
        self.backbone = self.needed["backbone"] = first.backbone
        for critic in critics:
            if not isinstance(critic, Guide):
                raise UserError(f"A critic cannot be mixed with a {critic.method}. Give critics alone.")
            if critic.backbone.revision != self.backbone.revision:
                raise UserError(
                    f"The critics were trained on different models: {self.backbone.name} and {critic.backbone.name}. "
                    "Train them on one."
                )
            critic.check_settings(critic.generation.replace(rule="fast"))
            critic.backbone = critic.needed["backbone"] = self.backbone
        self.critics: Any = nn.ModuleList(critics)
        self.view, self.takes_control = first.view, any(critic.takes_control for critic in critics)

    def _place_frozen(self, placement: Placement) -> None:
        for module in self.critics:
            module._place_frozen(placement)
        super()._place_frozen(placement)

    def check_settings(self, settings: MixSettings) -> None:
        settings.weights(len(self.critics))

    def _active(self, settings: MixSettings) -> list[tuple[Any, float]]:
        return [pair for pair in zip(self.critics, settings.weights(len(self.critics)), strict=True) if pair[1]]

    def topic_code(self, settings: MixSettings) -> str | None:
        codes = [critic.code if weight > 0 else "" for critic, weight in self._active(settings) if critic.topics]
        return codes[0] if codes else None

    def boosters(self, settings: MixSettings, backbone: LocalBackbone) -> list[Booster]:
        return [
            critic.booster(critic.generation.replace(rule="fast"), backbone, weight * critic.generation.strength_unit)
            for critic, weight in self._active(settings)
            if critic.generation.replace(rule="fast").candidate_count
        ]

    def describe(self, settings: MixSettings) -> dict[str, Any]:
        weights = torch.tensor(settings.weights(len(self.critics)), dtype=torch.float64)
        units = [critic.generation.strength_unit * critic.generation.exponent for critic in self.critics]
        return {
            "rewards": [critic.reward.saved() for critic in self.critics],
            "absolute_strength": [(power * weights * weights.new_tensor(units)).tolist() for power in settings.powers],
        }
