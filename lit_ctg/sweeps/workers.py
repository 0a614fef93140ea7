"""Handing out trials. Any number of workers, in any processes, may share one sweep's folder."""

import json
import logging
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from lit_ctg.errors import UserError, require, unknown
from lit_ctg.files import digest, write_json
from lit_ctg.sweeps.space import Space
from lit_ctg.sweeps.trial import Reporter, open_study, run_trial, trial_of
from lit_ctg.training.plan import DECODING, plan, stage_options
from lit_ctg.training.processes import launch
from lit_ctg.training.recipe import Recipe
from lit_ctg.training.stage import Stage, parse_stages
from lit_ctg.training.stopping import SIGNALS

log = logging.getLogger(__name__)
VISIBLE = "CUDA_VISIBLE_DEVICES"


class Sweep:
    def __init__(self, space: Space, overrides: dict[str, str], root: Path) -> None:
        self.space, self.overrides, self.root = space, overrides, root.resolve()
        self.parsing, self.stopping = threading.Lock(), threading.Event()  # LightningCLI's parser has global state

    def recipe(self, values: dict[str, str], folder: Path) -> Recipe:
        quiet = {"trainer.default_root_dir": str(folder), "trainer.enable_progress_bar": "false"}
        return self.space.recipe(self.overrides, values, quiet)

    def folder(self, number: int) -> Path:
        return self.root / "trials" / str(number)

    def check(self, workers: int) -> list[dict[str, str]]:
        """Before anything is written. Returns each worker's environment."""
        stages, *_ = (parse_stages(self.recipe(values, self.root / "unused")) for values in self.space.ends())
        environments = own_gpus(stages[-1], workers)
        data, module = plan(stages)[-1].record["data"], stages[-1].module
        known = module.logged_keys()
        for name in self.space.objectives.keys() - known:
            raise unknown("objective", name, filter(lambda key: key.startswith("val/"), known))
        fixed = {
            key: value for key, value in self.overrides.items() if not key.endswith(("data.path", "trainer.devices"))
        }
        identity, path = digest(self.space.model_dump(exclude={"trials"}), fixed, data), self.root / "sweep.json"
        if path.exists() and json.loads(path.read_bytes()) != identity:
            raise UserError(f"{self.root} holds a sweep with other settings or data. Choose another --output.")
        write_json(path, identity)
        return environments

    def run(self, workers: int) -> Any:
        environments = self.check(workers)
        with ThreadPoolExecutor(workers) as pool:
            try:
                for worker in [pool.submit(self._work, environment) for environment in environments]:
                    worker.result()
            finally:
                self.stopping.set()
        return open_study(self.root, self.space)

    def _work(self, environment: dict[str, str]) -> None:
        while not self.stopping.is_set():
            with self._claim() as trial:
                if trial is None:
                    return
                self._try(trial, environment)

    @contextmanager
    def _claim(self) -> Iterator[Any]:
        """A running trial whose lock is free has lost its worker, and goes on before any new one starts."""
        with ExitStack() as held:
            with FileLock(self.root / "claim.lock"):
                study, claimed = open_study(self.root, self.space), None
                for number in (trial.number for trial in study.trials if trial.state.name == "RUNNING"):
                    with suppress(Timeout):
                        held.enter_context(FileLock(self.folder(number) / "trial.lock", blocking=False))
                        claimed = trial_of(study, number)
                        break
                if claimed is None and sum(trial.state.name != "WAITING" for trial in study.trials) < self.space.trials:
                    claimed = study.ask()
                    held.enter_context(FileLock(self.folder(claimed.number) / "trial.lock"))
            yield claimed

    def _try(self, trial: Any, environment: dict[str, str]) -> None:
        folder, values = self.folder(trial.number), self.space.suggest(trial)
        recipe, path = self.recipe(values, folder), folder / "result.json"
        try:
            with self.parsing:
                stages = parse_stages(recipe)
        except UserError as error:
            return self._finish(trial, {"error": str(error)})
        *keys, weights = _keys(stages)
        twins = (other for other in trial.study.trials if other.values and other.user_attrs.get("weights") == weights)
        twin: Any = next((other.user_attrs for other in twins if other.state.name == "COMPLETE"), {})
        trial.set_user_attr("weights", weights)
        trial.set_user_attr(
            "checkpoint", twin.get("checkpoint") or str(folder.relative_to(self.root) / "checkpoints/last.ckpt")
        )
        with ExitStack() as held:
            for stage, key in zip(stages, keys, strict=False):
                held.enter_context(_sharing(stage, self.root / "shared" / f"{stage.name}-{key[:12]}"))
            reporter, trained = (
                Reporter(self.root, self.space, trial.number, path),
                twin and self.root / twin["checkpoint"],
            )
            count = len(environment[VISIBLE].split(",")) if environment else stages[-1].processes
            code = launch(count, run_trial, recipe, reporter, trained or None, environment=environment)
        if code - 128 in SIGNALS or self.stopping.is_set():  # it stays running, for the next worker
            raise SystemExit(code or 128 + signal.SIGINT)
        result = json.loads(path.read_bytes()) if path.exists() else {}
        if code and "error" not in result:
            result = {"error": f"Its process ended with the code {code}."}
        return self._finish(trial, result | {"scores": twin.get("scores", {}) | result.get("scores", {})})

    def _finish(self, trial: Any, result: dict[str, Any]) -> None:
        states, scores = require("optuna.trial", "sweep").TrialState, result.get("scores", {})
        missing = [name for name in self.space.objectives if name not in scores]
        error = result.get("error") or (missing and f"It gave no finite {missing[0]}.")
        trial.set_user_attr("scores", scores)
        if error:
            trial.set_user_attr("error", error)
            trial.study.tell(trial, state=states.FAIL)
        elif result["is_pruned"]:
            trial.study.tell(trial, state=states.PRUNED)
        else:
            trial.study.tell(trial, [scores[name] for name in self.space.objectives])
        log.info(
            "Trial %s: %s",
            trial.number,
            error or ", ".join(f"{name} {scores[name]:.4g}" for name in self.space.objectives),
        )


def own_gpus(stage: Stage, workers: int) -> list[dict[str, str]]:
    """Each worker's share of the GPUs: `trainer.devices` of them, or by default an equal part."""
    total = torch.cuda.device_count() if stage.accelerator in ("cuda", "gpu") else 0
    if workers == 1 or not total:
        return [{}] * workers
    devices = str(stage.config["trainer"]["devices"])
    each = max(1, total // workers) if devices in ("auto", "-1") else int(devices) if devices.isdigit() else total + 1
    if each * workers > total:
        raise UserError(
            f"{workers} workers cannot share {total} GPUs. Give fewer, or a lower count in trainer.devices."
        )
    names = os.environ[VISIBLE].split(",") if VISIBLE in os.environ else list(map(str, range(total)))
    return [{VISIBLE: ",".join(names[at * each : (at + 1) * each])} for at in range(workers)]


def _keys(stages: list[Stage]) -> list[str]:
    """A digest of all that shapes each stage's results. The last stage's weights do not depend on decoding."""
    keys: list[str] = []
    for stage in stages:
        options = stage_options(stage)
        if stage is stages[-1] and not stage.module_class.trains_on_own_text:
            options = {key: value for key, value in options.items() if not key.startswith(DECODING)}
        sources = stage.config["model"]["init_args"].get("backbone"), stage.config["data"]["init_args"].get("path")
        keys.append(digest(keys, options, sources, stage.init_from))
    return keys


@contextmanager
def _sharing(stage: Stage, shared: Path) -> Iterator[None]:
    """Point a trial's stage at the folder of every trial that has the same one. Whoever fills it holds its lock."""
    shared.mkdir(parents=True, exist_ok=True)
    stage.folder.parent.mkdir(parents=True, exist_ok=True)
    if not stage.folder.is_symlink():
        stage.folder.symlink_to(Path("../../../shared", shared.name), target_is_directory=True)
    with FileLock(f"{shared}.lock") as lock:
        if (record := shared / "stage.json").exists() and json.loads(record.read_bytes())["done"]:
            lock.release()
        yield
