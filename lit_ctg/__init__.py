"""Controllable text generation on PyTorch Lightning."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lit_ctg.errors import UserError

if TYPE_CHECKING:
    from collections.abc import Sequence
    from pathlib import Path

    from lit_ctg.training.controller import Controller

__all__ = ["UserError", "load"]


def load(
    path: str | Path | Sequence[str | Path], *, device: str = "auto", dtype: str = "float32", **options: Any
) -> Controller:
    """Open a checkpoint, or several that steer together. `options` replace the modules' saved arguments."""
    # Imported here so that `--help` never waits for torch.
    from lit_ctg.training.checkpoints import load_controller

    paths = path if isinstance(path, list | tuple) and path else [path]
    first, *others = (load_controller(str(each), **options) for each in paths)
    return (first.join(others) if others else first).eval().place(device, dtype)
