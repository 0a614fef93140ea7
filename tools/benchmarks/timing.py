"""Timing two or more ways of doing one job."""

import mmap
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import profile


def interleaved(ways: dict[str, Callable[[], Any]], repeats: int, pause: float = 0) -> dict[str, float]:
    """The median seconds of each way. They take turns, so that a drifting machine favours none."""
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(repeats):
        for name, way in ways.items():
            time.sleep(pause)
            start = time.perf_counter()
            way()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


class Cost(NamedTuple):
    seconds: float
    megabytes: int  # the most that the process held in memory


def process(module: str, *args: object) -> Cost:
    """Of `python -m MODULE`, on Linux. A small process starts it, since a child's peak begins at its parent's size."""
    starter = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command, start = [sys.executable, "-c", starter, sys.executable, "-m", module, *map(str, args)], time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return Cost(time.perf_counter() - start, round(int(done.stdout) * 1024 / 1e6))


def show(job: str, seconds: dict[str, float]) -> None:
    first = next(iter(seconds.values()))
    print(
        f"{job}:", "; ".join(f"{name} {time:.4g} s ({time / first:.3f}x)" for name, time in seconds.items()), flush=True
    )


def peak_megabytes(step: Callable[[], Any]) -> float:
    with profile(profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))) / 1e6


def resident_megabytes(process: int) -> float:
    """On Linux."""
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def machine() -> str:
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} {capability}, {torch.get_num_threads()} threads, torch {torch.__version__}"
