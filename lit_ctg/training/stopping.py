"""The two reasons to stop a run early: a signal, and gradients that stay non-finite."""

import logging
import os
import signal
import threading
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_ctg.errors import UserError
from lit_ctg.training.module import from_all_processes

log = logging.getLogger(__name__)
SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]
PATIENCE, SCALED_PATIENCE = 3, 30  # a float16 loss scale overflows for some steps before it settles


class Interruption(Callback):
    """Notes a signal, so that all processes can save and stop together between two steps.

    Lightning's own handlers talk to the other processes, or write a checkpoint, in the middle of a step.
    """

    def __init__(self) -> None:
        self.received = self.agreed_on = 0
        self.can_stop_at_once = False

    def on_train_start(self, *_: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:  # Lightning puts the earlier handlers back at the end
                signal.signal(number, self._note)

    def on_predict_start(self, trainer: Trainer, *_: Any) -> None:
        self.on_train_start()
        self.can_stop_at_once = trainer.world_size == 1  # a shard is written whole or not at all

    def _note(self, number: int, _: Any) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
        if self.can_stop_at_once:
            self.agreed_on = number
            self.stop()
        os.write(2, b"\nStopping once this step is saved.\n")  # a handler may not use a buffered stream

    def agreed(self, trainer: Trainer) -> bool:
        """Whether any process has had a signal, which then gives each the same exit code. All must call this."""
        self.agreed_on = max(from_all_processes(trainer, [self.received]))
        return bool(self.agreed_on)

    def stop(self) -> None:
        log.info("Stopped. Go on with the same command and --ckpt_path last.")
        raise SystemExit(128 + self.agreed_on)

    def stop_if_asked(self, trainer: Trainer) -> None:
        if self.agreed(trainer):
            self.stop()

    def on_predict_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self.stop_if_asked(trainer)


class FiniteGradients(Callback):
    """Skips a step whose gradients are not finite, so the weights always are. DDP gives all processes the same ones."""

    def __init__(self) -> None:
        self.in_a_row = self.taken = 0

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Any) -> None:
        gradients = [weight.grad for weight in module.parameters() if weight.grad is not None]
        if torch.nn.utils.get_total_norm(gradients).isfinite():
            self.in_a_row, self.taken = 0, self.taken + 1
            return
        self.in_a_row += 1
        is_scaled = getattr(trainer.precision_plugin, "scaler", None) is not None
        if self.in_a_row >= (SCALED_PATIENCE if is_scaled else PATIENCE):
            self.refuse(trainer)
        if not is_scaled:  # a scaler skips the step itself
            log.warning("Step %s is skipped, as its loss or gradients are not finite.", trainer.global_step)
            module.zero_grad()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.in_a_row and not self.taken:
            self.refuse(trainer)

    def refuse(self, trainer: Trainer) -> None:
        raise UserError(
            f"The loss or its gradients were not finite for {self.in_a_row} steps, up to step {trainer.global_step}. "
            "The last good checkpoint is kept. Lower the learning rate, or train in bf16-mixed or 32-true."
        )
