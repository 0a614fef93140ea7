"""What the experiments share: they run lit-ctg as a user would, and go on after an interruption."""

import json
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.error import URLError
from urllib.request import urlopen

from lit_ctg.files import write_json, write_text

BFLOAT16 = ["--dtype", "bfloat16"]


def lit_ctg(*args: object, check: bool = True) -> None:
    print("lit-ctg", *args, flush=True)
    subprocess.run([sys.executable, "-m", "lit_ctg", *map(str, args)], check=check)


def flags(options: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in options.items()]


@contextmanager
def served(*options: object) -> Iterator[tuple[str, int]]:
    """The address and process id of a server on loopback, whose one model is named `model`."""
    command = [sys.executable, "-m", "lit_ctg", "serve", "--name", "model", "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(line for line in server.stderr or () if line.startswith("The page is")).split()[3], server.pid
        finally:
            server.terminate()


def wait_until_healthy(server: subprocess.Popen[Any], port: int) -> None:
    while server.poll() is None:
        with suppress(URLError), urlopen(f"http://127.0.0.1:{port}/health"):
            return
        time.sleep(0.3)
    raise RuntimeError("The server ended before it was ready.")


def fit(config: str, run: Path, *options: object) -> Path:
    if not (run / "seconds.json").exists():
        start = time.perf_counter()
        lit_ctg("fit", "--config", config, "--trainer.default_root_dir", run, *options, "--ckpt_path", "last")
        write_json(run / "seconds.json", round(time.perf_counter() - start))
    return run / "checkpoints/last.ckpt"


def generate(output: Path, *options: object) -> Path:
    lit_ctg("generate", *BFLOAT16, "--batch_size", 128, *options, "--output", output, "--resume")
    return output


def tuned(trials: Path, *options: object) -> list[object]:
    """The option for the strength that `tune` picks."""
    choice = trials.with_name(f"{trials.name}.choice.json")
    if not choice.exists():
        lit_ctg("tune", *options, *BFLOAT16, "--batch_size", 128, "--output", trials)
    return ["--strength_unit", json.loads(choice.read_text())["strength_unit"]]


def evaluate(folder: Path, files: Iterable[Path], metrics: str, *options: object) -> None:
    lit_ctg("evaluate", "--input", *files, "--metrics", metrics, *options, *BFLOAT16, "--output", folder / "report")


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
    return path
