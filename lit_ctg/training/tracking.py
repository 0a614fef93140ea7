"""What a run logs, to a CSV file and to Weights & Biases."""

import logging
import os
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only
lazy import wandb

from lit_ctg.errors import UserError, first_line
from lit_ctg.files import write_json, write_text
from lit_ctg.generation.outputs import write_results
from lit_ctg.generation.prompts import Result
from lit_ctg.options import Options

log = logging.getLogger(__name__)
SAMPLES = 16
PROGRESS_SECONDS = 20
Bars = Mapping[str, float]


class Tracking(Options):
    mode: Literal["offline", "online", "disabled"] | None = None
    """Of Weights & Biases. Default: WANDB_MODE, or else offline, which needs no account and sends nothing."""
    project: str = "lit_ctg"
    entity: str | None = None
    """The W&B user or team."""


def agent_run() -> str | None:
    """The id of the run that `wandb agent` has started this process for."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


class WandbRun(WandbLogger):
    """One W&B run for each stage. Its id lies in the stage's folder, so that a resumed stage goes on with it."""

    def __init__(self, tracking: Tracking, mode: str, stage: Any, resumes: bool) -> None:
        self.record = stage.folder / "wandb-id"
        stored = self.record.read_text() if resumes and self.record.exists() else None
        super().__init__(
            name=f"{stage.root.name}/{stage.name}",
            save_dir=stage.root,
            id=agent_run() or stored or uuid.uuid4().hex[:12],
            project=tracking.project,
            entity=tracking.entity,
            group=stage.root.name,
            job_type=stage.name,
            config=stage.config,
            mode=mode,
            resume="allow" if mode == "online" else None,
            settings=wandb.Settings(
                silent=mode == "offline", console="off", disable_git=True, x_save_requirements=False
            ),
        )
        del self._wandb_init["anonymous"]  # W&B warns that it is obsolete

    def log_hyperparams(self, params: Any) -> None:
        """The stage's whole config is logged already. This is called once the stage's folder is ready."""
        rank_zero_only(write_text)(self.record, str(self.version))


def mode_of(stage: Any) -> str:
    return stage.config["tracking"]["mode"] or os.environ.get("WANDB_MODE") or ("online" if agent_run() else "offline")


@rank_zero_only
def check_login(stages: Sequence[Any]) -> None:
    """Before a long stage of sampling, and not after it."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # read by W&B's own process
    if "online" in map(mode_of, stages):
        try:
            wandb.login()
        except wandb.Error as error:
            raise UserError(f"W&B: {first_line(error)} Run `wandb login`, or set --tracking.mode offline.") from None


@contextmanager
def wandb_loggers(stage: Any, resumes: bool, is_last: bool) -> Iterator[list[WandbRun]]:
    """A W&B sweep's agent expects one run, which the last stage takes."""
    tracking, mode = stage.built.tracking, mode_of(stage)
    if mode == "disabled" or (agent_run() and not is_last):
        yield []
        return
    logger, code = WandbRun(tracking, mode, stage, resumes), 1
    try:
        yield [logger]
        code = 0
    finally:
        if logger._experiment is not None:  # otherwise the next stage would log into this run
            logger.experiment.finish(exit_code=code)


class Throughput(Callback):
    """Over all processes and since the last logged step, with no time spent on validation."""

    def on_train_start(self, *_: Any) -> None:
        self.seconds, self.batches = 0.0, 0

    def on_train_batch_start(self, *_: Any) -> None:
        self.started = time.perf_counter()

    def on_train_batch_end(self, trainer: Any, module: LightningModule, *_: Any) -> None:
        self.seconds, self.batches = self.seconds + time.perf_counter() - self.started, self.batches + 1
        if trainer._logger_connector.should_update_logs:
            examples = self.batches * trainer.datamodule.batch_size * trainer.world_size
            module.log("train/examples_per_second", examples / self.seconds, batch_size=1)
            self.on_train_start()


class ProgressLines(Callback):
    """In place of the bar, where the output goes to a file."""

    due = 0.0

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self._is_due(trainer):
            log.info("  step %s of %s", trainer.global_step, module.planned_steps())

    def on_predict_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, at: int, *_: Any) -> None:
        if self._is_due(trainer):
            log.info("  batch %s of %s", at + 1, trainer.num_predict_batches[0])

    def _is_due(self, trainer: Trainer) -> bool:
        if is_due := trainer.is_global_zero and time.monotonic() >= self.due:
            self.due = time.monotonic() + PROGRESS_SECONDS
        return is_due


def log_samples(trainer: Trainer, results: Sequence[Result], plots: Mapping[str, Bars]) -> None:
    """As a table and charts in W&B, and as files beside the CSV log."""
    shown, step = results[:SAMPLES], trainer.global_step
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            rows = [[step, result.context, result.control or "", result.text] for result in shown]
            media: dict[str, Any] = {"samples": wandb.Table(["step", "prompt", "control", "text"], rows)}
            for name, bars in plots.items():
                table = wandb.Table(["label", "value"], list(map(list, bars.items())))
                media[name] = wandb.plot.bar(table, "label", "value", title=name)
            logger.log_metrics(media, step)
        elif logger.log_dir:
            write_results(Path(logger.log_dir, "samples", f"step-{step:06}.jsonl"), shown)
            for name, bars in plots.items():
                write_json(Path(logger.log_dir, "plots", f"{name}-{step:06}.json"), bars)
