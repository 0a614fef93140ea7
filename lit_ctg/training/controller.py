"""The base of every module that generates text."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from pydantic_core import to_jsonable_python
from torch import Tensor
from torchmetrics import MeanMetric
from tqdm import tqdm

from lit_ctg.errors import UserError
from lit_ctg.evaluation.aims import Aim, aim_of, fitted
from lit_ctg.evaluation.base import TextMetric
from lit_ctg.evaluation.catalogue import make_metrics
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.files import digest
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.loop import Stepper
from lit_ctg.generation.outputs import OutputFile, refuse_existing
from lit_ctg.generation.rows import Prompt, PromptLike, Result, Row, as_prompts
from lit_ctg.generation.settings import ROW_OPTIONS, Settings
from lit_ctg.generation.thinking import think
from lit_ctg.scoring.rewards import Reward
from lit_ctg.scoring.scorer import Scorer
from lit_ctg.training.module import BaseModule
from lit_ctg.training.shards import Shard
from lit_ctg.training.tracking import Bars, log_samples

log = logging.getLogger(__name__)


class Controller(BaseModule):
    """A module that generates. A method overrides `stepper`; validation, testing and prediction come with it."""

    reward: Reward | None = None  # what it was trained against, for the `training_scorer` metric
    takes_control = False
    serves_any_backbone = False  # otherwise a checkpoint is tied to the revision that it was trained with
    page = "lit_ctg.serving.page"  # the module whose `tabs` shows it under `serve`
    plot_name: str | None = None
    separator = ""  # shown between a prompt and its text
    origin: str | None = None  # a digest of the files that it was loaded from
    reserved_tokens = 0  # of the context, for what the method adds to a prompt

    def __init__(self, backbone: str, generation: Settings, evaluation: Evaluation) -> None:
        super().__init__()
        if self.serves_any_backbone:
            self.backbone = self.helper(LocalBackbone, backbone)
        else:
            self.backbone = self.pretrained("backbone", LocalBackbone, backbone)
        self.generation, self.evaluation = generation, evaluation
        self.validation_loss = MeanMetric()
        self.usage: Counter[str] = Counter()  # of an API, since the module was built

    @property
    def aimed_label(self) -> str | None:
        """The class that it steers to, where no reward says so."""
        return self.evaluation.label or getattr(self, "label", None)

    @property
    def aim(self) -> Aim:
        return aim_of(self.reward, self.aimed_label)

    def stepper(self, settings: Settings) -> Stepper:
        """Drives one batch, each row at its own `power`."""
        return self.backbone.stepper()

    def check_settings(self, settings: Settings) -> None:
        """Refuse what this checkpoint cannot do."""

    def describe(self, settings: Settings) -> dict[str, Any]:
        """What the settings mean in absolute terms, saved beside the output."""
        return {"absolute_strength": settings.powers}

    def join(self, others: Sequence[Controller]) -> Controller:
        """One controller that steers with this checkpoint and the others together."""
        raise UserError(f"A {type(self).__name__} cannot be mixed with other checkpoints. Give one.")

    def backbone_identity(self, settings: Any) -> dict[str, Any]:
        return {"backbone": self.backbone.name, "revision": self.backbone.revision}

    @property
    def takes_messages(self) -> bool:
        return not self.separator and bool(self.backbone.tokenizer.chat_template)

    def batch_key(self, settings: Settings) -> Any:
        """Rows may be written together where this is equal. The token loop reads most options from each row."""
        is_token_loop = type(self).steer is Controller.steer  # a method's own `steer` may read only the first row's
        return settings.model_dump(exclude=ROW_OPTIONS if is_token_loop else None)

    def can_stream(self, settings: Any) -> bool:
        """Whether the terminal can show a text as it is written, with nothing added by `display`."""
        return True

    def shown_prompt(self, row: Row) -> str:
        """What stands before the text in the terminal."""
        return row.result().before

    def display(self, row: Row) -> str:
        """A finished row, for the terminal."""
        if self.separator or row.settings.chat:
            return self.shown_prompt(row) + row.text
        return " ".join(row.result().whole.split())

    def provenance(self, **options: Any) -> dict[str, Any]:
        """All that decides a text."""
        settings = self.generation.replace(**options)
        own = {
            name: value for name, value in self.hparams.items() if name not in ("backbone", "generation", "evaluation")
        }
        return {
            "method": type(self).__name__,
            **self.backbone_identity(settings),
            "dtype": self.placement.dtype_name,
            "reward": self.reward and self.reward.saved(),
            "label": self.reward.label if self.reward and self.reward.is_one_class else self.aimed_label,
            "aim": self.aim._asdict(),
            "separator": self.separator,
            **settings.model_dump(),
            **self.describe(settings),
            "weights": self.origin,
            "options": None if self.origin else digest(to_jsonable_python(own)),
        }

    def generate(
        self, prompts: str | Iterable[PromptLike | Prompt], control: str | None = None, **options: Any
    ) -> list[Result]:
        """One result for each prompt, sample and strength, in that order. `options` are those of the shell."""
        rows = self.rows(prompts, control, **options)
        for _ in self.write(rows):
            pass
        return [row.result() for row in rows]

    def stream(
        self, prompts: str | Iterable[PromptLike | Prompt], control: str | None = None, **options: Any
    ) -> Iterator[Result]:
        """Pieces of text as they are written. Joined by id, sample and strength, they are what `generate` gives."""
        return _pieces(self.write(self.rows(prompts, control, **options), streaming=True))

    def generate_to(
        self,
        output: str | Path,
        prompts: str | Iterable[PromptLike | Prompt],
        control: str | None = None,
        resume: bool = False,
        **options: Any,
    ) -> list[Result]:
        """Write the shell's output file. Returns the results of this call, so not those that `resume` found there."""
        refuse_existing(path := Path(output), resume)
        rows = self.rows(prompts, control, **options)
        file = OutputFile(path, rows, self.provenance(**options), self.generation.model_dump())
        # A model that cannot load leaves no file, and loading is not timed.
        self.warm_up(self.generation.replace(**options))
        with file.open(resume) as remaining:
            start, found, before = time.perf_counter(), len(rows) - len(remaining), self.usage.copy()
            for row in tqdm(self.write(remaining), total=len(rows), initial=found, unit="text", disable=None):
                file.add(row)
            if tokens := sum(len(row.tokens) for row in remaining):
                file.settings["timing"] = {"seconds": time.perf_counter() - start, "tokens": tokens}
            if self.usage:  # with that of the runs that this one goes on from
                file.settings["usage"] = self.usage - before + Counter(file.settings.get("usage"))
        log.info("Wrote %s texts to %s", f"{len(rows):,}", path)
        return [row.result() for row in remaining]

    def rows(
        self, prompts: str | Iterable[PromptLike | Prompt], control: str | None = None, **options: Any
    ) -> list[Row]:
        """Check everything, and do no work yet."""
        settings = self.generation.replace(**options)
        self.check_settings(settings)
        checked = as_prompts([prompts] if isinstance(prompts, str) else prompts, control)
        if not self.takes_control and any(prompt.control for prompt in checked):
            raise UserError(f"This {type(self).__name__} has one fixed aim and takes no control text. Leave it out.")
        rows = self.backbone.rows(checked, settings, self.encode)
        for row in rows:
            row.separator = self.separator
        return rows

    def encode(self, prompt: Prompt, settings: Settings, strength: float) -> list[int]:
        return self.backbone.fit(self.backbone.encode(prompt, settings), settings, self.reserved_tokens)

    def write(self, rows: Sequence[Row], streaming: bool = False) -> Iterator[Row]:
        """Fill in the rows, yielding each as it finishes. At strength 0 only the backbone runs."""
        think(self.backbone, rows)
        steered = [row for row in rows if row.power]
        plain = self.backbone.write([row for row in rows if not row.power], streaming=streaming)
        return chain(plain, self.steer(steered, streaming)) if steered else plain

    def steer(self, rows: Sequence[Row], streaming: bool) -> Iterator[Row]:
        """A method that works on whole texts overrides this, and not `stepper`."""
        return self.backbone.write(rows, lambda: self.stepper(rows[0].settings), streaming)

    def warm_up(self, settings: Settings | None = None) -> None:
        """Load now whatever the first text would wait for."""
        control = "news" if self.takes_control else None
        self.generate("", control, strength=1, strength_unit=1, max_new_tokens=1, num_samples=1, chat=False)

    def make_metrics(self) -> dict[str, TextMetric]:
        rewards = [self.reward] if self.reward else []
        return make_metrics(fitted(self.evaluation, [self.aim], rewards, self.backbone.name), self.helper, rewards)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["lit_ctg"]["aim"] = self.aim._asdict()

    def logged_keys(self) -> set[str]:
        return super().logged_keys() | {f"val/{name}" for name in self.make_metrics()}

    def check(self) -> dict[str, str]:
        self.make_metrics()
        if self.reward is None:
            return super().check()
        if any(part.function for part in self.reward.parts):
            self.scorer([Result(0, 0, 0, "The hotel was", None, text, "length") for text in (" by the sea.", "")])
        return super().check() | {"reward model": self.scorer.revision}

    @cached_property
    def scorer(self) -> Scorer:
        assert self.reward is not None
        return Scorer(self.reward, self.helper)

    def on_validation_start(self) -> None:
        self.metrics = {name: metric.to(self.device) for name, metric in self.make_metrics().items()}

    def on_test_start(self) -> None:
        self.on_validation_start()

    def plot(self, results: list[Result]) -> Bars:
        """The bars of the chart `plot_name`, at a validation that wrote these texts."""
        raise NotImplementedError

    def held_out_loss(self, batch: Any) -> tuple[Tensor, Any]:
        """The loss on a batch like the training ones, and its weight."""
        raise NotImplementedError

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if dataloader_idx == 0:
            results = self.generate(batch, strength=self.generation.strength[-1], truncate=True)
            for metric in self.metrics.values():
                metric.update(results)
            if batch_idx == 0 and self.trainer.is_global_zero and self.loggers:
                log_samples(self.trainer, results, {self.plot_name: self.plot(results)} if self.plot_name else {})
        elif batch:
            self.validation_loss.update(*self.held_out_loss(batch))

    def held_out_scores(self) -> dict[str, Tensor]:
        scores = {"loss": self.validation_loss.compute()} if self.trainer.state.fn == "fit" else {}
        self.validation_loss.reset()
        return scores

    def on_validation_epoch_end(self) -> None:
        self.log_scores({name: metric.compute() for name, metric in self.metrics.items()} | self.held_out_scores())

    def predict_step(self, batch: Any, batch_idx: int = 0) -> list[Result] | None:
        if isinstance(batch, Shard):
            batch.fill(self.sample_step)
            return None
        return self.generate(batch)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        is_text = isinstance(batch, Shard) or (isinstance(batch, list) and all(isinstance(x, Prompt) for x in batch))
        return batch if is_text else super().transfer_batch_to_device(batch, device, dataloader_idx)


def _pieces(rows: Iterator[Row]) -> Iterator[Result]:
    sent: dict[Row, int] = {}
    for row in rows:
        yield replace(row.result(), text=row.text[sent.get(row, 0) :])
        sent[row] = len(row.text)
