"""A config file as a list of stages, each an ordinary LightningCLI config."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from lit_ctg.errors import UserError, unknown
from lit_ctg.files import configs_folder
from lit_ctg.migrations import current_class

SECTIONS = ("model", "data", "trainer", "checkpoint", "tracking", "seed_everything")
STAGE_KEYS = ("name", "run", "init_from", "shares")
Config = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    name: str
    stages: list[Config]  # each holds the file's top level, with the stage's own entries merged in
    overrides: dict[str, str]  # from the command line

    @classmethod
    def read(cls, names: list[str], overrides: Mapping[str, Any] | None = None) -> Recipe:
        """Later files add to earlier ones."""
        if not names:
            raise UserError("Give --config: a YAML file, or a shipped one such as quickstart or critic/sentiment.")
        config: Config = reduce(merge, map(_read, names), {})
        entries = config.pop("stages", None) or [{"name": "train"}]
        if not isinstance(entries, list):
            raise UserError("`stages` must be a list, with a name for each stage.")
        stages = [merge(config, _checked(entry, (*SECTIONS, *STAGE_KEYS), "A stage")) for entry in entries]
        stage_names = [str(stage.get("name", "")) for stage in stages]
        if len(set(stage_names)) < len(stages) or not all(re.fullmatch(r"\w[\w-]*", name) for name in stage_names):
            raise UserError("Give each stage its own name, made of letters, digits, _ and -.")
        for stage in stages:
            if shared := stage.pop("shares", None):  # options of the recipe's model, for a stage of another class
                options = config.get("model", {}).get("init_args", {})
                stage["model"] = merge(
                    {"init_args": {name: options[name] for name in shared if name in options}}, stage["model"]
                )
            stage.setdefault("data", {"class_path": "lit_ctg.data.module.CorpusData"})  # prompts, and no training
            if stage.setdefault("run", "fit") not in ("fit", "sample"):
                raise unknown("kind of stage", str(stage["run"]), ("fit", "sample"))
        for key in overrides or {}:
            if key.startswith("stages.") and key.split(".")[1] not in stage_names:
                raise unknown("stage", key.split(".")[1], stage_names)
        path = find_config(names[-1]).resolve()
        is_shipped = path.is_relative_to(configs_folder().resolve())
        name = "-".join(path.relative_to(configs_folder().resolve()).with_suffix("").parts) if is_shipped else path.stem
        return cls(name, stages, {key: typed(value) for key, value in (overrides or {}).items()})


def typed(value: Any) -> str:
    """A value as it would be given on the command line."""
    return str(value) if isinstance(value, str | Path) else json.dumps(value, default=str)


def shipped_configs() -> list[str]:
    folder = configs_folder()
    return sorted(path.relative_to(folder).with_suffix("").as_posix() for path in folder.rglob("*.yaml"))


def find_config(name: str) -> Path:
    short = name.removeprefix("configs/").removesuffix(".yaml")
    if Path(name).is_file():
        return Path(name)
    if short not in shipped_configs():
        raise unknown("config", name, shipped_configs())
    return configs_folder() / f"{short}.yaml"


def read_yaml(name: str) -> Any:
    try:
        return yaml.safe_load(find_config(name).read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from None


def _read(name: str) -> Config:
    config, path = _checked(read_yaml(name), (*SECTIONS, "stages", "init_from"), name), find_config(name)
    signs_of_a_run = (file for pattern in ("stages/*/stage.json", "*/last.ckpt") for file in path.parent.glob(pattern))
    if path.name == "config.yaml" and any(signs_of_a_run):
        # A run's own config stands for the folder that it lies in, wherever that was when it was written.
        for stage in config.get("stages") or []:
            (stage.get("trainer") or {}).pop("default_root_dir", None)
        config = merge(config, {"trainer": {"default_root_dir": str(path.parent)}})
    return config


def _checked(config: Any, keys: tuple[str, ...], what: str) -> Config:
    if not isinstance(config, dict):
        raise UserError(f"{what} must be a mapping with keys such as model, data and trainer.")
    for key in config.keys() - set(keys):
        raise unknown("config key", str(key), keys)
    for key in ("model", "data"):  # `init_args` may be left implicit
        if isinstance(section := config.get(key), dict):
            bare = {name: section.pop(name) for name in section.keys() - {"class_path", "init_args", "dict_kwargs"}}
            section["init_args"] = (section.get("init_args") or {}) | bare
            section |= {name: current_class(section[name]) for name in section.keys() & {"class_path"}}
    return config


def merge(base: Any, update: Any) -> Any:
    """Mappings merge key by key, except that naming another class starts afresh."""
    if not (isinstance(base, dict) and isinstance(update, dict)):
        return update
    if "class_path" in base and update.get("class_path", base["class_path"]) != base["class_path"]:
        return update
    return base | {key: merge(base.get(key), value) for key, value in update.items()}
