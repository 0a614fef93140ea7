"""The score that a controller is trained to raise."""

from typing import Any, Literal, Self

from pydantic import PrivateAttr, ValidationInfo, field_validator, model_validator

from lit_ctg.evaluation.options import SENTIMENT_MODEL, ZERO_SHOT_MODEL
from lit_ctg.options import Options
from lit_ctg.plugins import STORED

CONTROL = "{control}"


class RewardPart(Options):
    """A classifier, unless `description`, `words` or `function` is given."""

    classifier: str = SENTIMENT_MODEL
    """A Hugging Face text classifier, by name or folder."""
    label: str = "positive"
    """The class to aim at."""
    description: str | None = None
    """A sentence that is true of the wanted text. {control} in it stands for a row's topic."""
    zero_shot_model: str = ZERO_SHOT_MODEL
    """The entailment model that reads `description`."""
    words: list[str] | str | None = None
    """Words or phrases to use, or a file with one on each line."""
    function: str | None = None
    """Your own `module.function`, from a list of texts to a number for each."""
    weight: float = 1.0
    """What the score is multiplied by. Below zero, the attribute is avoided."""
    reads: Literal["text", "whole", "both"] = "whole"
    """What is scored: the new text, the prompt with it, or the mean of the two."""
    output: Literal["log_odds", "logit"] = "log_odds"
    """The label's log-odds, or its raw logit as in the CriticControl paper."""
    _is_stored: bool = PrivateAttr(False)

    @field_validator("description", "words", "function")
    @classmethod
    def _not_blank(cls, value: Any) -> Any:
        if value is not None and not all(text.strip() for text in ([value] if isinstance(value, str) else value)):
            raise ValueError("A text here cannot be blank")
        return value

    @model_validator(mode="after")
    def _one_kind(self, info: ValidationInfo) -> Self:
        if len(self._given) > 1:
            raise ValueError(f"A reward has both {' and '.join(self._given)}. Move one of them to `plus`")
        if self.weight == 0 or self.words == []:
            raise ValueError("A reward with a weight of 0, or no words, never varies. Leave it out")
        self._is_stored |= info.context == STORED
        return self

    @property
    def _given(self) -> list[str]:
        return [name for name in ("description", "words", "function") if getattr(self, name) is not None]

    @property
    def kind(self) -> str:
        return self._given[0] if self._given else "classifier"

    @property
    def model(self) -> str | None:
        return {"classifier": self.classifier, "description": self.zero_shot_model}.get(self.kind)

    @property
    def is_stored(self) -> bool:
        """Whether it came from a checkpoint or an output file, which cannot ask for code to run or a file to open."""
        return self._is_stored


class Reward(RewardPart):
    plus: list[RewardPart] = []
    """Further rewards, each with the options above. The weighted scores are summed."""

    @property
    def parts(self) -> list[RewardPart]:
        return [self, *self.plus]

    @property
    def takes_control(self) -> bool:
        return any(CONTROL in (part.description or "") for part in self.parts)

    @property
    def is_one_class(self) -> bool:
        """Whether `classifier` and `label` say all that is aimed at."""
        return self.kind == "classifier" and self.weight > 0 and not self.plus

    def saved(self) -> dict[str, Any]:
        """The form that is written beside an output."""
        always = self.model_dump(include={"classifier", "label", "reads", "output"})
        return always | self.model_dump(exclude_defaults=True)
