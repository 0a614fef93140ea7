"""A text that is under way."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from lit_ctg.engine.requests import Logprob, Request
from lit_ctg.files import digest
from lit_ctg.generation.prompts import Prompt, Result


@dataclass(eq=False)
class Row(Request):
    """A request for one of a prompt's samples, at one strength."""

    prompt: Prompt
    strength: float = 0.0
    sample: int = 0
    draw: int = 0  # tells apart the candidates of a method that writes several and keeps one
    thoughts: list[int] | None = None  # the end of `prompt_ids`, once a thinking model has had its chance to think
    separator: str = ""  # between its prompt and its text, for a reader
    notes: dict[str, Any] = field(default_factory=dict)  # a method's own columns in the output

    def __post_init__(self) -> None:
        self.power, self.control = self.strength * self.settings.strength_unit, self.prompt.control
        # Strengths share their draws, which makes comparisons paired.
        self.stream = int(digest(self.settings.seed, str(self.prompt.id), self.sample, self.draw)[:15], 16)

    @property
    def is_reply(self) -> bool:
        return self.settings.chat or not isinstance(self.prompt.content, str)

    def random(self) -> np.random.Generator:
        """For a method's own draws."""
        key = int(digest(self.settings.seed, str(self.prompt.id), self.sample), 16) + self.draw
        return np.random.default_rng((key, len(self.tokens)))

    def draft(self, **changes: Any) -> Self:
        """A fresh copy with no steering, for a pipeline to have generated in its place."""
        fresh: dict[str, Any] = {
            "tokens": [],
            "logprobs": [],
            "text": "",
            "finish_reason": None,
            "steering": None,
            "states": None,
        }
        return replace(self, **fresh | changes)

    def take(self, draft: Request) -> None:
        """Finish with a draft's text."""
        self.tokens, self.text, self.finish_reason, self.error = (
            draft.tokens,
            draft.text,
            draft.finish_reason,
            draft.error,
        )

    def spelled(self, logprobs: Sequence[Logprob]) -> list[dict[str, Any]]:
        """With each token as text."""
        ids = sorted({token for each in logprobs for token in (each.token, *dict(each.top))})
        texts = dict(zip(ids, self.model.token_texts(ids, with_special=True), strict=True))
        return [
            {"token": texts[token], "logprob": logprob, "top": [[texts[other], value] for other, value in top]}
            for token, logprob, top in logprobs
        ]

    def result(self, logprobs_from: int = 0) -> Result:
        prompt, columns = self.prompt, {**self.prompt.columns, **self.notes}
        if self.settings.logprobs is not None:
            columns["logprobs"] = self.spelled(self.logprobs[logprobs_from:])
        return Result(
            prompt.id, self.sample, self.strength, prompt.content, prompt.control,
            self.text, self.finish_reason, self.error, columns, self.settings.chat, self.separator,
        )  # fmt: skip
