"""The base of every LightningModule here."""

import math
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from pydantic_core import to_jsonable_python
from torch import Tensor, nn

from lit_ctg import checkpoints
from lit_ctg.data.loaders import run_seed
from lit_ctg.errors import UserError
from lit_ctg.files import digest
from lit_ctg.models.cores import sharing
from lit_ctg.models.folders import folder_revision, is_runs_model, strings_in
from lit_ctg.models.hardware import Placement
from lit_ctg.models.holder import ModelHolder
from lit_ctg.training.shards import Shard

PRECISIONS = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}


class BaseModule(LightningModule, ModelHolder):
    """Checkpoints, reseeding and optimisers. A subclass calls `save_hyperparameters()` with plain arguments."""

    monitor: ClassVar[str] = "val/loss"  # chooses best.ckpt
    mode: ClassVar[Literal["min", "max"]] = "min"
    training_options: ClassVar[tuple[str, ...]] = ()  # arguments that do not change what `sample_step` returns
    exports: ClassVar[bool] = False  # whether it has a stock Hugging Face model to `export`
    trains_on_own_text: ClassVar[bool] = False  # so that its `generation` options shape its weights
    watched: tuple[str, ...] = ("train/loss",)  # the logged keys that its dashboard shows, beside the text metrics
    parts: ClassVar[tuple[type[BaseModule], ...]] = ()  # modules that train some of its weights, in earlier stages

    def __init__(self) -> None:
        super().__init__()
        self.model_folder: Path | None = None  # where a recipe wants the export

    def keep_arguments(self, given: dict[str, Any]) -> None:
        super().keep_arguments(given)
        self.save_hyperparameters(dict(self.hparams))  # so that loggers get them

    def check(self) -> dict[str, str]:
        """Refuse bad options before any long work. Returns the revisions of the models that training reads."""
        return {role: model.revision for role, model in self.needed.items()}

    def setup(self, stage: str) -> None:
        dtype = PRECISIONS.get(str(self.trainer.precision).partition("-")[0], torch.float32)
        self._place_frozen(Placement(self.trainer.strategy.root_device, dtype))
        if stage == "fit" and isinstance(interval := self.trainer.val_check_interval, int):
            self.trainer.val_check_interval = min(interval, self.epoch_batches())  # one value serves every stage

    def logged_keys(self) -> set[str]:
        """The scores that a callback or a sweep may watch."""
        return {*self.watched, self.monitor}

    @property
    def seed(self) -> int:
        return run_seed()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        sharing.adjust()
        # Lightning does not checkpoint random state. Deriving it from the step makes resuming exact.
        position = (self.global_step, batch_idx % self.trainer.accumulate_grad_batches, self.global_rank)
        torch.manual_seed(int(digest(self.seed, *position)[:15], 16))

    def on_train_batch_end(self, *_: Any) -> None:
        self._drop_derived()

    def test_step(self, *args: Any) -> None:
        self.validation_step(*args)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def log_scores(self, scores: dict[str, Tensor]) -> None:
        """Scores that have been gathered from every process already."""
        prefix = "test" if self.trainer.testing else "val"
        self.log_dict(
            {f"{prefix}/{name}": score.float().to(self.device) for name, score in scores.items()}, sync_dist=True
        )

    def epoch_batches(self) -> int:
        trainer: Any = self.trainer
        batches, limit = len(trainer.datamodule.train_dataloader()), trainer.limit_train_batches
        return min(batches, limit) if isinstance(limit, int) else int(batches * limit)

    def planned_steps(self) -> int:
        """Not `estimated_stepping_batches`, which starts the loader before a checkpoint has restored it."""
        trainer = self.trainer
        total = (trainer.max_epochs or 0) * math.ceil(self.epoch_batches() / trainer.accumulate_grad_batches)
        return total if total > 0 else trainer.max_steps

    def adamw(
        self,
        learning_rate: float,
        weight_decay: float = 0.0,
        decay: bool = True,
        rates: dict[nn.Module, float] | None = None,
        warm_up: float = 0.05,
        **options: Any,
    ) -> Any:
        """AdamW, with a warm-up and then a linear fall to zero over `max_epochs`. `max_steps` only cuts that short.

        `rates` gives some parts a rate of their own.
        """
        rate_of = {weight: rate for part, rate in (rates or {}).items() for weight in part.parameters()}
        groups = defaultdict(list)
        for weight in self.parameters():
            if weight.requires_grad:
                groups[rate_of.get(weight, learning_rate)].append(weight)
        trained = [{"params": weights, "lr": rate} for rate, weights in groups.items()]
        can_fuse = not (self.trainer.gradient_clip_val and "mixed" in str(self.trainer.precision))  # Lightning's rule
        optimizer = torch.optim.AdamW(trained, learning_rate, weight_decay=weight_decay, fused=can_fuse, **options)
        if not decay:
            return optimizer

        total = self.planned_steps()

        def factor(step: int) -> float:
            if total <= 0:
                return 1
            return min((step + 1) / (warm_up * total), max(0, total - step) / ((1 - warm_up) * total), 1)

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def sample_step(self, shard: Shard) -> dict[str, Tensor]:
        """One shard of a `sample` stage."""
        raise UserError(f"{type(self).__name__} has nothing to sample. Remove `run: sample` from this stage.")

    def export(self, folder: Path) -> None:
        """Write the trained model as a stock Hugging Face folder."""
        raise UserError(f"A {type(self).__name__} leaves its backbone as it is, so it has no stock model.")

    def on_fit_end(self) -> None:
        if self.exports and self.trainer.is_global_zero and not self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            self.export(self.model_folder or Path(self.trainer.default_root_dir, "model"))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        pins = {role: [model.name, model.revision] for role, model in self.needed.items()}
        checkpoint["lit_ctg"] = {"format": checkpoints.FORMAT, "class_path": self.class_path(), "pretrained": pins}
        checkpoint["lit_ctg"]["run_models"] = self.run_models
        checkpoint["hyper_parameters"] = to_jsonable_python(dict(self.hparams))

    @cached_property
    def run_models(self) -> dict[str, str]:
        """The revision of each model that its options name inside a run. By that it is found after a move."""
        names = filter(is_runs_model, strings_in(to_jsonable_python(dict(self.hparams))))
        return {name: folder_revision(Path(name)) for name in names if Path(name).is_dir()}

    on_load_checkpoint = ModelHolder.on_load_checkpoint  # in place of Lightning's, which does nothing

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = None, **options: Any) -> Any:  # type: ignore[override]
        checkpoint = checkpoints.relocated(checkpoint_path)
        return checkpoints.opened(checkpoints.class_of(checkpoint), checkpoint, options).place(
            str(map_location or "cpu")
        )


class LossModule(BaseModule):
    """A stage that trains a part of a controller. It writes no text, so it skips a loader of prompts."""

    def __init__(self) -> None:
        super().__init__()
        self.measured: list[tuple[dict[str, float], int]] = []

    def losses(self, batch: Any) -> dict[str, Tensor]:
        """`loss`, and anything else to log, as means over the batch."""
        raise NotImplementedError

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        losses = self.losses(batch)
        self.log_dict({f"train/{name}": value for name, value in losses.items()}, prog_bar=True)
        return losses["loss"]

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if batch and dataloader_idx == 1:
            self.measured.append(({name: float(value) for name, value in self.losses(batch).items()}, len(batch)))

    def on_validation_epoch_end(self) -> None:
        batches, self.measured = from_all_processes(self.trainer, self.measured), []
        shares = torch.tensor([size for _, size in batches]) / sum(size for _, size in batches)
        names = batches[0][0] if batches else ()
        self.log_scores({name: torch.tensor([means[name] for means, _ in batches]) @ shares for name in names})


def from_all_processes[Value](trainer: Trainer, items: list[Value]) -> list[Value]:
    """Every process's items, in the order of their ranks. All of them must call this."""
    return [item for rank in range(trainer.world_size) for item in trainer.strategy.broadcast(items, src=rank)]
