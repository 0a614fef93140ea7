"""Each command at one size and at ten times that. Every run starts with an empty cache."""

import json
import os
import shutil
import time
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import lit_ctg
from lit_ctg.data.reader import Reader
from tools.benchmarks.commands import flags, write_rows
from tools.benchmarks.speed.subjects import Bench, Subject, header, row
from tools.benchmarks.timing import Cost, process

SCALES, PROMPTS, HELD_OUT = (1, 10), 8, 2
COLUMNS = ("Shell, s", "Ten times, s", "Shell, MB", "Ten times, MB")


def _cold(function: Any, *args: Any, **options: Any) -> Any:
    with TemporaryDirectory() as cache, patch.dict(os.environ, LIT_CTG_CACHE=cache):
        return function(*args, **options)


def _seconds(function: Any, *args: Any, **options: Any) -> str:
    start = time.perf_counter()
    _cold(function, *args, **options)
    return f"{time.perf_counter() - start:.1f}"


def _cells(small: Cost, large: Cost) -> list[object]:
    return [f"{small.seconds:.1f}", f"{large.seconds:.1f}", small.megabytes, large.megabytes]


def _fit_options(bench: Bench, subject: Subject, interface: str, scale: int) -> dict[str, Any]:
    sizes, folder = {name: size * scale for name, size in subject.sizes.items()}, bench.output / subject.name
    for split, count in (("train", sizes.pop("rows")), ("validation", HELD_OUT), ("test", HELD_OUT)):
        records = islice(Reader(next((bench.data / subject.corpus).glob(f"{split}.*"))), count)
        write_rows(folder / f"data-{scale}" / f"{split}.jsonl", (record.values for record in records))
    shutil.rmtree(run := folder / f"{interface}-{scale}", ignore_errors=True)
    paths = {"data.path": folder / f"data-{scale}", "trainer.default_root_dir": run}
    quiet = {"trainer.enable_progress_bar": "false", "trainer.accelerator": "cpu"}
    return sizes | subject.fixed | paths | quiet | {"model.backbone": subject.backbone}


def fit(bench: Bench) -> None:
    """Training: whole recipes at a small size, with their validation, logs and checkpoints."""
    header("Method", "Size", "Python, s", *COLUMNS)
    for subject in bench.subjects:
        runs = (_fit_options(bench, subject, "shell", scale) for scale in SCALES)
        costs = [_cold(process, "lit_ctg", "fit", "--config", subject.config, *flags(options)) for options in runs]
        python = _seconds(lit_ctg.fit, subject.config, _fit_options(bench, subject, "python", 1))
        size = ", ".join(f"{count} {name.removeprefix('data.')}" for name, count in subject.sizes.items())
        row(subject.name, size, python, *_cells(*costs))
        for unused in ("shell-1", "python-1", "shell-10/stages"):
            shutil.rmtree(bench.output / subject.name / unused)


def _texts(bench: Bench, subject: Subject, scale: int) -> Path:
    return bench.output / f"texts-{scale}" / f"{subject.name.replace('/', '-')}.jsonl"


def generate(bench: Bench) -> None:
    """Generation for 8 and for 80 short prompts, in batches of 8. The seconds leave out starting and loading."""
    header("Method", *COLUMNS)
    for subject in bench.subjects:
        costs = []
        for scale in SCALES:
            prompts = ({"prompt": prompt} for prompt in bench.prompts(subject, PROMPTS * scale))
            (output := _texts(bench, subject, scale)).unlink(missing_ok=True)
            files = {"input": write_rows(bench.output / "prompts.jsonl", prompts), "output": output}
            options = subject.options | files | ({} if subject.method == "lingconv" else {"batch_size": PROMPTS})
            cost = process("lit_ctg", "generate", *bench.shell(subject), *flags(options))
            costs.append(cost._replace(seconds=_timing(output)))
        row(subject.name, *_cells(*costs))


def _timing(output: Path) -> float:
    return json.loads(output.with_name(f"{output.name}.settings.json").read_bytes())["timing"]["seconds"]


def evaluate(bench: Bench) -> None:
    """Evaluation of the texts of `growth` together, under the default metrics."""
    header("Texts", "Python, s", *COLUMNS)
    small, large = ([_texts(bench, subject, scale) for subject in bench.subjects] for scale in SCALES)
    options = {"output": bench.output / "report", "device": "cpu", "dtype": bench.dtype}
    costs = [_cold(process, "lit_ctg", "evaluate", "--input", *files, *flags(options)) for files in (small, large)]
    row(PROMPTS * len(small), _seconds(lit_ctg.evaluate, small, **options), *_cells(*costs))
