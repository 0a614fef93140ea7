"""Running a function as the ranks of one DDP job, each forked from a server that has done the slow imports."""

import multiprocessing
import os
from collections.abc import Callable, Mapping
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from lightning.fabric.plugins.environments.lightning import find_free_network_port

PRELOADED = ["lit_ctg.training.run"]
GRACE_SECONDS = 5


def _rank(environment: dict[str, str], folder: Path, function: Callable[..., Any], *args: Any) -> None:
    os.environ.clear()  # the server's is as old as the server
    os.environ.update(environment)
    os.chdir(folder)
    function(*args)


def launch(count: int, function: Callable[..., Any], *args: Any, environment: Mapping[str, str] | None = None) -> int:
    """Returns the first exit code that is not zero. A rank that fails ends the others."""
    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    context.set_forkserver_preload(PRELOADED)
    shared = {**os.environ, **(environment or {})}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())} if count > 1 else {}
    environments = [shared | {"LOCAL_RANK": str(rank)} for rank in range(count)] if count > 1 else [shared]
    ranks = [context.Process(target=_rank, args=(own, Path.cwd(), function, *args)) for own in environments]
    try:
        for rank in ranks:
            rank.start()
        while (running := [rank for rank in ranks if rank.exitcode is None]) and not any(
            rank.exitcode for rank in ranks
        ):
            wait([rank.sentinel for rank in running])
        return next((rank.exitcode for rank in ranks if rank.exitcode), 0)
    finally:
        for rank in filter(lambda rank: rank.is_alive(), ranks):
            rank.join(GRACE_SECONDS)
            rank.kill()
