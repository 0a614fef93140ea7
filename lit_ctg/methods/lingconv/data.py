"""Paraphrase pairs with their attributes. A row has three sentences: its source, its target, and that one shortened."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lit_ctg.data.corpus import Column
from lit_ctg.data.loaders import EvaluationBatches, TrainingBatches
from lit_ctg.data.pairs import PairData
from lit_ctg.errors import UserError
from lit_ctg.files import digest_files
from lit_ctg.methods.lingconv.attributes import COUNT
from lit_ctg.methods.lingconv.english import tidy, usual_spellings
from lit_ctg.methods.lingconv.extractor import Vectors
from lit_ctg.methods.lingconv.shortening import shortened

SIDES = 3
MOST_TOKENS, READ_CHARACTERS = 200, 4000  # a text of more characters has too many tokens, so it is not parsed whole
TOKENISED_AT_ONCE = 4096
STORED_ROW = pa.struct({"texts": pa.list_(pa.string()), "attributes": pa.list_(pa.float32())})
Pairs = NDArray[np.intp]  # [N, 2] sentence numbers


class Example(NamedTuple):
    prompt: Any  # the source's token ids
    text: Any  # the paraphrase's
    own: Vectors  # the source's attributes
    aim: Vectors  # the paraphrase's
    is_whole: bool = True


class ParaphraseData(PairData):
    def __init__(
        self,
        augmentation: Literal["contrast", "published", "none"] = "contrast",
        examples: int | None = None,
        statements: float = 0.3,
        max_tokens: int = 100,
        **data: Any,
    ) -> None:
        """Configure the data.

        Args:
            augmentation: `published` adds each pair reversed, and then identity pairs for a quarter of those.
                `contrast` draws pairs that differ: paraphrases of paraphrases, and sentences shortened by rule.
            examples: How many pairs an epoch has. By default, all that the augmentation gives.
            statements: For `contrast`: the least share of the draws that are not questions.
            max_tokens: A pair with a longer sentence is left out, and counted.
        """
        super().__init__(max_tokens=max_tokens, **data)
        if not 0 <= statements <= 1 or (examples is not None and examples < 1):
            raise UserError("data.statements must lie in 0 to 1, and data.examples be 1 or more.")
        if max_tokens > MOST_TOKENS:
            raise UserError(f"LingConv learns from sentences. Set data.max_tokens to {MOST_TOKENS} or less.")
        self.augmentation, self.examples, self.statements = augmentation, examples, statements

    def serve(self, module: Any) -> None:
        self.backbone, self.prompted, self.extractor = module.backbone, True, module.extractor

    def check(self, module: Any) -> str:
        identity = super().check(module)
        self.extractor.identity  # noqa: B018  (spaCy and its model are there)
        return identity

    # The sentences

    @cached_property
    def spellings(self) -> dict[str, str]:
        return usual_spellings(self.backbone.tokenizer.get_vocab())

    def _analyse(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        pairs = [[tidy(row[role][:READ_CHARACTERS], self.spellings) for role in self.needs()] for row in rows]
        new = list(dict.fromkeys(text for pair in pairs for text in pair if text not in self.seen))
        for text, doc in zip(new, self.extractor.parse(new), strict=True):
            self.seen[text] = self.extractor.measure(doc).astype(np.float32), shortened(doc)
        short = [self.seen[target][1] for _, target in pairs]
        return [
            {
                "texts": [*pair, text],
                "attributes": np.concatenate([self.seen[pair[0]][0], self.seen[pair[1]][0], vector]),
            }
            for pair, text, vector in zip(pairs, short, self.extractor.vectors(short).astype(np.float32), strict=True)
        ]

    @cached_property
    def analysed(self) -> Column:
        code = digest_files(Path(__file__).with_name(f"{name}.py") for name in ("english", "shortening"))
        self.seen: dict[str, tuple[Any, str]] = {}
        column = self.corpus.derive(
            ("analysed", self.extractor.identity, self.spellings, code), STORED_ROW, self._analyse
        )
        self.seen.clear()
        return column

    @cached_property
    def texts(self) -> list[str]:
        return [text for block in self.analysed.blocks for text in block.field("texts").flatten().to_pylist()]

    @cached_property
    def attributes(self) -> Vectors:
        blocks = [block.field("attributes").flatten().to_numpy() for block in self.analysed.blocks]
        return np.concatenate(blocks).reshape(-1, COUNT)

    @cached_property
    def lengths(self) -> NDArray[np.intp]:
        """In tokens."""
        parts = (self.texts[at : at + TOKENISED_AT_ONCE] for at in range(0, len(self.texts), TOKENISED_AT_ONCE))
        return np.array([len(ids) for part in parts for ids in self.backbone.plain_ids(part)])

    # The pairs

    def given(self, split: str) -> Pairs:
        pairs = SIDES * self.corpus.split(split)[:, None] + np.arange(2)
        fitting = pairs[self.lengths[pairs].max(axis=1) <= self.max_tokens]
        if not len(fitting):
            raise UserError(
                f"No {split} pair is within data.max_tokens, {self.max_tokens}. Give sentences, or raise it."
            )
        return fitting

    def count_cut(self) -> int:
        count = len(self.corpus.split("train")) - len(self.given("train"))
        self.report_long(count, "left out, being over")
        return count

    def training_attributes(self) -> tuple[Vectors, Vectors]:
        sources, targets = self.attributes[self.given("train").T].astype(np.float64)
        return sources, targets

    @cached_property
    def training_pairs(self) -> Pairs:
        pairs, random = self.given("train"), np.random.default_rng(self.seed)
        if self.augmentation == "contrast":
            return self._contrasting(pairs, self.examples or 2 * len(pairs), random)
        pairs = augmented(pairs, random) if self.augmentation == "published" else pairs
        return random.permutation(pairs)[: self.examples]

    def _contrasting(self, pairs: Pairs, count: int, random: np.random.Generator) -> Pairs:
        is_statement = np.array(["?" not in self.texts[source] for source in pairs[:, 0]])
        share = is_statement.mean()
        weights = np.where(is_statement, max(self.statements, share) / max(share, 1e-9), 0)
        weights += np.where(is_statement, 0, (1 - max(self.statements, share)) / max(1 - share, 1e-9)) + 1e-9
        drawn = pairs[random.choice(len(pairs), count, p=weights / weights.sum())]
        short = drawn[:, 1] + 1
        drawn = random.permuted(drawn, axis=1)
        # Of the pair's own paraphrase and three of its kin, the one whose attributes are farthest from the source's.
        options = np.column_stack([drawn[:, 1], _kin(pairs, self.texts, drawn[:, 0], 3, random)])
        deviation = self.attributes[pairs[:, 0]].std(axis=0) + 1e-6
        gaps = (self.attributes[options] - self.attributes[drawn[:, :1]]) / deviation
        drawn[:, 1] = options[np.arange(count), np.abs(gaps).mean(axis=2).argmax(axis=1)]
        is_short = (self.lengths[short] > 0) & (random.random(count) < 0.5)
        drawn[is_short, 1] = short[is_short]
        return drawn

    def gather(self, pairs: Sequence[Any] | Any) -> list[Example]:
        examples = []
        for source, target in pairs:
            prompt, text = map(np.array, self.backbone.plain_ids([self.texts[source], self.texts[target]]))
            examples.append(Example(prompt, text, self.attributes[source], self.attributes[target]))
        return examples

    def train_dataloader(self) -> TrainingBatches[Any]:
        pairs = self.training_pairs
        lengths = self.lengths[pairs]
        order = lengths[:, 1] // 4 * self.max_tokens + lengths[:, 0]  # both sides are padded
        return TrainingBatches(
            np.arange(len(pairs)), lambda rows: self.gather(pairs[rows]), self.batch_size, self.seed, order
        )

    def held_out(self, split: str) -> EvaluationBatches[Any]:
        pairs = np.random.default_rng(0).permutation(self.given(split))[: self.eval_texts]
        return EvaluationBatches(pairs.tolist(), self.gather, self.batch_size)

    def example(self, row: int, random: np.random.Generator) -> dict[str, Any]:
        source, target = self.texts[SIDES * row : SIDES * row + 2]
        return {"prompt": source, "reference": target, "control": target}


def augmented(pairs: Pairs, random: np.random.Generator) -> Pairs:
    both = np.concatenate([pairs, pairs[:, ::-1]])
    return np.concatenate([both, random.permutation(both)[: len(both) // 4, [0, 0]]])


def _kin(pairs: Pairs, texts: Sequence[str], sentences: Any, count: int, random: np.random.Generator) -> Any:
    """[sentences, count] random sentences that a chain of pairs leads to from each."""
    first: dict[str, int] = {}
    same = np.array([first.setdefault(texts[number], number) for number in pairs.ravel().tolist()])
    edges = np.concatenate([pairs, np.column_stack([pairs.ravel(), same])]).T
    family = connected_components(coo_array((np.ones(edges.shape[1]), edges), shape=(len(texts),) * 2), False)[1]
    members = np.array(list(first.values()))
    members = members[family[members].argsort(kind="stable")]
    low, high = (family[members].searchsorted(family[sentences], side)[:, None] for side in ("left", "right"))
    return members[random.integers(low, high, (len(sentences), count))]
