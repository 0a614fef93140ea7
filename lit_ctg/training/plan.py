"""Which stages of a run are skipped, resumed or done again."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from lit_ctg.data.module import CHANGED_DATA
from lit_ctg.errors import UserError
from lit_ctg.files import digest
from lit_ctg.generation.settings import OPERATIONAL
from lit_ctg.training.stage import Stage

# Changing one of these continues a stage from its checkpoint.
DECODING = ("model.generation.", "model.evaluation.", "data.eval_prompts")
LIMITS = ("max_steps", "max_epochs", "min_steps", "min_epochs", "max_time")
ADJUSTABLE = (*DECODING, *(f"trainer.{name}" for name in LIMITS))
# The trainer's options that shape the weights. The rest are hardware and logging.
SHAPING = (
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "limit_train_batches",
    "overfit_batches",
)


@dataclass
class Step:
    stage: Stage
    record: dict[str, Any]  # all that the stage's results depend on
    action: Literal["start", "resume", "skip", "redo"]
    reason: str = ""

    @property
    def path(self) -> Path:
        return self.stage.folder / "stage.json"


def _flat(config: Any, prefix: str) -> dict[str, Any]:
    if not isinstance(config, dict):
        return {prefix: config}
    inner = (_flat(value, prefix if key == "init_args" else f"{prefix}.{key}") for key, value in config.items())
    return {key: value for flat in inner for key, value in flat.items()}


def stage_options(stage: Stage) -> dict[str, Any]:
    config = stage.config
    options = _flat(config["model"], "model") | _flat(config["data"], "data") | {"seed": config["seed_everything"]}
    options = {key: value for key, value in options.items() if key not in ("data.path", "model.backbone")}
    options = {key: value for key, value in options.items() if key.removeprefix("model.generation.") not in OPERATIONAL}
    if stage.kind == "sample":
        unused = [f"model.{name}" for name in (*stage.module_class.training_options, "evaluation")]
        unused += [f"data.{name}" for name in stage.data_class.training_options]
        return {key: value for key, value in options.items() if ".".join(key.split(".")[:2]) not in unused}
    trainer = _flat(config["trainer"], "trainer")
    return options | {key: value for key, value in trainer.items() if key in ADJUSTABLE or key.split(".")[1] in SHAPING}


def _record(stage: Stage, drafts: Path) -> dict[str, Any]:
    """Checks the stage. A model that an earlier stage will make is stood in for by its untrained draft."""
    if stage.uses_stages:
        stage.stages_folder = drafts
    if not stage.has_weights:
        raise UserError(f"{type(stage.module).__name__} needs no training. Use generate with this config.")
    if str(stage.config["trainer"]["precision"]).startswith("16"):
        for model in stage.module.needed.values():
            model.refuse_float16()
    # Data and models count by content, so they may move.
    record = {"data": stage.data.check(stage.module), "models": stage.module.check(), "options": stage_options(stage)}
    if stage.uses_stages:
        needed = stage.module.needed.items()
        record["models"] = {role: model.revision for role, model in needed if not model.name.startswith(str(drafts))}
        stage.stages_folder = stage.folder.parent
        del stage.built
    return record


@contextmanager
def drafted(stages: list[Stage]) -> Iterator[Path]:
    """Yield a stand-in for RUN/stages, with an untrained draft of each model that a later stage reads."""
    used = {name for stage in stages for name in stage.uses_stages}
    with TemporaryDirectory() as drafts:
        for stage in stages:
            if stage.name in used:
                stage.module.export(Path(drafts, stage.name, "model"))
        yield Path(drafts)


def plan(stages: list[Stage]) -> list[Step]:
    """Reads the run and writes nothing there, so every process reaches the same plan."""
    with drafted(stages) as drafts:
        return _plan(stages, drafts)


def _plan(stages: list[Stage], drafts: Path) -> list[Step]:
    steps: list[Step] = []
    for stage in stages:
        record = _record(stage, drafts)
        record["options"] |= {"earlier stages": digest([step.record for step in steps]), "init_from": stage.init_from}
        step = Step(stage, record, "start")
        if step.path.exists():
            _compare(step, json.loads(step.path.read_bytes()), any(earlier.action != "skip" for earlier in steps))
        elif (stage.checkpoints / "last.ckpt").exists():
            step.action, step.reason = "redo", "its checkpoints are another stage's"
        steps.append(step)
    return steps


def _compare(step: Step, old: dict[str, Any], follows_new_work: bool) -> None:
    new = step.record
    if old["data"] != new["data"]:
        raise UserError(CHANGED_DATA)
    for role in old["models"].keys() & new["models"].keys():
        if old["models"][role] != new["models"][role]:
            raise UserError(f"This run was started with another {role}. Give that one, or train in a new folder.")
    if new["options"]["init_from"] is None:  # --init_from need not be typed again
        new["options"]["init_from"] = step.stage.init_from = old["options"]["init_from"]
    changed = [key for key in new["options"] if new["options"][key] != old["options"].get(key, new["options"][key])]
    changed += ["earlier stages"] * follows_new_work
    is_fit = step.stage.kind == "fit"
    if lasting := [key for key in changed if not (is_fit and key.startswith(ADJUSTABLE))]:
        step.action, step.reason = "redo", f"{lasting[0]} changed"
    else:
        is_whole = old["done"] and (not is_fit or (step.stage.checkpoints / "last.ckpt").exists())
        step.action = "skip" if is_whole and not changed else "resume"
    if not changed:  # an option that a newer release has added must not outdate the later stages
        step.record = {key: old[key] for key in new}
