"""The base of every LightningModule that generates text."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torchmetrics import MeanMetric

from lit_ctg.evaluation.aims import fitted
from lit_ctg.evaluation.base import TextMetric
from lit_ctg.evaluation.catalogue import make_metrics
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.generator import TextGenerator
from lit_ctg.generation.prompts import Prompt, Result
from lit_ctg.generation.settings import Settings
from lit_ctg.scoring.scorer import Scorer
from lit_ctg.training.module import BaseModule
from lit_ctg.training.shards import Shard
from lit_ctg.training.tracking import Bars, log_samples


class Controller(TextGenerator[Any], BaseModule):
    """A generator that trains. Validation, testing and prediction come with it."""

    plot_name: str | None = None

    def __init__(self, backbone: str, generation: Settings, evaluation: Evaluation) -> None:
        super().__init__(backbone, generation, evaluation)
        self.validation_loss = MeanMetric()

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
