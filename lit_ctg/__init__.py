"""Controllable text generation on PyTorch Lightning."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lit_ctg.errors import UserError

if TYPE_CHECKING:
    from pathlib import Path

    from lit_ctg.training.controller import Controller

__all__ = ["UserError", "load"]


def load(path: str | Path, *, device: str = "auto", dtype: str = "float32", **options: Any) -> Controller:
    """Open a checkpoint, ready to `generate`. `options` replace the module's saved arguments."""
    # Imported here so that `--help` never waits for torch.
    from lit_ctg.training.checkpoints import load_controller

    return load_controller(path, **options).place(device, dtype)
