"""What an engine is asked to generate, and what it fills in."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from lit_ctg.engine.steering import Steering
from lit_ctg.generation.settings import Settings
from lit_ctg.models.language import LanguageModel


class Logprob(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens in its place


class Output(NamedTuple):
    """Of one pass over B rows."""

    logits: Tensor  # [B, V]
    hidden: dict[int, Tensor]  # by layer: the states [B, L, D] at each row's last positions


class Batch(Protocol):
    """A model's state for rows that start together. A method that changes what the model reads brings its own."""

    def start(self, requests: Sequence[Any], layers: Sequence[int], window: int) -> Output:
        """Read the prompts, and keep the states of some layers at so many of their last positions."""

    def step(self, tokens: Tensor, layers: Sequence[int]) -> Output:
        """Append one token [B] to each row."""

    def keep(self, index: Tensor) -> None:
        """Go on with these rows only, in this order."""


@dataclass(eq=False)
class Request:
    """One text being generated. It owns its settings and its random stream, so its batch cannot change it."""

    model: LanguageModel
    prompt_ids: list[int]
    settings: Settings
    _: KW_ONLY
    stream: int = 0  # the key of its random draws, below 2**63
    steering: Steering | None = None
    power: float = 0.0
    control: Any = None  # what its steering is told of it
    batch: Callable[[], Batch] | None = None
    banned: Sequence[Sequence[int]] = ()  # runs of tokens that it may not write
    until: Callable[[list[int]], bool] | None = None  # ends it, given its tokens
    states: list[Tensor] | None = None  # given a list, it gets the states [L, F] that its steering reads

    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    error: str | None = None

    @property
    def layers(self) -> Sequence[int]:
        return self.steering.layers if self.steering else ()

    @property
    def prompt_window(self) -> int:
        return self.steering.prompt_window if self.steering else 1

    @property
    def longest(self) -> int:
        """The most tokens that it can come to."""
        return len(self.prompt_ids) + self.settings.max_new_tokens

    def cancel(self) -> None:
        """Stop work on it at the next step."""
        self.finish_reason = self.finish_reason or "cancelled"

    def settle(self, text: str) -> None:
        """Take the part of all its text so far that can no longer change."""
        stops = self.settings.stop
        if found := [text.index(stop) for stop in stops if stop in text]:
            self.text, self.finish_reason = text[: min(found)], "stop"
        elif self.finish_reason:
            self.text = text
        else:
            held = max((n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n])), default=0)
            self.text = max(self.text, text[: len(text) - held], key=len)
