"""A run's folder has one owner at a time, and one rule for what is kept."""

import logging
import os
import shutil
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from pathlib import Path

from lit_ctg.files import exclusive
from lit_ctg.training.plan import Step

log = logging.getLogger(__name__)
RANKS = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")


def is_occupied(root: Path) -> bool:
    return any((root / name).exists() for name in ("config.yaml", "checkpoints", "stages", "model"))


def in_use(root: Path) -> str:
    return f"Another fit is using {root}. Wait for it, or choose another --trainer.default_root_dir."


def owning(root: Path) -> AbstractContextManager[None]:
    """The first process of a job holds the lock for all of them."""
    is_first = all(os.environ.get(name, "0") == "0" for name in RANKS)
    return exclusive(root / ".lock", in_use(root)) if is_first else nullcontext()


def keep_results(step: Step) -> None:
    """Nothing overwrites a stage's results. Outdated ones are moved to RUN/replaced; ones that train on are copied."""
    stage = step.stage
    if step.action != "redo" and not step.trains_on:
        return
    aside = next(path for n in count(1) if not (path := stage.root / "replaced" / f"{stage.name}-{n}").exists())
    aside.mkdir(parents=True)
    # The record goes last: until it has gone, a restart still sees that the stage is outdated.
    for folder in filter(Path.exists, stage.results):
        if step.action == "redo":
            folder.rename(aside / folder.name)
        elif folder != stage.folder:
            shutil.copytree(folder, aside / folder.name)
    log.info("Its earlier results are kept in %s", aside)
