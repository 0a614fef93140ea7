"""A checkpoint as a folder of safetensors and JSON, with no training state. It may lie on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor

from lit_ctg.errors import UserError, first_line
from lit_ctg.files import digest_files, is_hub_name, write_json, write_tensors

CONFIG, WEIGHTS = "lit_ctg.json", "lit_ctg.safetensors"  # a stock model may share the folder
ENTRY = "checkpoint/"  # before the name of a tensor that is an entry of the checkpoint, and not a weight


def locate(name: str | Path) -> Path:
    """The file to read for a checkpoint, a run, an export or a name on the Hub."""
    path = Path(name).expanduser()
    for file in (path, path / CONFIG, path / "checkpoints" / "last.ckpt"):
        if file.is_file():
            return file
    repository, _, revision = str(name).partition("@")
    if not (isinstance(name, str) and is_hub_name(repository)) or repository.startswith("runs/"):
        raise UserError(f"There is no checkpoint {name}. Training writes one to RUN/checkpoints/last.ckpt.")
    try:
        config = Path(hf_hub_download(repository, CONFIG, revision=revision or None))
        hf_hub_download(repository, WEIGHTS, revision=config.parent.name)  # of the same commit
    except Exception as error:  # the Hub and its HTTP client each raise their own kinds
        raise UserError(
            f"There is no checkpoint {name} here, nor on Hugging Face ({first_line(error).rstrip('.')}). "
            "Check the name and, for a private one, run `hf auth login`."
        ) from None
    return config


def read_export(config: Path) -> dict[str, Any]:
    checkpoint, weights = json.loads(config.read_bytes()), config.with_name(WEIGHTS)
    if checkpoint.pop("weights_digest") != digest_files([weights]):
        raise ValueError("The weights are not those that were exported.")
    tensors = load_file(weights)
    entries = {name.removeprefix(ENTRY): tensors.pop(name) for name in list(tensors) if name.startswith(ENTRY)}
    return checkpoint | entries | {"state_dict": tensors}


def write_export(entries: dict[str, Any], weights: dict[str, Tensor], folder: Path) -> None:
    """The config comes last, so a folder that has one is whole."""
    tensors = weights | {ENTRY + name: entry for name, entry in entries.items() if isinstance(entry, Tensor)}
    # safetensors refuses tied weights, so each is copied.
    write_tensors(folder / WEIGHTS, {name: tensor.contiguous().clone() for name, tensor in tensors.items()})
    plain = {name: entry for name, entry in entries.items() if not isinstance(entry, Tensor)}
    write_json(folder / CONFIG, plain | {"weights_digest": digest_files([folder / WEIGHTS])})
