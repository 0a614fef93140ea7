"""The options of `generate`, shared by the shell and Python."""

import json
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from lit_ctg.errors import UserError
from lit_ctg.options import Options
from lit_ctg.plugins import STORED

# How an API is called, which has no bearing on the text.
OPERATIONAL = (
    "api_key_variable",
    "api_concurrency",
    "api_timeout",
    "api_retries",
    "api_thinking_tokens",
    "budget_requests",
    "budget_tokens",
)
# The options that an endpoint is sent, under the same names, where the user has set them.
SENT = ("temperature", "top_p", "logit_bias")


def json_object(value: Any) -> Any:
    """An option that the shell gives as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("""Give a JSON object, such as '{"reasoning_effort": "low"}'""") from None


class Settings(Options):
    """How to generate. A method subclasses this in its own `settings.py` to add options."""

    costly: ClassVar[tuple[str, ...]] = ()  # options that multiply the work, which a server's clients may not set

    max_new_tokens: int = Field(25, ge=1)
    """The most tokens to write."""
    min_new_tokens: int = Field(0, ge=0)
    """The text cannot end by itself before this many tokens."""
    strength: list[float] = Field([1.0], min_length=1)
    """0 is no control and 1 is the checkpoint's tuned setting. Give several to get a text for each."""
    strength_unit: float = 1.0
    """What strength 1 means, in the method's own terms. `tune` sets it."""
    temperature: float = Field(1.0, ge=0)
    """0 is greedy."""
    top_p: float = Field(0.9, gt=0, le=1)
    """Sample from the likeliest tokens that together hold this probability. 1 is all."""
    top_k: int = Field(0, ge=0)
    """Sample from this many of the likeliest tokens. 0 is all."""
    min_p: float = Field(0.0, ge=0, le=1)
    """Sample only tokens that are at least this share as likely as the likeliest. 0 is off."""
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    """Above 1, it lowers every token that is in the prompt or the text, as in transformers. Default: the model's."""
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    """Taken from the logit of each token that has been written."""
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    """Taken from a token's logit for each time that it has been written."""
    logit_bias: dict[int, float] = {}
    """Amounts from -100 to 100 to add to some tokens' logits, as JSON: {"50256": -100}."""
    logprobs: int | None = Field(None, ge=0, le=20)
    """Add a column with each new token's log-probability, and so many of the likeliest tokens in its place."""
    prompt_logprobs: bool = False
    """With --logprobs, add such a column for the prompt too."""
    no_repeat_ngram_size: int = Field(0, ge=0)
    """Never write the same n tokens twice. 0 is off."""
    stop: list[str] = []
    """End the text just before any of these strings."""
    num_samples: int = Field(1, ge=1)
    """Texts for each prompt and strength."""
    seed: int = 0
    """With a row's id and sample number, this fixes its random draws."""
    chat: bool = False
    """Send each prompt as a user's turn, in the model's chat template."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, as JSON. With {"enable_thinking": false}, Qwen3 and SmolLM3 do not think."""
    max_thinking_tokens: int = Field(1024, ge=1)
    """The most tokens that a thinking model spends before its reply. They are not steered."""
    model_defaults: bool = True
    """Apply the penalties and bans in the model's own generation config, as transformers does."""
    truncate: bool = False
    """Cut the start of a prompt that does not fit the model's context, instead of refusing it."""
    batch_size: int = Field(64, ge=1)
    """The most texts to write at once. It changes the speed and not the text."""

    @property
    def powers(self) -> list[float]:
        """The strengths in the method's own terms."""
        return [strength * self.strength_unit for strength in self.strength]

    @field_validator("strength", "stop", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [value]

    _parsed = field_validator("chat_template_kwargs", "logit_bias", mode="before")(json_object)

    @field_validator("logit_bias")
    @classmethod
    def _bounded(cls, biases: dict[int, float]) -> dict[int, float]:
        if any(token < 0 or abs(bias) > 100 for token, bias in biases.items()):
            raise ValueError("Give token ids, each with an amount from -100 to 100")
        return biases

    @field_validator("stop")
    @classmethod
    def _not_empty(cls, stops: list[str]) -> list[str]:
        if not all(stops):
            raise ValueError("A stop string cannot be empty")
        return stops

    @field_validator("strength")
    @classmethod
    def _distinct(cls, strengths: list[float]) -> list[float]:
        return list(dict.fromkeys(strengths))


ROW_OPTIONS = set(Settings.model_fields)


class MixSettings(Settings):
    """With several checkpoints."""

    mix: list[float] = []
    """Each checkpoint's own strength, in their order. --strength multiplies them all. By default each has 1."""

    def weights(self, count: int) -> list[float]:
        if self.mix and len(self.mix) != count:
            raise UserError(f"--mix has {len(self.mix)} numbers for {count} checkpoints. Give one for each.")
        return self.mix or [1.0] * count


class ApiSettings(Settings):
    """With a backbone behind an OpenAI-compatible API."""

    api_url: str | None = None
    """The endpoint, such as http://localhost:8000/v1. The prompts and texts are sent to it."""
    api_model: str | None = None
    """The model to ask for there."""
    api: Literal["chat", "completions"] = "chat"
    """The kind of endpoint."""
    api_key_variable: str | None = None
    """The name of the environment variable that holds this endpoint's key. By default no key is sent."""
    instruction: str = ""
    """Words for the model: in a chat's system turn, or before a plain prompt."""
    prefill: bool = False
    """Send the text so far as the start of the assistant's turn. llama-server continues it; OpenAI's API does not."""
    api_extra: dict[str, Any] | None = None
    """Further fields for each request, as JSON: {"reasoning_effort": "low"}."""
    api_thinking_tokens: int = Field(4096, ge=0)
    """Tokens added to each request's limit once the model is seen to reason."""
    api_concurrency: int = Field(8, ge=1, le=256)
    """The most requests at once."""
    api_timeout: float = Field(60, gt=0)
    """Seconds to wait for a reply."""
    api_retries: int = Field(4, ge=0)
    """Further tries after a time-out, a rate limit or a server's error."""
    budget_requests: int | None = Field(None, ge=0)
    """Send no more requests than this. Retries and cached replies do not count."""
    budget_tokens: int | None = Field(None, ge=0)
    """Send no request once so many prompt and generated tokens are used. Those under way still finish."""

    _chosen: frozenset[str] = frozenset()  # of SENT

    def model_post_init(self, context: Any) -> None:
        """A config gives every option, so only one that differs from its default is known to be the user's."""
        if context != STORED:
            fields = type(self).model_fields
            self._chosen = frozenset(name for name in SENT if getattr(self, name) != fields[name].default)

    def replace(self, **values: Any) -> Self:
        replaced = super().replace(**values)
        replaced._chosen = self._chosen | values.keys() & set(SENT)
        return replaced

    def sent(self) -> dict[str, Any]:
        """The user's own fields of a request. Providers reject options that others take, so no default is sent."""
        return self.model_dump(mode="json", include=set(self._chosen), exclude_none=True) | (self.api_extra or {})

    _parsed_extra = field_validator("api_extra", mode="before")(json_object)

    @model_validator(mode="before")
    @classmethod
    def _no_stored_address(cls, values: Any, info: ValidationInfo) -> Any:
        """A checkpoint may have been trained against an endpoint, but it cannot name one to call."""
        if info.context == STORED and isinstance(values, dict):
            return {name: value for name, value in values.items() if name not in ApiSettings.own_fields()}
        return values

    @staticmethod
    def own_fields() -> set[str]:
        return ApiSettings.model_fields.keys() - Settings.model_fields.keys()
