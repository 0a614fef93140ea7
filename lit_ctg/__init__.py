"""Controllable text generation on PyTorch Lightning.

Each function imports what it needs when it is called, so that `--help` never waits for torch.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lit_ctg.errors import UserError
lazy from lit_ctg.generation.generator import TextGenerator

type Paths = str | Path | Sequence[str | Path]

__all__ = ["UserError", "evaluate", "export", "fit", "load"]


def fit(
    config: Paths,
    options: Mapping[str, Any] | None = None,
    *,
    ckpt_path: str | Path | None = None,
    init_from: str | Path | None = None,
) -> Path:
    """Train, and return the checkpoint. `options` are the shell's dotted ones, as in {"data.path": "texts.csv"}."""
    from lit_ctg.training import run
    from lit_ctg.training.recipe import Recipe

    resumed, start = (None if path is None else str(path) for path in (ckpt_path, init_from))
    return run.fit(Recipe.read(list(map(str, _listed(config))), options), resumed, start)


def load(path: Paths, *, device: str = "auto", dtype: str = "float32", **options: Any) -> TextGenerator[Any]:
    """Open a checkpoint, a run, an export or its name on Hugging Face; or several, which then steer together.

    `options` replace the modules' saved arguments.
    """
    from lit_ctg.checkpoints import load_generator

    return load_generator(_listed(path), **options).place(device, dtype)


def export(path: str | Path, output: str | Path, **options: Any) -> None:
    """Save a checkpoint as a folder of safetensors and JSON. `options` are those of `load`."""
    from lit_ctg.training import checkpoints

    checkpoints.export(path, Path(output), **options)


def evaluate(
    inputs: Paths,
    output: str | Path | None = None,
    *,
    baseline: str | None = None,
    group_by: str | Sequence[str] = (),
    ratings: Paths = (),
    device: str = "auto",
    dtype: str = "float32",
    **options: Any,
) -> dict[str, dict[str, dict[str, float | None]]]:
    """Score files of generations, and return what metrics.json holds. With `output`, write the report too."""
    from lit_ctg.data.source import Reading
    from lit_ctg.evaluation import report, run
    from lit_ctg.evaluation.options import HEADLINE, Evaluation, check_report_folder
    from lit_ctg.models.hardware import Placement

    reading = Reading.checked(**{name: options.pop(name) for name in options.keys() & Reading.model_fields.keys()})
    evaluation, placement = Evaluation.checked(**{"metrics": HEADLINE} | options), Placement.named(device, dtype)
    if folder := Path(output) if output else None:
        check_report_folder(folder)
    files, sheets = list(map(Path, _listed(inputs))), list(map(Path, _listed(ratings) if ratings else ()))
    groups = _listed(group_by) if group_by else []
    found = run.evaluate(files, folder, evaluation, reading, placement, baseline, groups, sheets)
    return report.as_plain(found.values, found)


def _listed(names: Paths) -> list[Any]:
    if not (listed := [names] if isinstance(names, str | Path) else list(names)):
        raise UserError("The list is empty. Give one name or more.")
    return listed
