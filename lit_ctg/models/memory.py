"""How much memory there is, and giving some back."""

import ctypes
import mmap
import platform
from contextlib import suppress
from pathlib import Path

import psutil
import torch


def free_memory(device: torch.device) -> int:
    """In bytes. A container's limit counts, which the system's own figure ignores."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free


def release_memory() -> None:
    """glibc keeps freed tensors of ever new sizes, so a server would grow to the sum of its peaks."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def mapped_files() -> list[range]:
    """The addresses at which files are mapped, on Linux."""
    maps = Path("/proc/self/maps")
    lines = (line.split(maxsplit=5) for line in maps.read_bytes().splitlines()) if maps.exists() else ()
    return [range(*(int(end, 16) for end in line[0].split(b"-"))) for line in lines if line[5:] and line[5][:1] == b"/"]


def unmap(weight: torch.Tensor, spans: list[range]) -> None:
    """A weight that has been copied from its file would count twice. If it is read again, so is the file."""
    start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
    size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0 and any(start in span and start + size - 1 in span for span in spans):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
