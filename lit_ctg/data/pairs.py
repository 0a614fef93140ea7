"""Prompts with the texts that should follow them, tokenised for the module that trains on them."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from lit_ctg.data.corpus import Column
from lit_ctg.data.loaders import EvaluationBatches, TrainingBatches, rank_and_world
from lit_ctg.data.module import CorpusData
from lit_ctg.data.reader import Reader
from lit_ctg.errors import UserError
from lit_ctg.generation.pairs import MARKERS, Pair, cut

log = logging.getLogger(__name__)


class PairData(CorpusData):
    """Reads `prompt` and `text`, or `source` and `target`. The module's `prompted` says whether it takes prompts."""

    def __init__(self, max_tokens: int = 512, eval_texts: int = 200, **data: Any) -> None:
        """Configure the data.

        Args:
            max_tokens: The most tokens in a pair. Of a longer one, the prompt keeps its start, up to half of
                these, and the text keeps as much of its start as then fits.
            eval_texts: The most pairs whose likelihood is measured in validation and testing.
        """
        super().__init__(**data)
        if max_tokens < 8 or eval_texts < 1:
            raise UserError("data.max_tokens must be 8 or more, and data.eval_texts 1 or more.")
        self.max_tokens, self.eval_texts = max_tokens, eval_texts

    def serve(self, module: Any) -> None:
        self.backbone, self.prompted = module.backbone, module.prompted

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        self.serve(self.trainer.lightning_module)

    @cached_property
    def reader(self) -> Reader:
        reader = super().reader
        title, *others = reader.roles.ambiguous.get("prompt", [None])
        if others == [reader.roles.assigned.get("text")]:  # beside a text, a title is its prompt
            return Reader(reader.name, self.reading.replace(prompt_column=title))
        return reader

    @cached_property
    def roles(self) -> dict[str, str]:
        roles = self.reader.roles
        text = {"text": roles.need("target" if "target" in roles.assigned else "text")}
        return {"prompt": roles.need("prompt", "source")} | text if self.prompted else text

    def needs(self) -> list[str]:
        return list(self.roles.values())

    def example(self, row: int, random: np.random.Generator) -> dict[str, Any]:
        values = self.corpus[row]
        found = {
            "prompt": values[self.roles["prompt"]] if self.prompted else "",
            "reference": values[self.roles["text"]],
        }
        return {name: value for name, value in values.items() if name not in (*self.needs(), "control")} | found

    def check(self, module: Any) -> str:
        self.serve(module)
        if self.max_tokens > self.backbone.context:
            raise UserError(
                f"{self.backbone.name} reads {self.backbone.context} tokens. Lower data.max_tokens to that."
            )
        return super().check(module)

    @cached_property
    def tokens(self) -> dict[str, Column]:
        def of(role: str) -> Column:
            key = ("plain tokens", role, self.backbone.revision, self.max_tokens)
            return self.corpus.derive(
                key,
                pa.list_(pa.int32()),
                lambda rows: [ids[: self.max_tokens] for ids in self.backbone.plain_ids([row[role] for row in rows])],
            )

        return {name: of(role) for name, role in self.roles.items()}

    def pair(self, row: int) -> Pair:
        text = self.tokens["text"].numbers(row)
        return cut(self.tokens["prompt"].numbers(row) if self.prompted else text[:0], text, self.max_tokens, int(row))

    def gather(self, rows: Sequence[int] | Any) -> Any:
        return [self.pair(row) for row in rows]

    @cached_property
    def training_lengths(self) -> Any:
        return sum(column.lengths()[self.corpus.split("train")] for column in self.tokens.values())

    def train_dataloader(self) -> TrainingBatches[Any]:
        rows = self.corpus.split("train")
        return TrainingBatches(rows, self.gather, self.batch_size, self.seed, self.training_lengths)

    def count_cut(self) -> int:
        """Say how many training pairs are too long."""
        count = int((self.training_lengths + MARKERS > self.max_tokens).sum())
        self.report_long(count, "cut to")
        return count

    def report_long(self, count: int, fate: str) -> None:
        if count and rank_and_world()[0] == 0:
            total = len(self.corpus.split("train"))
            log.warning(f"{count:,} of {total:,} training pairs are {fate} data.max_tokens, {self.max_tokens}.")

    def held_out(self, split: str) -> EvaluationBatches[Any]:
        rows = np.random.default_rng(0).permutation(self.corpus.split(split))[: self.eval_texts]
        return EvaluationBatches(rows.tolist(), self.gather, self.batch_size)

    def val_dataloader(self) -> Any:
        return [EvaluationBatches(self.prompts("validation"), list, self.eval_prompts), self.held_out("validation")]

    def test_dataloader(self) -> Any:
        return [super().test_dataloader(), self.held_out("test")]
