"""The one checkpoint format: a Lightning checkpoint of plain data, with a `lit_ctg` header."""

from __future__ import annotations

import inspect
import time
import zipfile
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar, get_type_hints

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from lit_ctg.errors import UserError, first_line, unknown
from lit_ctg.files import atomic
from lit_ctg.options import Options, explain
from lit_ctg.plugins import STORED
from lit_ctg.training.controller import Controller
from lit_ctg.training.module import FORMAT, BaseModule, Pin, pinned

Module = TypeVar("Module", bound=BaseModule)


class Header(BaseModel):
    format: int
    class_path: str
    pretrained: dict[str, Pin]


def read(path: str | Path) -> dict[str, Any]:
    """Weights-only, so a stranger's file cannot run code."""
    if not Path(path).is_file():
        raise UserError(f"There is no checkpoint {path}. Training writes one to RUN/checkpoints/last.ckpt.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums and never checks them
            if archive.testzip():
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = checkpoint["lit_ctg"]["format"]
        if version <= FORMAT:
            Header.model_validate(checkpoint["lit_ctg"])
            dict(checkpoint["hyper_parameters"]), dict(checkpoint["state_dict"])
    except Exception:  # a damaged archive fails in many ways
        raise UserError(f"{path} is damaged, or is not a lit_ctg checkpoint. Copy it again, or train again.") from None
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, and this lit_ctg reads up to {FORMAT}. Upgrade lit_ctg.")
    return checkpoint


def pins_of(checkpoint: dict[str, Any]) -> dict[str, Pin]:
    return Header.model_validate(checkpoint["lit_ctg"]).pretrained


def class_of(checkpoint: dict[str, Any]) -> type[BaseModule]:
    """Only lit_ctg's own modules are imported on a checkpoint's word. Any other class must be loaded already."""
    class_path = checkpoint["lit_ctg"]["class_path"]
    module = class_path.rpartition(".")[0]
    is_own = module.startswith("lit_ctg.") and all(part.isidentifier() for part in module.split("."))
    if is_own and Path(__file__).parents[2].joinpath(*module.split(".")).with_suffix(".py").is_file():
        resolve_name(module)
    if class_path not in BaseModule.registry:
        raise UserError(
            f"The checkpoint holds a {class_path}, which is not part of lit_ctg. If you trust that code, "
            f"name it with --plugin {module}, or import it in Python first."
        )
    return BaseModule.registry[class_path]


def build(module_class: type[Module], stored: dict[str, Any], given: dict[str, Any]) -> Module:
    """Plain data becomes option groups by type, never by a name in the data."""
    hints: dict[str, Any] = {}
    for parent in reversed(module_class.__mro__):
        if issubclass(parent, BaseModule):
            names = inspect.signature(parent.__init__).parameters
            hints |= dict.fromkeys(names) | get_type_hints(parent.__init__)
    arguments = stored | given
    for name in arguments.keys() - hints.keys():
        raise unknown("option", name, hints.keys() - {"self", "return"})
    try:
        typed = {
            name: TypeAdapter(hints[name] or Any).validate_python(value, context=None if name in given else STORED)
            for name, value in arguments.items()
        }
    except ValidationError as error:
        raise UserError(f"The checkpoint has a bad option. {explain(error)}") from None
    return module_class(**typed)


def load_module(path: str | Path, **options: Any) -> BaseModule:
    checkpoint = read(path)
    if "evaluation" in checkpoint["hyper_parameters"]:  # it can name an endpoint, a key and files to read
        checkpoint["hyper_parameters"]["evaluation"] = {}
    with pinned(pins_of(checkpoint)):
        module = build(class_of(checkpoint), checkpoint["hyper_parameters"], options)
    load_weights(module, checkpoint)
    return module.eval()


def load_controller(path: str | Path, **options: Any) -> Controller:
    module = load_module(path, **options)
    if not isinstance(module, Controller):
        raise UserError(f"{path} holds a {type(module).__name__}, which does not generate text.")
    return module


def load_weights(module: BaseModule, checkpoint: dict[str, Any]) -> None:
    module.on_load_checkpoint(checkpoint)
    try:
        module.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        detail = first_line(RuntimeError(str(error).partition("\n")[2]))
        raise UserError(f"The checkpoint's weights do not fit this module: {detail} Use its own config.") from None


def start_from(module: BaseModule, checkpoint: dict[str, Any]) -> None:
    """Take trained weights. Between a module and one of its `parts`, those are the weights that both have."""
    trained = class_of(checkpoint)
    if trained in module.parts or type(module) in trained.parts:
        theirs = checkpoint["state_dict"]
        checkpoint = checkpoint | {
            "state_dict": {name: theirs.get(name, own) for name, own in module.state_dict().items()}
        }
    load_weights(module, checkpoint)


def write(checkpoint: dict[str, Any], path: Path) -> None:
    with atomic(path) as draft, draft.open("wb") as file:
        torch.save(checkpoint, file)


class SafeCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer moves a file from the temporary folder, which is not atomic across disks."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read(path)


class Saving(Options):
    every_n_train_steps: int | None = Field(None, ge=1)
    """Also write last.ckpt at this interval of steps."""
    every_n_minutes: float = Field(5, gt=0)
    """Write last.ckpt at this interval."""


class Checkpointer(Checkpoint):
    """Writes last.ckpt at intervals, on SIGTERM and at the end, and best.ckpt by the module's `monitor`."""

    def __init__(self, folder: Path, saving: Saving) -> None:
        self.last, self.best, self.saving = folder / "last.ckpt", folder / "best.ckpt", saving
        self.best_score: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.seen_step, self.saved_step, self.saved_at = trainer.global_step, -1, time.monotonic()
        if self.best.exists():  # it may be newer than the checkpoint that was resumed
            self.best_score = read(self.best)["callbacks"][self.state_key]["best_score"]

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step, interval = trainer.global_step, self.saving.every_n_train_steps
        if step == self.seen_step:  # gradients are accumulating, and a checkpoint would lose them
            return
        is_due = step == trainer.max_steps or (interval is not None and step // interval > self.seen_step // interval)
        is_late = time.monotonic() - self.saved_at > 60 * self.saving.every_n_minutes
        self.seen_step = step
        if is_due or trainer.strategy.reduce_boolean_decision(is_late or trainer.received_sigterm, all=False):
            self._save_last(trainer)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        value = trainer.callback_metrics.get(module.monitor)
        if trainer.state.fn != "fit" or trainer.sanity_checking or value is None:
            return
        score = float(value) * (1 if module.mode == "max" else -1)
        if value.isfinite() and (self.best_score is None or score > self.best_score):
            self.best_score = score
            trainer.save_checkpoint(self.best, weights_only=False)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.global_step != self.saved_step:
            self._save_last(trainer)
        if self.best_score is None:
            trainer.save_checkpoint(self.best, weights_only=False)

    def _save_last(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self.last, weights_only=False)
        self.saved_step, self.saved_at = trainer.global_step, time.monotonic()
