"""Devices and number formats."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lit_ctg.errors import UserError, first_line, unknown
from lit_ctg.models.cores import sharing
from lit_ctg.options import DTYPES


@dataclass(frozen=True)
class Placement:
    """Where frozen models run, and in which precision."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    dtype: torch.dtype = torch.float32

    @classmethod
    def named(cls, device: str = "auto", dtype: str = "float32") -> Placement:
        if dtype not in DTYPES:
            raise unknown("dtype", dtype, DTYPES)
        device = default_device() if device == "auto" else device
        try:
            found = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise UserError(f"Cannot use the device {device} ({first_line(error)}). Try --device cpu.") from None
        return cls(found, getattr(torch, dtype))

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def is_coarse(self) -> bool:
        return self.dtype.itemsize == 2


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def has_onednn(device: torch.device) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def upload(parts: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.long) -> list[torch.Tensor]:
    """Arrays or nested lists as tensors, in one transfer that does not wait for the device."""
    arrays = [np.asarray(part, np.float64 if dtype.is_floating_point else np.int64) for part in parts]
    if not arrays:
        return []
    whole = torch.from_numpy(np.concatenate(arrays, axis=None)).to(dtype).to(device, non_blocking=True)
    return [part.view(array.shape) for part, array in zip(whole.split([a.size for a in arrays]), arrays, strict=True)]


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Half precision becomes float32; float64 stays."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@contextmanager
def inference() -> Iterator[None]:
    """No gradients, and no autocast from a trainer: a frozen model runs in its own precision."""
    sharing.adjust()
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield
