"""The one checkpoint format: a Lightning checkpoint of plain data, with a `lit_ctg` header."""

from __future__ import annotations

import inspect
import json
import logging
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar, get_type_hints

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from lit_ctg.errors import UserError, first_line, unknown
from lit_ctg.files import atomic, digest_files, explained
from lit_ctg.models.folders import PREFIX, find_folder, is_runs_model, strings_in
from lit_ctg.options import explain
from lit_ctg.plugins import STORED
from lit_ctg.training.controller import Controller
from lit_ctg.training.exports import CONFIG, locate, read_export, write_export
from lit_ctg.training.module import FORMAT, BaseModule, Pin, pinned

Module = TypeVar("Module", bound=BaseModule)
log = logging.getLogger(__name__)
# Lightning also saves the DataModule and the precision plugin, each under the name of its class.
LIGHTNINGS_OWN = re.compile(
    r"epoch|global_step|pytorch-lightning_version|state_dict|loops|callbacks|optimizer_states|lr_schedulers"
    r"|(datamodule_)?(hparams_name|hyper_parameters)|[A-Z].*"
)


class Header(BaseModel):
    format: int
    class_path: str
    pretrained: dict[str, Pin]
    run_models: dict[str, str] = {}


def read(path: str | Path, mmap: bool = False) -> dict[str, Any]:
    """Weights-only, so a stranger's file cannot run code. With `mmap`, an optimiser's state takes no memory."""
    file = locate(path)
    try:
        checkpoint = read_export(file) if file.name == CONFIG else _read_archive(file, mmap)
        version = checkpoint["lit_ctg"]["format"]
        if version <= FORMAT:
            Header.model_validate(checkpoint["lit_ctg"])
            dict(checkpoint["hyper_parameters"]), dict(checkpoint["state_dict"])
    except PermissionError as error:
        raise UserError(f"Cannot read {error.filename or file}: {explained(error)}") from None
    except Exception:  # a damaged archive fails in many ways
        raise UserError(f"{path} is damaged, or is not a lit_ctg checkpoint. Copy it again, or train again.") from None
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, and this lit_ctg reads up to {FORMAT}. Upgrade lit_ctg.")
    return checkpoint


def _read_archive(file: Path, mmap: bool) -> dict[str, Any]:
    with zipfile.ZipFile(file) as archive:  # torch writes checksums and never checks them
        if archive.testzip():
            raise zipfile.BadZipFile
    return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)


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
    return _module_of(relocated(path), options)


def relocated(path: str | Path) -> dict[str, Any]:
    """The checkpoint, with its model folders named by where they are now."""
    checkpoint = read(file := locate(path), mmap=True)
    header = Header.model_validate(checkpoint["lit_ctg"])
    folders: dict[str, str | None] = dict.fromkeys(filter(is_runs_model, strings_in(checkpoint["hyper_parameters"])))
    folders |= header.run_models | {name: at for name, at in header.pretrained.values() if at.startswith(PREFIX)}
    options = json.dumps(checkpoint["hyper_parameters"])
    for name, revision in folders.items():
        options = options.replace(json.dumps(name), json.dumps(find_folder(name, revision, file)))
    return checkpoint | {"hyper_parameters": json.loads(options)}


def _module_of(checkpoint: dict[str, Any], options: dict[str, Any]) -> BaseModule:
    if "evaluation" in checkpoint["hyper_parameters"]:  # it can name an endpoint, a key and files to read
        checkpoint["hyper_parameters"]["evaluation"] = {}
    with pinned(pins_of(checkpoint)):
        module = build(class_of(checkpoint), checkpoint["hyper_parameters"], options)
    load_weights(module, checkpoint)
    return module.eval()


def load_controller(paths: Sequence[str | Path], **options: Any) -> Controller:
    """Several checkpoints steer together."""
    files, controllers = list(map(locate, paths)), []
    for file in files:
        if not isinstance(module := load_module(file, **options), Controller):
            raise UserError(f"{file} holds a {type(module).__name__}, which does not generate text.")
        controllers.append(module)
    first, *others = controllers
    controller = first.join(others) if others else first
    controller.origin = digest_files(files)
    return controller.eval()


def export(path: str | Path, folder: Path, **options: Any) -> None:
    """What `load` needs and, where the checkpoint tunes a whole model, that model in its stock form."""
    if folder.is_file() or any(folder.glob("*")):
        raise UserError(f"{folder} is in use. Choose a new or empty folder.")
    checkpoint = relocated(path)
    module = _module_of(checkpoint, options)
    if module.exports:
        module.export(folder)
    entries = {name: entry for name, entry in checkpoint.items() if not LIGHTNINGS_OWN.fullmatch(name)}
    entries["hyper_parameters"] = to_jsonable_python(dict(module.hparams))  # as loaded: with no endpoint's address
    write_export(entries, checkpoint["state_dict"], folder)
    for model in module.needed.values():
        if Path(model.name).is_dir():
            log.warning("It needs the model folder %s, which is not part of it.", model.name)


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
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # which is how torch reports a failed write
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


class SafeCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer moves a file from the temporary folder, which is not atomic across disks."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read(path)
