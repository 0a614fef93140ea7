"""The base of every DataModule."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from lightning.pytorch import LightningDataModule

from lit_ctg.data.corpus import Corpus
from lit_ctg.data.loaders import EvaluationBatches, run_seed
from lit_ctg.data.prompts import PROMPT_ROLES, read_prompts
from lit_ctg.data.reader import Reader
from lit_ctg.data.source import Reading
from lit_ctg.errors import UserError
from lit_ctg.generation.prompts import Prompt, as_prompts

PROMPT_BATCH = 256


class CorpusData(LightningDataModule):
    """Reads `path` through the one reader, and gives prompts to validate, test and predict on."""

    training_options: ClassVar[tuple[str, ...]] = ("batch_size", "eval_prompts")  # these do not change samples

    def __init__(
        self,
        path: str | None = None,
        batch_size: int = 64,
        eval_prompts: int = 256,
        opening_words: tuple[int, int] = (3, 12),
        **reading: Any,
    ) -> None:
        """Configure the data.

        Args:
            path: A file, a folder, or a Hugging Face data set.
            batch_size: Rows in each process's training step.
            eval_prompts: The most prompts to generate from in validation and testing.
            opening_words: Where the data has texts and no prompts, a prompt is a text's first words: from, to.
        """
        super().__init__()
        if batch_size < 1 or eval_prompts < 1 or not 0 <= opening_words[0] <= opening_words[1]:
            raise UserError("data.batch_size and data.eval_prompts must be 1 or more, and opening_words must ascend.")
        self.path, self.reading = path, Reading(**reading)
        self.batch_size, self.eval_prompts, self.opening_words = batch_size, eval_prompts, opening_words

    @cached_property
    def reader(self) -> Reader:
        if self.path is None:
            raise UserError("This config needs your texts. Give --data.path FILE_OR_FOLDER.")
        return Reader(self.path, self.reading)

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus(self.reader, self.needs())

    def needs(self) -> list[str]:
        """The roles that every row must have."""
        return [self.prompt_role]

    @cached_property
    def prompt_role(self) -> str:
        roles = self.reader.roles
        # Beside a text, a title is not needed as a prompt: the text's own opening serves.
        return "text" if roles.has_title else roles.need(*PROMPT_ROLES)

    @property
    def seed(self) -> int:
        return run_seed()

    def check(self, module: Any) -> str:
        """Refuse bad data before any long work. Returns what identifies it."""
        self.corpus.split("train")
        self.corpus.split("validation")
        return self.reader.identity

    def example(self, row: int, random: np.random.Generator) -> dict[str, Any]:
        """A row with its prompt. A text's opening becomes the prompt, and the rest its reference."""
        values = self.corpus[row]
        if self.prompt_role != "text":
            return values
        text, (fewest, most) = values["text"].strip(), self.opening_words
        count = int(random.integers(fewest, most + 1))
        rest = "".join(text.split(maxsplit=count)[count:])
        opening = text[: len(text) - len(rest)].rstrip()
        return values | {"prompt": opening, "text": text[len(opening) :]}

    def draw_prompts(self, count: int, random: np.random.Generator) -> list[Any]:
        """Texts or conversations from the training split, with replacement."""
        rows = random.choice(self.corpus.split("train"), count).tolist()
        return [prompt.content for prompt in as_prompts(self.example(row, random) | {"id": None} for row in rows)]

    def prompts(self, split: str) -> list[Prompt]:
        random = np.random.default_rng(0)  # the same prompts for every run
        rows = random.permutation(self.corpus.split(split))[: self.eval_prompts].tolist()
        return as_prompts(self.example(row, random) | {"id": row} for row in rows)

    def val_dataloader(self) -> Any:
        prompts = EvaluationBatches(self.prompts("validation"), list, PROMPT_BATCH)
        # The loss belongs to a run's own examples, while `validate` takes any prompts.
        is_fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        return [prompts, self.held_out("validation")] if is_fitting else prompts

    def held_out(self, split: str) -> Iterable[Any]:
        """Batches like the training ones, for the module's `held_out_loss`."""
        return []

    def test_dataloader(self) -> Any:
        return EvaluationBatches(self.prompts("test"), list, PROMPT_BATCH)

    def predict_dataloader(self) -> Any:
        return EvaluationBatches(self.predict_prompts, list, PROMPT_BATCH)

    @cached_property
    def predict_prompts(self) -> list[Prompt]:
        return read_prompts(self.reader.name, self.reading)

    def sample_dataloader(self, folder: Path) -> EvaluationBatches[Any]:
        """The shards of a `sample` stage."""
        raise UserError(f"{type(self).__name__} has nothing to sample. Remove `run: sample` from this stage.")

    def state_dict(self) -> dict[str, Any]:
        return {"identity": self.reader.identity}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer and self.trainer.state.fn == "fit" and state_dict["identity"] != self.reader.identity:
            raise UserError(CHANGED_DATA)


CHANGED_DATA = "The data differs from what this run was started on. Train in a new folder, with --init_from CKPT."
