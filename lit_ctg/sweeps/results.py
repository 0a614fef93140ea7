"""What a sweep ends with: a table, a plot and the best config."""

from typing import Any

import numpy as np

from lit_ctg.errors import UserError
from lit_ctg.evaluation import tables
from lit_ctg.evaluation.figures import drawing
from lit_ctg.files import write_text
from lit_ctg.sweeps.workers import Sweep
from lit_ctg.terminal import as_text
from lit_ctg.training.run import dump
from lit_ctg.training.stage import parse_stages


def best_trial(study: Any) -> Any:
    """Of the trials that no other beats on every objective, the best when each objective's span counts alike."""
    front = study.best_trials
    signs = [1 if way.name == "MAXIMIZE" else -1 for way in study.directions]
    gains = np.array([trial.values for trial in front]) * signs
    spans = np.ptp(gains, axis=0)
    # Where two tie, the first objective decides.
    return front[int(((gains - gains.min(axis=0)) / np.where(spans, spans, 1) @ [1.001, 1][: len(spans)]).argmax())]


def write_results(sweep: Sweep, study: Any) -> str:
    """Returns the table, as text."""
    space, trials = sweep.space, study.trials
    front = {trial.number for trial in study.best_trials}
    if not front:
        errors = [trial.user_attrs["error"] for trial in trials if "error" in trial.user_attrs]
        raise UserError(f"No trial has finished. {errors[0] if errors else 'Other workers may still be running.'}")
    best = best_trial(study)
    rows: list[list[Any]] = [["trial", "state", *space.objectives, *space.search, "note"]]
    for trial in trials:
        note = "best" if trial.number == best.number else "on the front" * (trial.number in front)
        scores = [trial.user_attrs.get("scores", {}).get(name, "") for name in space.objectives]
        values = [trial.params.get(key, "") for key in space.search]
        rows.append([trial.number, trial.state.name.lower(), *scores, *values, trial.user_attrs.get("error", note)])
    write_text(sweep.root / "trials.csv", tables.spreadsheet(rows))
    _plot(sweep, [trial for trial in trials if trial.state.name == "COMPLETE"], front)
    recipe = space.recipe(sweep.overrides, best.params, {"trainer.default_root_dir": sweep.root / "best"})
    write_text(sweep.root / "best.yaml", dump(parse_stages(recipe)))
    return as_text([[f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows])


def _plot(sweep: Sweep, trials: list[Any], front: set[int]) -> None:
    """The first objective against the second, or against the trial's number."""
    first, *second = sweep.space.objectives
    with drawing(sweep.root / "trials.png") as figure:
        axes = figure.subplots()
        for trial in trials:
            point = trial.values[1] if second else trial.number, trial.values[0]
            axes.plot(*point, "o", color="C1" if trial.number in front else "C0")
            axes.annotate(str(trial.number), point, (4, 4), textcoords="offset points", size=8)
        axes.set(xlabel=second[0] if second else "trial", ylabel=first, title="Orange: no other trial is better in all")
