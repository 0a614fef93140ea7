"""A trained LingConv, which paraphrases texts."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from lit_ctg.engine.scheduler import Pipeline
from lit_ctg.errors import UserError
from lit_ctg.generation.prompts import Prompt, check_unicode
from lit_ctg.generation.rows import Row
from lit_ctg.methods.lingconv import paraphrasing
from lit_ctg.methods.lingconv.extractor import MAX_CHARACTERS
from lit_ctg.methods.lingconv.sentences import SentenceWriter
from lit_ctg.methods.lingconv.settings import ParaphraseSettings

CHARACTERS_A_SENTENCE = 100


class Paraphraser(SentenceWriter):
    takes_control = steers_at_zero = True
    page = "lit_ctg.methods.lingconv.page"

    def describe(self, settings: ParaphraseSettings) -> dict[str, Any]:
        return super().describe(settings) | {"extractor": self.extractor.identity}

    def check_settings(self, settings: ParaphraseSettings) -> None:
        super().check_settings(settings)
        if settings.quality_control == "search" and settings.temperature:
            raise UserError("The line search decodes greedily. Set --temperature 0, or --quality_control select.")

    def encode(self, prompt: Prompt, settings: ParaphraseSettings, strength: float) -> list[int]:
        """A text that cannot be paraphrased fails alone, later."""
        if not isinstance(prompt.content, str):
            raise UserError("LingConv takes a text to paraphrase, not messages. Give a text.")
        check_unicode(prompt.content + (prompt.control or ""))
        if prompt.control and (settings.aims or not prompt.control.strip() or len(prompt.control) > MAX_CHARACTERS):
            raise UserError(
                "--control must be one sentence, and excludes --targets, --level and --epsilon. Give one aim."
            )
        return []

    def warm_up(self, settings: ParaphraseSettings | None = None) -> None:
        self.generate("It is a test.", max_new_tokens=1, num_samples=1)

    def groups(self, rows: list[Row]) -> Iterator[list[Row]]:
        """A prompt's samples stay together, so that they can be kept distinct."""
        group: list[Row] = []
        for _, samples in groupby(rows, lambda row: id(row.prompt)):
            group += samples
            if (
                sum(1 + len(row.prompt.content) // CHARACTERS_A_SENTENCE for row in group)
                >= paraphrasing.SENTENCES_AT_ONCE
            ):
                yield group
                group = []
        yield from filter(None, [group])

    def pipeline(self, rows: Sequence[Row]) -> Pipeline[None]:
        return paraphrasing.paraphrase(self, rows)

    def display(self, settings: ParaphraseSettings) -> Callable[[Row], str]:
        return paraphrasing.shown
