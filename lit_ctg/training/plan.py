"""Which stages of a run are skipped, resumed or done again."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from lit_ctg import checkpoints, migrations
from lit_ctg.data.module import CHANGED_DATA
from lit_ctg.errors import UserError
from lit_ctg.files import digest
from lit_ctg.generation.settings import OPERATIONAL
from lit_ctg.training.stage import Stage, listed

# Changing one of these continues a stage from its checkpoint.
DECODING = ("model.generation.", "model.evaluation.", "data.eval_prompts")
LIMITS = ("max_steps", "max_epochs", "min_steps", "min_epochs", "max_time")
ADJUSTABLE = (*DECODING, *(f"trainer.{name}" for name in LIMITS))
ROLLOUT_OPTIONS = tuple(f"model.generation.{name}" for name in ("max_new_tokens", "chat", "max_thinking_tokens"))
OPEN_MAPPINGS = ("chat_template_kwargs", "api_extra", "logit_bias")  # each is one option, as its keys come and go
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
    action: Literal["start", "resume", "skip", "redo", "repair"]  # to repair is to sample missing shards again
    reason: str = ""
    checkpoint: Path | None = None  # to go on from
    trains_on: bool = False  # whether going on would overwrite weights that should be kept

    @property
    def path(self) -> Path:
        return self.stage.folder / "stage.json"


def _flat(config: Any, prefix: str) -> dict[str, Any]:
    if not isinstance(config, dict) or prefix.endswith(OPEN_MAPPINGS):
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
    options |= {key: value for key, value in trainer.items() if key in ADJUSTABLE or key.split(".")[1] in SHAPING}
    stopping = [given for given in listed(config["trainer"]["callbacks"]) if "EarlyStopping" in str(given)]
    return options | {"early stopping": stopping, "its place in the recipe": stage.is_last}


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
    if stage.is_last:
        stage.check_callbacks()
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


def plan(stages: list[Stage], given: Path | None = None) -> list[Step]:
    """Reads the run and writes nothing there, so every process reaches the same plan.

    `given` is a checkpoint that the user wants the last stage to go on from.
    """
    with drafted(stages) as drafts:
        steps = _plan(stages, drafts)
    if given:
        _go_on_from(given, steps[-1])
    for step in steps if steps[-1].action == "skip" else ():
        step.action = "skip"  # nothing would read the shards that are missing
    return steps


def _plan(stages: list[Stage], drafts: Path) -> list[Step]:
    steps: list[Step] = []
    for stage in stages:
        record = _record(stage, drafts)
        record["options"] |= {"earlier stages": digest([step.record for step in steps]), "init_from": stage.init_from}
        step = Step(stage, record, "start")
        if step.path.exists():
            follows_new_work = any(earlier.action not in ("skip", "repair") for earlier in steps)
            _compare(step, json.loads(step.path.read_bytes()), follows_new_work)
        elif any(any(folder.glob("[!.]*")) for folder in stage.results):
            step.action, step.reason = "redo", "the results in its folder have no record"
        steps.append(step)
    return steps


def _is_adjustable(key: str, stage: Stage) -> bool:
    shapes_rollouts = stage.module_class.trains_on_own_text and key.startswith(ROLLOUT_OPTIONS)
    return stage.kind == "fit" and key.startswith(ADJUSTABLE) and not shapes_rollouts


def _compare(step: Step, old: dict[str, Any], follows_new_work: bool) -> None:
    new, stage, last = step.record, step.stage, step.stage.checkpoints / "last.ckpt"
    if old["data"] != new["data"]:
        raise UserError(CHANGED_DATA)
    for role in old["models"].keys() & new["models"].keys():
        if old["models"][role] != new["models"][role]:
            raise UserError(f"This run was started with another {role}. Give that one, or train in a new folder.")
    if new["options"]["init_from"] is None:  # --init_from need not be typed again
        new["options"]["init_from"] = stage.init_from = old["options"]["init_from"]
    changed = _changed(old["options"], new["options"]) + ["earlier stages"] * follows_new_work
    moves_limit = any(key.startswith("trainer.") for key in changed)
    if lasting := [key for key in changed if not _is_adjustable(key, stage)]:
        step.action, step.reason = "redo", f"{lasting[0]} changed"
    elif stage.kind == "sample":
        is_whole = all(shard.exists() for shard in stage.shards)
        step.action = "resume" if not old["done"] else "skip" if is_whole else "repair"
    elif not last.exists():
        has_results = any(any(folder.glob("*.ckpt")) for folder in stage.results) or stage.model_folder.exists()
        step.action, step.reason = "redo" if has_results else "resume", "its last.ckpt is missing"
    elif moves_limit and _is_beyond_limit(checkpoints.read(last, mmap=True), stage):
        step.action, step.reason = "redo", "it has gone beyond the new limit"
    else:
        is_whole = old["done"] and (stage.model_folder.exists() or not stage.module_class.exports)
        step.action, step.checkpoint = "skip" if is_whole and not changed else "resume", last
        step.trains_on = old["done"] and moves_limit
    if not changed:  # an option that a newer release has added must not outdate the later stages
        step.record = {key: old[key] for key in new}


def _changed(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [key for key, value in new.items() if value != migrations.current_class(old.get(key, value))]


def _is_beyond_limit(checkpoint: dict[str, Any], stage: Stage) -> bool:
    limits = stage.config["trainer"]
    return 0 < limits["max_steps"] < checkpoint["global_step"] or 0 < (limits["max_epochs"] or 0) < checkpoint["epoch"]


def _go_on_from(given: Path, step: Step) -> None:
    """A checkpoint is resumed only under the options that it was trained with."""
    stage, checkpoint = step.stage, checkpoints.read(given, mmap=True)
    if "loops" not in checkpoint:
        raise UserError(f"{given.parent} is an export, which has no training state. Give it as --init_from.")
    is_stages_own = given.resolve().parent == stage.checkpoints.resolve()
    if is_stages_own and step.action == "redo" and (stage.checkpoints / "last.ckpt").exists():
        return  # it is outdated, with the rest of its stage
    old, new = (
        _flat(json.loads(re.sub(r'"[^"]*/stages/', '"', json.dumps(to_jsonable_python(options)))), "model")
        for options in (checkpoint["hyper_parameters"], dict(stage.module.hparams))
    )
    for key in _changed(old, new):
        if key != "model.backbone" and not _is_adjustable(key, stage):
            raise UserError(
                f"{given} was trained with {key} {old[key]}, not {new[key]}. Give that value to go on, "
                "or give the checkpoint as --init_from to train anew from its weights."
            )
    checkpoints.load_weights(stage.module, checkpoint)  # refuses weights that do not fit, before any work
    if is_stages_own:
        step.action, step.trains_on = "resume", True
    elif step.action != "start":
        step.action, step.reason = "redo", f"it goes on from {given}"
    step.checkpoint = given
