"""The target corpus as one stream of tokens, and the stored pairs."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lit_ctg.data.corpus import Column
from lit_ctg.data.filters import as_label
from lit_ctg.data.loaders import EvaluationBatches, Rows, TrainingBatches
from lit_ctg.data.module import CorpusData
from lit_ctg.errors import UserError
from lit_ctg.scoring.masked import MaskedModel
from lit_ctg.training.shards import read_shard, shard_loader, shards_in

HELD_OUT = 128  # pairs or chunks for the validation loss, or a twentieth of the pairs if that is fewer


class Chunks(NamedTuple):
    ids: Tensor  # [B, L], padded on the right
    is_real: Tensor


class Pairs(NamedTuple):
    ids: Tensor  # [B, L]: <s> prefix block look-ahead </s>, padded on the right
    is_real: Tensor
    is_open: Tensor  # the block
    numbers: Tensor  # [B], of the pairs among all that are stored


class TargetTexts(CorpusData):
    """The module gives `label`, the target's or None for all texts, and `reads_with`, whose tokenizer to use."""

    label: str | None
    reads_with: MaskedModel

    def needs(self) -> list[str]:
        return ["text"]

    def check(self, module: Any) -> str:
        self.label, self.reads_with = module.label, module.reads_with
        for split in ("train", "validation"):
            self.target_rows(split)
        return self.reader.identity

    def setup(self, stage: str) -> None:
        module: Any = self.trainer and self.trainer.lightning_module
        self.label, self.reads_with = module.label, module.reads_with

    @cached_property
    def is_target(self) -> Any:
        if self.label is None:
            return np.ones(len(self.corpus), bool)
        if "label" not in self.reader.roles.assigned:
            raise UserError(
                f"{self.reader.name} has no labels to find {self.label} among. Name their column with "
                "--data.label_column or, to aim at all of its texts, give --model.label null."
            )
        labels = self.corpus.derive("label", pa.string(), lambda rows: [row.get("label") for row in rows]).values()
        if not (found := labels == as_label(self.label)).any():
            known = ", ".join(str(name) for name, _ in Counter(labels).most_common(15))
            raise UserError(f"No text has the label {self.label}. Set --model.label to one of: {known}.")
        return found

    def target_rows(self, split: str) -> Rows:
        rows = self.corpus.split(split)
        if not self.is_target[rows].any():
            raise UserError(f"No {split} text has the label {self.label}. Give more texts that have it.")
        return rows[self.is_target[rows]]

    @cached_property
    def tokens(self) -> Column:
        return self.corpus.tokens("text", self.reads_with.tokenizer)

    @cached_property
    def _gap(self) -> list[int]:
        return self.reads_with.split("\n").ids * 2

    def stream(self, split: str) -> Stream:
        return Stream(self.tokens, self.target_rows(split), self._gap)


class Stream:
    """Texts end to end with a blank line between them, going round after the last."""

    def __init__(self, tokens: Column, rows: Rows, gap: list[int]) -> None:
        self.tokens, self.rows, self.gap = tokens, rows, gap
        self.starts = np.cumsum([0, *(tokens.lengths()[rows] - 2 + len(gap))])  # less <s> and </s>

    def __len__(self) -> int:
        return int(self.starts[-1])

    def window(self, start: int, length: int) -> list[int]:
        at = int(self.starts.searchsorted(start, side="right")) - 1
        skip = start - self.starts[at]
        ids: list[int] = []
        while len(ids) < length:
            text = self.tokens.numbers(self.rows[at % len(self.rows)])[1:-1]
            ids += text[skip : skip + length].tolist() + self.gap[max(0, skip - len(text)) :]
            at, skip = at + 1, 0
        return ids[:length]


class ScorerData(TargetTexts):
    def __init__(self, chunk_tokens: int = 62, chunks: int | None = None, **data: Any) -> None:
        """Configure the data.

        Args:
            chunk_tokens: The length of each training text.
            chunks: The most chunks in an epoch, spread over the corpus. By default, all.
        """
        super().__init__(**data)
        if chunk_tokens < 1 or (chunks is not None and chunks < 1):
            raise UserError("data.chunk_tokens and data.chunks must be 1 or more.")
        self.chunk_tokens, self.chunks = chunk_tokens, chunks

    def check(self, module: Any) -> str:
        if self.chunk_tokens + 2 > module.reads_with.window:
            raise UserError(f"data.chunk_tokens exceeds the context of {module.reads_with.name}. Lower it.")
        return super().check(module)

    def _chunks(self, split: str, most: int | None) -> tuple[Rows, Any]:
        stream = self.stream(split)
        starts = np.random.default_rng(0).permutation(np.arange(0, len(stream), self.chunk_tokens))[:most]

        def gather(chosen: Sequence[int]) -> Chunks | list[Any]:
            texts = [self.reads_with.wrap(stream.window(start, self.chunk_tokens)) for start in chosen]
            return Chunks(*self.reads_with.pad(texts)) if texts else []

        return starts, gather

    def train_dataloader(self) -> TrainingBatches[Any]:
        return TrainingBatches(*self._chunks("train", self.chunks), self.batch_size, self.seed)

    def val_dataloader(self) -> Any:
        starts, gather = self._chunks("validation", HELD_OUT)
        return EvaluationBatches(starts.tolist(), gather, self.batch_size)

    def test_dataloader(self) -> Any:
        starts, gather = self._chunks("test", None)
        return EvaluationBatches(starts.tolist(), gather, self.batch_size)


class ScopeData(TargetTexts):
    training_options = (*CorpusData.training_options, "stored")

    def __init__(
        self,
        pairs: int = 2048,
        prefix_tokens: tuple[int, int] = (16, 32),
        unprompted: float = 0.5,
        shard_size: int = 256,
        stored: list[str] | None = None,
        **data: Any,
    ) -> None:
        """Configure the data.

        Args:
            pairs: How many prefixes of target text a `sample` stage has the backbone continue.
            prefix_tokens: Their length: from, to.
            unprompted: Where every text is a target, the share of pairs with no prefix. They show what to move from.
            shard_size: Pairs in each file. An interruption loses at most one file.
            stored: The folders of the `sample` stages to train on.
        """
        super().__init__(**data)
        if pairs < 1 or shard_size < 1 or not 1 <= prefix_tokens[0] <= prefix_tokens[1]:
            raise UserError("data.pairs and data.shard_size must be 1 or more, and data.prefix_tokens must ascend.")
        if not 0 <= unprompted <= 1:
            raise UserError("data.unprompted must lie in 0 to 1.")
        self.pair_count, self.prefix_tokens, self.unprompted = pairs, prefix_tokens, unprompted
        self.shard_size, self.stored = shard_size, stored or []

    def check(self, module: Any) -> str:
        if self.prefix_tokens[1] + module.longest_block + 3 > module.reads_with.window:
            raise UserError(f"A pair exceeds the context of {module.reads_with.name}. Lower data.prefix_tokens.")
        return super().check(module)

    def sample_dataloader(self, folder: Path) -> EvaluationBatches[Any]:
        return shard_loader(
            folder, self.pair_count, self.shard_size, partial(self._prefixes, self.stream("train")), self.seed
        )

    def _prefixes(self, stream: Stream, count: int, random: np.random.Generator) -> list[str]:
        starts, lengths = (
            random.integers(len(stream), size=count),
            random.integers(*self.prefix_tokens, count, endpoint=True),
        )
        texts = self.reads_with.tokenizer.batch_decode(
            list(map(stream.window, starts.tolist(), lengths.tolist(), strict=True)), skip_special_tokens=True
        )
        empty = round(self.unprompted * count) if self.is_target.all() else 0
        return [""] * empty + [text.strip("\ufffd").rstrip(" ") for text in texts[empty:]]

    @cached_property
    def pairs(self) -> list[tuple[Tensor, int]]:
        """Each pair's ids, and where its block starts."""
        shards = [read_shard(path) for folder in self.stored for path in shards_in(Path(folder))]
        pairs = [
            (ids, start)
            for shard in shards
            for ids, start in zip(shard["ids"].split(shard["lengths"].tolist()), shard["starts"].tolist(), strict=True)
        ]
        if len(pairs) < 2 or not all(shards_in(Path(folder)) for folder in self.stored):
            raise UserError(f"There are no pairs in {self.stored}. Set data.stored to the folders of `sample` stages.")
        return pairs

    @property
    def _trained(self) -> int:
        return len(self.pairs) - max(1, min(HELD_OUT, len(self.pairs) // 20))

    def gather(self, numbers: Sequence[int] | Any) -> Pairs | list[Any]:
        if not len(numbers):
            return []
        ids, is_real = self.reads_with.pad([self.pairs[number][0].tolist() for number in numbers])
        starts, steps = (
            ids.new_tensor([[self.pairs[number][1]] for number in numbers]),
            torch.arange(ids.shape[1]).to(ids),
        )
        is_open = (steps >= starts) & (steps < is_real.sum(dim=1, keepdim=True) - 2)
        return Pairs(ids, is_real, is_open, torch.tensor(list(numbers)))

    def train_dataloader(self) -> TrainingBatches[Any]:
        lengths = np.array([len(ids) for ids, _ in self.pairs[: self._trained]])
        return TrainingBatches(np.arange(self._trained), self.gather, self.batch_size, self.seed, lengths)

    def held_out(self, split: str) -> EvaluationBatches[Any]:
        return EvaluationBatches(range(self._trained, len(self.pairs)), self.gather, self.batch_size)
