"""One stage of a recipe: LightningCLI parses its config and builds its module, data and trainer."""

import json
import logging
import re
import sys
import warnings
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
import yaml
from jsonargparse import ArgumentError, ArgumentParser, DefaultHelpFormatter, Namespace
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from pydantic import ValidationError

from lit_ctg.data.module import CorpusData
from lit_ctg.errors import UserError, first_line, unknown
from lit_ctg.models.hardware import default_device, has_fast_bfloat16
from lit_ctg.models.pretrained import hide_loading_bars
from lit_ctg.options import explain
from lit_ctg.training.checkpoints import SafeCheckpointIO
from lit_ctg.training.module import BaseModule
from lit_ctg.training.recipe import SECTIONS, Config, Recipe
from lit_ctg.training.saving import Saving
from lit_ctg.training.tracking import ProgressLines, Tracking, agent_run

TRAINER_DEFAULTS = {"num_sanity_val_steps": 0, "enable_model_summary": False, "log_every_n_steps": 10}
NOISE = (
    ".*LeafSpec",
    ".*the logging interval",
    ".*in eval mode",
    "predict returned None",
    ".*transfer_batch_to_device",
    ".*does not have many workers",
)
BOILERPLATE = r"Union subtypes|Subtypes:|Errors:|Given value|NoneType|further information|class_path .*:$"


class StageCLI(LightningCLI):
    """Parses only. Building waits until the whole recipe has been checked."""

    def __init__(self, args: list[str]) -> None:
        super().__init__(
            BaseModule,
            CorpusData,
            args=args,
            run=False,
            subclass_mode_model=True,
            subclass_mode_data=True,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            seed_everything_default=0,
            trainer_defaults=TRAINER_DEFAULTS,
            parser_kwargs={"exit_on_error": False},
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--checkpoint", type=Saving, default=Saving())
        parser.add_argument("--tracking", type=Tracking, default=Tracking())

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)

    def instantiate_classes(self) -> None:
        pass


def _flag(key: str, value: str) -> str:
    group, _, name = key.rpartition(".")
    if value == "null" and group.startswith("model."):  # jsonargparse takes it for a group's option only as JSON
        return f"--{group}={json.dumps({name: None})}"
    return f"--{key}={value}"


def _parse(config: Config, overrides: dict[str, str]) -> StageCLI:
    sections = json.dumps({key: value for key, value in config.items() if key in SECTIONS}, default=str)
    try:
        return StageCLI([f"--config={sections}", *(_flag(*item) for item in overrides.items())])
    except ArgumentError as error:
        lines = [line.strip(" -") for line in str(error).splitlines() if not re.search(BOILERPLATE, line)]
        raise UserError(f"Bad option: {' '.join(lines)[:400]}") from None


def _keys(config: Any, prefix: str = "") -> set[str]:
    if not isinstance(config, dict):
        return set()
    named = {(prefix if key == "init_args" else f"{prefix}{key}."): value for key, value in config.items()}
    return {key[:-1] for key in named}.union(*(_keys(value, key) for key, value in named.items()))


class Stage:
    def __init__(self, config: Config, overrides: dict[str, str], recipe_name: str) -> None:
        self.name, self.kind, self.init_from = config["name"], config["run"], config.get("init_from")
        self.cli = _parse(config, overrides)
        self.config = yaml.safe_load(self.cli.parser.dump(self.cli.config, skip_unset=False, skip_validation=True))
        trainer = self.config["trainer"]
        trainer["default_root_dir"] = trainer["default_root_dir"] or "-".join(
            filter(None, (f"runs/{recipe_name}", agent_run()))
        )
        self.root = Path(trainer["default_root_dir"]).expanduser()
        self.folder = self.root / "stages" / self.name
        self.checkpoints = self.folder / "checkpoints"
        self.stages_folder = self.folder.parent
        self.parts: list[Stage] = []  # the earlier stages that train parts of its module

    @property
    def is_last(self) -> bool:
        return self.checkpoints.parent == self.root

    @property
    def model_folder(self) -> Path:
        return self.checkpoints.with_name("model")

    @property
    def results(self) -> list[Path]:
        """The folders that it writes. The one with its record comes last."""
        return [self.model_folder, self.checkpoints, self.folder]

    @property
    def shards(self) -> list[Path]:
        """The files that a sampling stage writes."""
        self.data.check(self.module)
        return [shard.path for shard in self.data.sample_dataloader(self.folder).items]

    @property
    def uses_stages(self) -> list[str]:
        """The stages whose exported model this stage's module reads."""
        return re.findall(r"\$\{stages\}/([\w-]+)/model\b", json.dumps(self.config["model"]))

    def resolve(self, value: Any) -> Any:
        """`${stages}` stands for RUN/stages, through which a stage names an earlier one's results."""
        if isinstance(value, list):
            return [self.resolve(item) for item in value]
        if isinstance(value, dict):
            return {key: self.resolve(item) for key, item in value.items()}
        return value.replace("${stages}", str(self.stages_folder)) if isinstance(value, str) else value

    @cached_property
    def built(self) -> Namespace:
        config = self.cli.config.clone()
        for key, value in list(config.items()):
            config[key] = self.resolve(value)
        seed_everything(self.config["seed_everything"], workers=True, verbose=False)
        try:
            return self.cli.parser.instantiate(config)
        except ValueError as error:  # jsonargparse wraps what a constructor raises
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, UserError | ValidationError):
                cause = cause.__cause__
            if cause is None:
                raise
            raise UserError(explain(cause) if isinstance(cause, ValidationError) else str(cause)) from None

    @property
    def module_class(self) -> Any:
        return resolve_name(self.config["model"]["class_path"])

    @property
    def module(self) -> Any:
        return self.built.model

    @property
    def has_weights(self) -> bool:
        return any(True for _ in self.module.parameters())

    @property
    def data(self) -> CorpusData:
        return self.built.data

    @property
    def data_class(self) -> Any:
        return resolve_name(self.config["data"]["class_path"])

    @property
    def processes(self) -> int:
        """On this node."""
        return Trainer(
            accelerator=self.accelerator, devices=self.config["trainer"]["devices"], barebones=True
        ).num_devices

    @property
    def accelerator(self) -> Any:
        """`auto` is the device that `generate` would take. Lightning's own would also take Apple's GPU."""
        given = self.config["trainer"]["accelerator"]
        return default_device() if given == "auto" else given

    def trainer(self, *callbacks: Callback, loggers: Sequence[Any] | None = None, **forced: Any) -> Trainer:
        """With `loggers`, it also has a CSV log and those of the config."""
        seed_everything(self.config["seed_everything"], workers=True, verbose=False)
        options: Config = dict(vars(self.built.trainer), default_root_dir=self.root, **forced)
        if options["accelerator"] == "auto":
            options["accelerator"] = self.accelerator
        options["plugins"] = [SafeCheckpointIO(), *listed(options["plugins"])]
        if not any(isinstance(plugin, Precision) for plugin in options["plugins"]):
            options["precision"] = options["precision"] or default_precision(str(options["accelerator"]))
        options["callbacks"] = [*callbacks, *filter(self._can_serve, listed(options["callbacks"]))]
        if options["enable_progress_bar"] is not False and not sys.stdout.isatty():
            options["callbacks"].append(ProgressLines())
            options["enable_progress_bar"] = any(isinstance(given, ProgressBar) for given in options["callbacks"])
        options["enable_checkpointing"] = any(isinstance(callback, Checkpoint) for callback in options["callbacks"])
        own = [] if isinstance(options["logger"], bool) else listed(options["logger"])
        options["logger"] = loggers is not None and [CSVLogger(self.root / "logs", name=self.name), *loggers, *own]
        try:
            return Trainer(**options)
        except (MisconfigurationException, ValueError) as error:
            raise UserError(f"Bad trainer option: {first_line(error)}") from None

    def _can_serve(self, callback: Callback) -> bool:
        """A callback that watches a score, such as EarlyStopping, skips a stage that does not log that score."""
        monitor = getattr(callback, "monitor", None)
        is_unvalidated = str(monitor).startswith("val/") and self.config["trainer"]["limit_val_batches"] == 0
        return not monitor or (self.kind == "fit" and not is_unvalidated and monitor in self.module.logged_keys())

    def check_callbacks(self) -> None:
        """Of the last stage, which every callback must serve."""
        for callback in listed(self.built.trainer.callbacks) if self.kind == "fit" else ():
            if (monitor := getattr(callback, "monitor", None)) and monitor not in self.module.logged_keys():
                raise unknown("score to monitor", monitor, self.module.logged_keys())


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def default_precision(accelerator: str) -> str:
    on_gpu = accelerator in ("gpu", "cuda") and torch.cuda.is_available()
    is_fast = (on_gpu or accelerator == "cpu") and has_fast_bfloat16(torch.device("cuda" if on_gpu else "cpu"))
    return "bf16-mixed" if is_fast else "32-true"


def quieten() -> None:
    """Hide the libraries' banners, which would repeat at every stage."""
    hide_loading_bars()
    for name in ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.seed"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in NOISE:
        warnings.filterwarnings("ignore", message=message)


@cache
def _option_keys(config: str, classes: tuple[tuple[str, str], ...]) -> set[str]:
    """Cached, as a sweep parses one recipe for every trial."""
    return _keys(Stage(json.loads(config), dict(classes), "").config)


def parse_stages(recipe: Recipe) -> list[Stage]:
    """An option on the command line goes to every stage that has it. One that none has is an error."""
    quieten()
    stages, known = [], set()
    for config in recipe.stages:
        prefix = f"stages.{config['name']}."
        # A class chosen on the command line decides which options there are.
        classes = {key: value for key, value in recipe.overrides.items() if key in ("model", "data")}
        keys = _option_keys(json.dumps(config, default=str), tuple(classes.items())) if recipe.overrides else set()
        known |= keys | {prefix + key for key in keys}
        shared = {key: value for key, value in recipe.overrides.items() if _has(keys, key)}
        own = {key.removeprefix(prefix): value for key, value in recipe.overrides.items() if key.startswith(prefix)}
        own = {key: value for key, value in own.items() if _has(keys, key)}
        stages.append(Stage(config, shared | own, recipe.name))
    for key in recipe.overrides:
        if not _has(known, key):
            raise unknown(
                "option", f"--{key}", (f"--{name}" for name in known if name.split(".")[0] == key.split(".")[0])
            )
    if len({stage.root for stage in stages}) > 1:
        raise UserError("The stages name different folders. Set trainer.default_root_dir once, for all.")
    for at, stage in enumerate(stages):
        stage.parts = [earlier for earlier in stages[:at] if earlier.module_class in stage.module_class.parts]
    stages[-1].checkpoints = stages[-1].root / "checkpoints"
    return stages


def _has(keys: set[str], key: str) -> bool:
    key = key.replace(".init_args", "").removesuffix("+")
    # Below the trainer's options lie other classes' options, which LightningCLI checks.
    return key in keys or (key.startswith("trainer.") and ".".join(key.split(".")[:2]) in keys)


class _Plain(DefaultHelpFormatter):
    def _get_type_str(self, action: Any) -> str | None:
        """An option's bounds are left to its error message."""
        shown = super()._get_type_str(action)
        return shown and re.sub(r"Annotated\[(.*?)(, \w+\([^()]*\))+\]", r"\1", shown)


def print_help(recipe: Recipe, section: str) -> None:
    class_path = recipe.stages[-1].get(section, {}).get("class_path")
    parser = ArgumentParser(usage=f"lit-ctg fit --{section}.OPTION VALUE", add_help=False, formatter_class=_Plain)
    owner = (
        resolve_name(class_path) if class_path else {"checkpoint": Saving, "tracking": Tracking}.get(section, Trainer)
    )
    parser.add_class_arguments(owner, section)
    parser.print_help()
