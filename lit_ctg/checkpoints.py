"""The one checkpoint format: a Lightning checkpoint of plain data, with a `lit_ctg` header."""

import inspect
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, get_type_hints

import torch
from pydantic import BaseModel, TypeAdapter, ValidationError

from lit_ctg import migrations, plugins
from lit_ctg.errors import UserError, first_line, unknown
from lit_ctg.exports import CONFIG, locate, read_export
from lit_ctg.files import atomic, digest_files, explained
from lit_ctg.generation.generator import TextGenerator
from lit_ctg.models.folders import PREFIX, find_folder, is_runs_model, strings_in
from lit_ctg.models.holder import ModelHolder, Pin, pinned
from lit_ctg.options import explain
from lit_ctg.plugins import STORED

FORMAT = 1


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


def class_of(checkpoint: dict[str, Any]) -> Any:
    """Only lit_ctg's own modules are imported on a checkpoint's word. Any other must be the user's plugin."""
    class_path = migrations.current_class(checkpoint["lit_ctg"]["class_path"])
    module = class_path.rpartition(".")[0]
    is_own = module.startswith("lit_ctg.") and all(part.isidentifier() for part in module.split("."))
    if is_own and Path(__file__).parents[1].joinpath(*module.split(".")).with_suffix(".py").is_file():
        resolve_name(module)
    elif class_path not in ModelHolder.registry:
        plugins.import_installed()
    if class_path not in ModelHolder.registry:
        raise UserError(
            f"The checkpoint holds a {class_path}, which is not part of lit_ctg. If you trust that code, "
            f"name it with --plugin {module}, or import it in Python first."
        )
    return ModelHolder.registry[class_path]


def build[Module: ModelHolder](module_class: type[Module], stored: dict[str, Any], given: dict[str, Any]) -> Module:
    """Plain data becomes option groups by type, never by a name in the data."""
    hints: dict[str, Any] = {}
    for parent in reversed(module_class.__mro__):
        if issubclass(parent, ModelHolder):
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


def opened[Module: ModelHolder](kind: type[Module], checkpoint: dict[str, Any], options: dict[str, Any]) -> Module:
    if "evaluation" in checkpoint["hyper_parameters"]:  # it can name an endpoint, a key and files to read
        checkpoint["hyper_parameters"]["evaluation"] = {}
    with pinned(pins_of(checkpoint)):
        module = build(kind, checkpoint["hyper_parameters"], options)
    unused = set(module.training_state) - {name.partition(".")[0] for name in module.state_dict()}
    weights = {name: weight for name, weight in checkpoint["state_dict"].items() if name.split(".")[0] not in unused}
    load_weights(module, checkpoint | {"state_dict": weights})
    return module.eval()


def load_generator(paths: Sequence[str | Path], **options: Any) -> TextGenerator[Any]:
    """Several checkpoints steer together. Those of lit_ctg's own methods open with no Lightning."""
    files, generators = list(map(locate, paths)), []
    for file in files:
        checkpoint = relocated(file)
        class_path = checkpoint["lit_ctg"]["class_path"]
        own, method = plugins.GENERATORS.get(class_path), class_path.rpartition(".")[2]
        if not issubclass(kind := resolve_name(own) if own else class_of(checkpoint), TextGenerator):
            raise UserError(f"{file} holds a {method}, which does not generate text.")
        generators.append(generator := opened(kind, checkpoint, options))
        generator.method = method
    first, *others = generators
    generator = first.join(others) if others else first
    generator.origin = digest_files(files)
    return generator.eval()


def load_as[Generator: TextGenerator[Any]](
    kind: type[Generator], path: str | Path, device: str, dtype: str, **options: Any
) -> Generator:
    """A checkpoint that must be of this kind."""
    if not isinstance(generator := load_generator([path], **options), kind):
        wanted = next(module for module, own in plugins.GENERATORS.items() if own == kind.class_path())
        raise UserError(f"{path} holds a {generator.method}. Give the checkpoint of a {wanted.rpartition('.')[2]}.")
    return generator.place(device, dtype)


def load_weights(module: ModelHolder, checkpoint: dict[str, Any]) -> None:
    module.on_load_checkpoint(checkpoint)
    try:
        module.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        detail = first_line(RuntimeError(str(error).partition("\n")[2]))
        raise UserError(f"The checkpoint's weights do not fit this module: {detail} Use its own config.") from None


def write(checkpoint: dict[str, Any], path: Path) -> None:
    with atomic(path) as draft, draft.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # which is how torch reports a failed write
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
