"""Logging a few generated texts at each validation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lit_ctg.generation.outputs import write_results
from lit_ctg.generation.rows import Result

SAMPLES = 16


def log_samples(loggers: Sequence[Any], results: Sequence[Result], step: int) -> None:
    """As a table where the logger has tables, as W&B's does, and otherwise as a file in its folder."""
    shown = results[:SAMPLES]
    for logger in loggers:
        if hasattr(logger, "log_text"):
            rows = [[step, result.context, result.control or "", result.text] for result in shown]
            logger.log_text("samples", columns=["step", "prompt", "control", "text"], data=rows)
        elif logger.log_dir:
            write_results(Path(logger.log_dir, "samples", f"step-{step:06}.jsonl"), shown)
