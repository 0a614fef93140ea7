"""When checkpoints are written."""

import time
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from pydantic import Field

from lit_ctg.checkpoints import read
from lit_ctg.options import Options
from lit_ctg.training.stopping import FiniteGradients, Interruption


class Saving(Options):
    every_n_train_steps: int | None = Field(None, ge=1)
    """Also write last.ckpt at this interval of steps."""
    every_n_minutes: float = Field(5, gt=0)
    """Write last.ckpt at this interval."""


class Checkpointer(Checkpoint):
    """Writes last.ckpt at intervals, on a signal and at the end, and best.ckpt by the module's `monitor`."""

    def __init__(self, folder: Path, saving: Saving, interruption: Interruption, gradients: FiniteGradients) -> None:
        self.interruption, self.gradients = interruption, gradients
        self.last, self.best, self.saving = folder / "last.ckpt", folder / "best.ckpt", saving
        self.best_score: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.seen_step, self.saved_step, self.saved_at = trainer.global_step, -1, time.monotonic()
        for abandoned in self.last.parent.glob(".*.draft") if trainer.is_global_zero else ():  # by a killed writer
            abandoned.unlink()
        if self.best.exists():  # it may be newer than the checkpoint that was resumed
            self.best_score = read(self.best)["callbacks"][self.state_key]["best_score"]

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        # Resumed on an epoch's last batch, Lightning does not count the next epoch as started. It would then take a
        # checkpoint of that epoch for one between two epochs, and start its data afresh.
        for epochs in (trainer.fit_loop.epoch_progress.total, trainer.fit_loop.epoch_progress.current):
            epochs.ready = epochs.started = epochs.processed + 1  # type: ignore[attr-defined]

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step, interval = trainer.global_step, self.saving.every_n_train_steps
        if step == self.seen_step:  # gradients are accumulating, and a checkpoint would lose them
            return
        is_due = step == trainer.max_steps or (interval is not None and step // interval > self.seen_step // interval)
        is_late = time.monotonic() - self.saved_at > 60 * self.saving.every_n_minutes
        self.seen_step = step
        is_urgent = trainer.strategy.reduce_boolean_decision(is_late or bool(self.interruption.received), all=False)
        must_stop = is_urgent and self.interruption.agreed(trainer)
        if must_stop or ((is_due or is_urgent) and not self.gradients.in_a_row):
            self._save_last(trainer)
        if must_stop:
            self.interruption.stop()

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        value = trainer.callback_metrics.get(module.monitor)
        if trainer.state.fn != "fit" or trainer.sanity_checking or value is None:
            return
        score = float(value) * (1 if module.mode == "max" else -1)
        if value.isfinite() and (self.best_score is None or score > self.best_score):
            self.best_score = score
            trainer.save_checkpoint(self.best, weights_only=False)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.global_step != self.saved_step:
            self._save_last(trainer)
        if self.best_score is None:
            trainer.save_checkpoint(self.best, weights_only=False)

    def _save_last(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self.last, weights_only=False)
        self.saved_step, self.saved_at = trainer.global_step, time.monotonic()
