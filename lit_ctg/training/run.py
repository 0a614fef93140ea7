"""Running a recipe in its folder."""

import gc
import logging
from collections import ChainMap
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only

from lit_ctg import checkpoints
from lit_ctg.errors import UserError
from lit_ctg.exports import locate
from lit_ctg.files import write_json, write_text
from lit_ctg.generation.outputs import write_results
from lit_ctg.models.holder import pinned
from lit_ctg.terminal import as_text
from lit_ctg.training.checkpoints import start_from
from lit_ctg.training.controller import Controller
from lit_ctg.training.module import from_all_processes
from lit_ctg.training.ownership import in_use, is_occupied, keep_results, owning
from lit_ctg.training.plan import Step, plan
from lit_ctg.training.recipe import Recipe
from lit_ctg.training.saving import Checkpointer
from lit_ctg.training.stage import Stage, parse_stages
from lit_ctg.training.stopping import FiniteGradients, Interruption
from lit_ctg.training.tracking import Throughput, check_login, wandb_loggers

log = logging.getLogger(__name__)
say = rank_zero_only(log.info)
NOTES = {"skip": "done already", "resume": "resuming", "redo": "again, as {}", "repair": "its missing shards"}


def dump(stages: list[Stage], with_root: bool = True) -> str:
    """The recipe with every value filled in, ready for `--config`."""
    entries = [
        {"name": stage.name, "run": stage.kind, "init_from": stage.init_from, **stage.config} for stage in stages
    ]
    for entry in [] if with_root else entries:
        entry["trainer"] = entry["trainer"] | {"default_root_dir": None}
    return yaml.safe_dump({"stages": entries}, sort_keys=False, allow_unicode=True)


def _checkpoint_path(root: Path, name: str) -> Path:
    return locate(root / "checkpoints" / f"{name}.ckpt" if name in ("last", "best") else name)


def fit(
    recipe: Recipe, ckpt_path: str | None = None, init_from: str | None = None, callbacks: Sequence[Callback] = ()
) -> Path:
    """Returns where the last checkpoint is written. `callbacks` join the last stage."""
    stages = parse_stages(recipe)
    root, last = stages[0].root, stages[-1].checkpoints / "last.ckpt"
    with ExitStack() as held:
        if was_occupied := is_occupied(root):
            held.enter_context(owning(root))
        steps = _checked_plan(stages, ckpt_path, init_from)
        check_login(stages)
        if not was_occupied:  # only now, so that a mistake leaves no folder behind
            stages[0].trainer()
            held.enter_context(owning(root))
            if is_occupied(root):
                raise UserError(in_use(root))
        config = dump(stages, with_root=False)
        for number, step in enumerate(steps, start=1):
            note = NOTES.get(step.action, "").format(step.reason)
            say(f"Stage {number} of {len(steps)}: {step.stage.name}" + (f" ({note})" if note else ""))
            if step.action != "skip":
                _run(step, config, callbacks if step is steps[-1] else ())
            vars(step.stage).pop("built", None)  # frees its models
            gc.collect()
    if stages[-1].kind == "fit" and last.exists():
        say(f"Done. The checkpoint is {last}")
    return last


def _checked_plan(stages: list[Stage], ckpt_path: str | None, init_from: str | None) -> list[Step]:
    root = stages[0].root
    given = None if ckpt_path in (None, "last") else _checkpoint_path(root, str(ckpt_path))
    is_own = ckpt_path == "last" or (given is not None and given.resolve().is_relative_to(root.resolve()))
    if is_occupied(root) and not is_own:
        raise UserError(
            f"{root} holds a run. Go on with --ckpt_path last, or choose another --trainer.default_root_dir."
        )
    if is_occupied(root) and any(stage.config["trainer"]["fast_dev_run"] for stage in stages):
        raise UserError(f"{root} holds a run. Give fast_dev_run a --trainer.default_root_dir of its own.")
    if init_from:
        trained = checkpoints.class_of(checkpoints.read(init_from))
        fitting = [s for s in stages if not s.init_from and issubclass(s.module_class, trained)]
        if not fitting:
            raise UserError(f"{init_from} holds a {trained.__name__}, which this config does not train.")
        for stage in fitting + [stage for stage in stages if stage.module_class in trained.parts]:
            stage.init_from = init_from
    own = [last for stage in stages if is_own and (last := stage.checkpoints / "last.ckpt").exists()]
    found = [checkpoints.pins_of(checkpoints.read(path, mmap=True)) for path in filter(None, (given, init_from, *own))]
    is_last = given is not None and given.resolve() == (stages[-1].checkpoints / "last.ckpt").resolve()
    with pinned(dict(ChainMap(*found))):
        return plan(stages, None if is_last else given)


class _Opening(Callback):
    """Prepares a stage's folder. It runs once all processes are up, and so after each has made its plan."""

    def __init__(self, step: Step, config: str) -> None:
        self.step, self.config = step, config

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        trainer.strategy.barrier()
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            keep_results(self.step)
            write_text(self.step.stage.root / "config.yaml", self.config)
            write_json(self.step.path, self.step.record | {"done": self.step.action == "repair"})
        trainer.strategy.barrier()


def _run(step: Step, config: str, more: Sequence[Callback]) -> None:
    stage, resume = step.stage, step.checkpoint
    if stage.kind == "sample":
        step.record = step.record | {"shards": len(stage.shards)}
    sources = [stage.resolve(stage.init_from), *(part.checkpoints / "last.ckpt" for part in stage.parts)]
    for source in filter(None, [] if resume else sources):
        start_from(stage.module, checkpoints.read(source))
    interruption, gradients = Interruption(), FiniteGradients()
    callbacks: tuple[Callback, ...] = _Opening(step, config), interruption, *more
    if stage.kind == "sample":
        trainer = stage.trainer(*callbacks, limit_predict_batches=None, inference_mode=False)
        trainer.predict(stage.module, stage.data.sample_dataloader(stage.folder), return_predictions=False)
    else:
        stage.module.model_folder = stage.model_folder
        callbacks += gradients, Throughput(), _Closing(stage.checkpoints, resume)
        if stage.config["trainer"]["enable_checkpointing"] is not False:
            callbacks += (Checkpointer(stage.checkpoints, stage.built.checkpoint, interruption, gradients),)
        with wandb_loggers(stage, step.action == "resume", stage.is_last) as loggers:
            trainer = stage.trainer(*callbacks, loggers=loggers)
            trainer.fit(stage.module, datamodule=stage.data, ckpt_path=resume, weights_only=True)
    trainer.strategy.barrier()
    if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        write_json(step.path, step.record | {"done": True})
    trainer.strategy.barrier()
    interruption.stop_if_asked(trainer)


class _Closing(Callback):
    """Where a resumed stage had no step left to train, its checkpoint still takes the new options."""

    def __init__(self, folder: Path, resumed: Path | None) -> None:
        self.last, self.resumed = folder / "last.ckpt", resumed

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.resumed and trainer.is_global_zero:
            checkpoint = checkpoints.read(self.resumed)
            if checkpoint["global_step"] == trainer.global_step:
                pl_module.on_save_checkpoint(checkpoint)
                checkpoints.write(checkpoint, self.last)


def final_stage(recipe: Recipe, ckpt_path: str | None) -> Stage:
    """The recipe's last stage, with the checkpoint's weights."""
    stage = parse_stages(recipe)[-1]
    if ckpt_path:
        checkpoint = checkpoints.read(_checkpoint_path(stage.root, ckpt_path))
        with pinned(checkpoints.pins_of(checkpoint)):
            checkpoints.load_weights(stage.module, checkpoint)
    elif stage.has_weights:
        raise UserError(
            f"A {type(stage.module).__name__} must be trained. Run fit with this config, then give --ckpt_path."
        )
    return stage


def evaluate(
    command: str,
    recipe: Recipe,
    ckpt_path: str | None,
    output: str | None = None,
    callbacks: Sequence[Callback] = (),
    verbose: bool = True,
) -> None:
    """validate, test or predict."""
    stage = final_stage(recipe, ckpt_path)
    trainer = stage.trainer(*callbacks, inference_mode=False)
    if command != "predict":
        getattr(trainer, command)(stage.module, datamodule=stage.data, verbose=False)  # its table cuts long names
        if trainer.is_global_zero and verbose:
            print(as_text([[name, f"{float(score):.6g}"] for name, score in trainer.callback_metrics.items()]))
        return
    path = Path(output) if output else stage.root / "predictions.jsonl"
    if not isinstance(stage.module, Controller):
        raise UserError(f"A {type(stage.module).__name__} does not generate text.")
    if path.exists():
        raise UserError(f"{path} exists. Choose another --output, or delete it.")
    prompts = stage.data.predict_prompts
    stage.module.rows(prompts)  # refuses a bad prompt before any work
    batches: Any = trainer.predict(stage.module, datamodule=stage.data, return_predictions=True)
    results = from_all_processes(trainer, list(chain.from_iterable(batches)))
    if trainer.is_global_zero:
        position = {prompt.id: at for at, prompt in enumerate(prompts)}
        write_results(path, sorted(results, key=lambda result: position[result.id]), stage.module.provenance())
        say(f"Wrote {len(results):,} texts to {path}")
