"""Prompts as a local language model reads them."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from lit_ctg.errors import TooLongError, UserError
from lit_ctg.generation.prompts import Messages, Prompt, as_turns, check_unicode, with_system
from lit_ctg.generation.rows import Row
from lit_ctg.generation.settings import Settings
from lit_ctg.models.hardware import Placement
from lit_ctg.models.language import LanguageModel
from lit_ctg.models.pretrained import Pretrained
from lit_ctg.models.tuned import frozen_copy

Encode = Callable[[Prompt, Any, float], list[int]]  # a prompt's ids at a strength


class LocalBackbone(LanguageModel):
    def borrowing(self, model: Any) -> LocalBackbone:
        """This backbone, around a copy of it that the user has loaded."""
        own, given = self.config.get_text_config(), model.config.get_text_config()
        for key in ("model_type", "vocab_size", "hidden_size", "num_hidden_layers"):
            if getattr(own, key) != getattr(given, key):
                raise UserError(f"The model has another {key} than {self.name}, which was trained with. Pass that one.")
        borrowed = LocalBackbone(self.name, self.revision, Placement(model.device, model.dtype))
        borrowed.model = model
        return borrowed

    def rows(self, prompts: Sequence[Prompt], settings: Settings, encode: Encode | None = None) -> list[Row]:
        """One row for each prompt, sample and strength. Every prompt is checked here, before any work."""
        encode = encode or (lambda prompt, *_: self.fit(self.encode(prompt, settings), settings))
        if settings.logit_bias and not getattr(settings, "api_url", None):
            self.check_ids(settings.logit_bias)
        rows = []
        for number, prompt in enumerate(prompts, start=1):
            try:
                ids = {strength: encode(prompt, settings, strength) for strength in settings.strength}
            except UserError as error:
                raise type(error)(f"Row {number} (id {prompt.id}): {error}") from None
            for sample in range(settings.num_samples):
                rows += [Row(self, ids[strength], settings, prompt, strength, sample) for strength in ids]
        return rows

    def check_ids(self, ids: Collection[int]) -> None:
        if not 0 <= min(ids) <= max(ids) < (size := self.config.get_text_config().vocab_size):
            raise UserError(f"A token id is not in the vocabulary of {self.name}. Give ids from 0 to {size - 1}.")

    def encode(self, prompt: Prompt, settings: Settings = Settings(), continued: str = "") -> list[int]:
        """`continued` is new text that already follows the prompt."""
        content, tokenizer = prompt.content, self.tokenizer
        check_unicode(content)
        if prompt.ids and not continued:
            return list(prompt.ids)
        if continued.endswith("\n"):  # line breaks at the very end would merge into a token that text seldom has
            ids = self.encode(prompt, settings, f"{continued}A")
            if tokenizer.decode(ids[-1:]) == "A":
                return ids[:-1]
        if isinstance(content, str) and not settings.chat:
            start = [] if content or tokenizer.encode("") else [self.start_id]
            return start + tokenizer.encode(content + continued, verbose=False) or [self.start_id]
        opening = self.render(as_turns(content), settings.chat_template_kwargs)
        return tokenizer.encode(opening + continued, add_special_tokens=False, verbose=False)

    def encode_after(self, cue: str, prompt: Prompt, settings: Settings) -> list[int]:
        """The prompt with a cue before it or, in a chat, in the system turn. Truncation spares a plain prompt's cue."""
        content = prompt.content
        if not cue:
            return self.fit(self.encode(prompt, settings), settings)
        if isinstance(content, str) and not settings.chat:
            check_unicode(cue + content)
            before = self.tokenizer.encode(cue)
            own = self.tokenizer.encode(cue + content, verbose=False)
            shared = next(
                (at for at, pair in enumerate(zip(before, own, strict=False)) if pair[0] != pair[1]), len(before)
            )
            return own[:shared] + self.fit(own[shared:], settings, reserved=shared) or [self.start_id]
        return self.fit(self.encode(replace(prompt, content=self.cued(content, cue, settings)), settings), settings)

    def cued(self, content: str | Messages, cue: str, settings: Settings) -> Messages:
        """The cue joins the system turn or, where the template refuses or drops one, the first turn."""
        with suppress(UserError):
            if cue.strip() in self.render(turns := with_system(content, cue.strip()), settings.chat_template_kwargs):
                return turns
        first, *others = as_turns(content)
        return [first | {"content": f"{cue.strip()}\n\n{first['content']}"}, *others]

    def spellings(self, text: str) -> list[list[int]]:
        """The text's tokens at the start of a line, and after a space."""
        return self.tokenizer([text, f" {text}"], add_special_tokens=False)["input_ids"] if text else []

    def fit(self, ids: list[int], settings: Settings, reserved: int = 0) -> list[int]:
        """The prompt as the model will read it."""
        room = self.context - reserved - (0 if self.config.is_encoder_decoder else settings.max_new_tokens)
        if len(ids) <= room:
            return ids
        if settings.truncate and room > 0:
            return self.last(ids, room)
        remedy = "Shorten it, lower --max_new_tokens, or pass --truncate." if room > 0 else "Lower --max_new_tokens."
        raise TooLongError(
            f"{len(ids)} prompt tokens and {settings.max_new_tokens} new ones exceed "
            f"the context of {self.name}, {self.context} tokens. {remedy}"
        )

    def last(self, ids: list[int], count: int) -> list[int]:
        """At most so many tokens from the end. A start token stays, as many models fail without one."""
        start = ids[:1] * (len(ids) > count > 1 and ids[0] == self.tokenizer.bos_token_id)
        return start + ids[len(start) - count :]


class Snapshot(LocalBackbone):
    """A model that is being tuned from `origin`, as it is now: frozen, and as fast as a backbone."""

    def __init__(self, origin: Pretrained, tuned: nn.Module) -> None:
        super().__init__(origin.name, origin.pinned, origin.placement)
        self.revision, self.config, self.tokenizer, self.tuned = origin.revision, origin.config, origin.tokenizer, tuned

    def load(self, **options: Any) -> Any:
        return frozen_copy(self.tuned, self.placement.dtype)
