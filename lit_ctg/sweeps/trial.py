"""What runs inside a trial's own processes."""

import math
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_only

from lit_ctg.errors import UserError, first_line, require
from lit_ctg.files import write_json
from lit_ctg.sweeps.space import Space
from lit_ctg.training import run
from lit_ctg.training.recipe import Recipe


def open_study(root: Path, space: Space) -> Any:
    """A journal whose lock is a symbolic link, which also holds on NFS."""
    optuna, journal = require("optuna", "sweep"), require("optuna.storages.journal", "sweep")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna.create_study(
        study_name="sweep",
        storage=optuna.storages.JournalStorage(journal.JournalFileBackend(str(root / "study.log"))),
        directions=list(space.objectives.values()),
        sampler=optuna.samplers.TPESampler(n_startup_trials=space.startup_trials),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=space.startup_trials),
        load_if_exists=True,
    )


def trial_of(study: Any, number: int) -> Any:
    return require("optuna", "sweep").Trial(study, study.get_trials(deepcopy=False)[number]._trial_id)


class Reporter(Callback):
    """Saves the last stage's scores at each validation, and stops a trial that trails the others."""

    def __init__(self, root: Path, space: Space, number: int, path: Path) -> None:
        self.root, self.space, self.number, self.path = root, space, number, path

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        scores = {name: float(value) for name, value in trainer.callback_metrics.items() if name.startswith("val/")}
        scores, is_pruned = {name: value for name, value in scores.items() if math.isfinite(value)}, False
        objective, *others = self.space.objectives
        has_steps_left = trainer.state.fn == "fit" and trainer.global_step < trainer.lightning_module.planned_steps()  # type: ignore[operator]
        if trainer.is_global_zero and has_steps_left and objective in scores and not others:
            trial = trial_of(open_study(self.root, self.space), self.number)
            trial.report(scores[objective], trainer.global_step)
            is_pruned = bool(trial.should_prune())
        if trainer.is_global_zero:
            write_json(self.path, {"scores": scores, "is_pruned": is_pruned})
        trainer.should_stop = trainer.strategy.broadcast(is_pruned)


def run_trial(recipe: Recipe, reporter: Reporter, trained: Path | None) -> None:
    """`trained` is an earlier trial's checkpoint that differs only in how it decodes."""
    try:
        if not trained:
            run.fit(recipe, "last", callbacks=[reporter])
        if trained or not reporter.path.exists():
            run.evaluate("validate", recipe, str(trained or "last"), callbacks=[reporter], verbose=False)
    except Exception as error:
        rank_zero_only(write_json)(reporter.path, {"error": first_line(error)})
        if not isinstance(error, UserError):
            raise
        raise SystemExit(2) from None
