"""A local language model that continues text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import transformers
from torch import Tensor, nn

from lit_ctg.errors import UserError
from lit_ctg.generation import loop
from lit_ctg.generation.probing import Batching, batching_of
from lit_ctg.generation.rows import Messages, Prompt, Row, as_turns, check_unicode, with_system
from lit_ctg.generation.settings import Settings
from lit_ctg.generation.steppers import CausalStepper, Seq2SeqStepper
from lit_ctg.generation.thinking import think
from lit_ctg.models.abilities import Thinking, has_rules, rules_for
from lit_ctg.models.frozen import centre_logits
from lit_ctg.models.hardware import Placement, widened
from lit_ctg.models.pretrained import Pretrained, by_length
from lit_ctg.models.tuned import frozen_copy

BATCH_TOKENS = 32_768  # long prompts go in smaller batches, which bounds the cache's memory
Encode = Callable[[Prompt, Settings, float], list[int]]  # a prompt's ids at a strength


def batches(rows: Sequence[Row], drafts: int = 1) -> Iterator[list[Row]]:
    """Rows of similar length. Each stands for so many `drafts`."""
    lengths = [(len(row.prompt_ids) + row.settings.max_new_tokens) * drafts for row in rows]
    for batch in by_length(lengths, max(1, rows[0].settings.batch_size // drafts) if rows else 1, BATCH_TOKENS):
        yield [rows[index] for index in batch]


class LocalBackbone(Pretrained):
    def model_class(self) -> Any:
        if self.config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        is_wrapper = self.config.get_text_config() is not self.config  # of a language model and a vision tower
        if is_wrapper and type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    def prepare(self, model: Any) -> None:
        reads_both_ways = type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if reads_both_ways and not (self.config.is_encoder_decoder or getattr(self.config, "is_decoder", False)):
            raise UserError(f"{self.name} is an encoder and cannot write text. Name a causal language model.")
        if self.placement.is_coarse:
            self.centre_head(model)
        super().prepare(model)

    def centre_head(self, model: Any) -> None:
        """Keep a copy of this model's logits precise in few bits. Its output layer must be frozen."""
        head = model.get_output_embeddings()
        is_capped = any("cap" in key and value for key, value in vars(self.config.get_text_config()).items())
        if isinstance(head, nn.Linear) and not (is_capped or has_rules(model)):  # a penalty reads each logit's sign
            centre_logits(head)

    @property
    def start_id(self) -> int:
        """The token before a new document, which stands in for an empty prompt."""
        return self.tokenizer.eos_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @cached_property
    def thinking(self) -> Thinking | None:
        return Thinking.of(self.tokenizer)

    @cached_property
    def batching(self) -> Batching:
        return batching_of(self)

    @cached_property
    def end_ids(self) -> frozenset[int]:
        ends = self.model.generation_config.eos_token_id
        return frozenset({*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id} - {None})

    @property
    def embeddings(self) -> Tensor:
        return self.model.get_input_embeddings().weight

    @cached_property
    def mean_embedding(self) -> Tensor:
        return widened(self.embeddings).mean(dim=0)

    def unload(self) -> None:
        super().unload()
        vars(self).pop("mean_embedding", None)

    @property
    def embedding_size(self) -> int:
        """Also the size of the last layer's states."""
        config = self.config.get_text_config()
        return getattr(config, "word_embed_proj_dim", config.hidden_size)

    def borrowing(self, model: Any) -> "LocalBackbone":
        """This backbone, around a copy of it that the user has loaded."""
        own, given = self.config.get_text_config(), model.config.get_text_config()
        for key in ("model_type", "vocab_size", "hidden_size", "num_hidden_layers"):
            if getattr(own, key) != getattr(given, key):
                raise UserError(f"The model has another {key} than {self.name}, which was trained with. Pass that one.")
        borrowed = LocalBackbone(self.name, self.revision, Placement(model.device, model.dtype))
        borrowed.model = model
        return borrowed

    def need_causal(self, user: str) -> None:
        if self.config.is_encoder_decoder:
            raise UserError(f"{user} needs a causal model, and {self.name} is an encoder-decoder. Name a causal one.")

    def rows(self, prompts: Sequence[Prompt], settings: Settings, encode: Encode | None = None) -> list[Row]:
        """One row for each prompt, sample and strength. Every prompt is checked here, before any work."""
        encode = encode or (lambda prompt, *_: self.fit(self.encode(prompt, settings), settings))
        rows = []
        for number, prompt in enumerate(prompts, start=1):
            try:
                ids = {strength: encode(prompt, settings, strength) for strength in settings.strength}
            except UserError as error:
                raise UserError(f"Row {number} (id {prompt.id}): {error}") from None
            for sample in range(settings.num_samples):
                rows += [Row(prompt, ids[strength], settings, strength, sample) for strength in ids]
        return rows

    def encode(self, prompt: Prompt, settings: Settings = Settings(), continued: str = "") -> list[int]:
        """`continued` is new text that already follows the prompt."""
        content, tokenizer = prompt.content, self.tokenizer
        check_unicode(content)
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
        raise UserError(
            f"{len(ids)} prompt tokens and {settings.max_new_tokens} new ones exceed "
            f"the context of {self.name}, {self.context} tokens. {remedy}"
        )

    def last(self, ids: list[int], count: int) -> list[int]:
        """At most so many tokens from the end. A start token stays, as many models fail without one."""
        start = ids[:1] * (len(ids) > count > 1 and ids[0] == self.tokenizer.bos_token_id)
        return start + ids[len(start) - count :]

    def decode(self, row: Row) -> str:
        """The new text alone. A character that is still short of bytes is left out."""
        tokens = row.tokens[:-1] if row.tokens and row.tokens[-1] in self.end_ids else row.tokens
        # Decoded after the prompt, since some tokenizers drop a leading space.
        before, start = self._ending([] if self.config.is_encoder_decoder else row.prompt_ids)
        for kept in range(len(tokens), max(-1, len(tokens) - 4), -1):  # a character has at most four bytes
            text = self._text(before + tokens[:kept])[start:]
            if not text.endswith("\ufffd"):
                return text
        return self._text(before + tokens)[start:].rstrip("\ufffd")

    def _ending(self, ids: list[int]) -> tuple[list[int], int]:
        """A prompt's last few tokens, from a whole character on, and the length of their text."""
        for start in range(len(ids) - 4, max(0, len(ids) - 12), -1):
            if (text := self._text(ids[start:])) and "\ufffd" not in text:
                return ids[start:], len(text)
        return ids, len(self._text(ids))

    def _text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def stepper(self, batching: Batching | None = None) -> loop.Stepper:
        """The model with no control."""
        return Seq2SeqStepper(self) if self.config.is_encoder_decoder else CausalStepper(self, batching=batching)

    def write(
        self, rows: Sequence[Row], stepper: Callable[[], loop.Stepper] | None = None, streaming: bool = False
    ) -> Iterator[Row]:
        """Run the rows through the token loop."""
        think(self, rows)
        for batch in [[row] for row in rows] if rows and self.batching == "alone" else batches(rows):
            yield from self.run((stepper or self.stepper)(), batch, streaming)

    def run(self, stepper: loop.Stepper, rows: Sequence[Row], streaming: bool = False) -> Iterator[Row]:
        ruled = [row for row in rows if row.settings.model_defaults] if has_rules(self.model) else []
        rules = {row: rules_for(self.model, row.prompt_ids, row.settings.max_new_tokens) for row in ruled}
        return loop.run(stepper, rows, self.end_ids, self.decode, streaming, rules)


class Snapshot(LocalBackbone):
    """A model that is being tuned from `origin`, as it is now: frozen, and as fast as a backbone."""

    def __init__(self, origin: Pretrained, tuned: nn.Module) -> None:
        super().__init__(origin.name, origin.pinned, origin.placement)
        self.revision, self.config, self.tokenizer, self.tuned = origin.revision, origin.config, origin.tokenizer, tuned

    def load(self, **options: Any) -> Any:
        return frozen_copy(self.tuned, self.placement.dtype)
