"""What training does with checkpoints: saving them, starting from them and exporting them."""

import logging
import re
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.io import TorchCheckpointIO
from pydantic_core import to_jsonable_python

from lit_ctg.checkpoints import class_of, load_weights, opened, read, relocated, write
from lit_ctg.errors import UserError
from lit_ctg.exports import write_export
from lit_ctg.training.module import BaseModule

log = logging.getLogger(__name__)
# Lightning also saves the DataModule and the precision plugin, each under the name of its class.
LIGHTNINGS_OWN = re.compile(
    r"epoch|global_step|pytorch-lightning_version|state_dict|loops|callbacks|optimizer_states|lr_schedulers"
    r"|(datamodule_)?(hparams_name|hyper_parameters)|[A-Z].*"
)


def export(path: str | Path, folder: Path, **options: Any) -> None:
    """What `load` needs and, where the checkpoint tunes a whole model, that model in its stock form."""
    if folder.is_file() or any(folder.glob("*")):
        raise UserError(f"{folder} is in use. Choose a new or empty folder.")
    checkpoint = relocated(path)
    module = opened(class_of(checkpoint), checkpoint, options)
    if module.exports:
        module.export(folder)
    entries = {name: entry for name, entry in checkpoint.items() if not LIGHTNINGS_OWN.fullmatch(name)}
    entries["hyper_parameters"] = to_jsonable_python(dict(module.hparams))  # as loaded: with no endpoint's address
    write_export(entries, checkpoint["state_dict"], folder)
    for model in module.needed.values():
        if Path(model.name).is_dir():
            log.warning("It needs the model folder %s, which is not part of it.", model.name)


def start_from(module: BaseModule, checkpoint: dict[str, Any]) -> None:
    """Take trained weights. Between a module and one of its `parts`, those are the weights that both have."""
    trained = class_of(checkpoint)
    if trained in module.parts or type(module) in trained.parts:
        theirs = checkpoint["state_dict"]
        checkpoint = checkpoint | {
            "state_dict": {name: theirs.get(name, own) for name, own in module.state_dict().items()}
        }
    load_weights(module, checkpoint)


class SafeCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer moves a file from the temporary folder, which is not atomic across disks."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read(path)
