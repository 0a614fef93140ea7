"""The cost of a sweep against one fit, the cost of logging and checkpoints, and memory over a long run.

python -m tools.benchmarks.training TEXTS [--output runs/training] [--prompts 384]

It uses critic/sentiment with fewer rollouts. Its steps are the shortest of any method's, so logging weighs most there.
"""

import argparse
import os
import time
from collections import Counter
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.trainer.connectors.logger_connector.logger_connector import _LoggerConnector

from lit_ctg.training import controller, run, tracking
from lit_ctg.training.recipe import Recipe
from tools.benchmarks.commands import lit_ctg
from tools.benchmarks.timing import machine, resident_megabytes


class Memory(Callback):
    def on_train_epoch_end(self, trainer: Trainer, _: Any) -> None:
        if trainer.current_epoch % 9 == 3 or trainer.current_epoch + 1 == trainer.max_epochs:
            print(f"step {trainer.global_step}: {resident_megabytes(os.getpid()):.0f} MB", flush=True)


def long_run(options: dict[str, str]) -> None:
    """The last stage of a finished run goes on to ten times its epochs."""
    spent: Counter[str] = Counter()

    def timed(owner: Any, name: str) -> None:
        function: Callable[..., Any] = getattr(owner, name)

        @wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                spent[name] += time.perf_counter() - start

        setattr(owner, name, wrapper)

    timed(Trainer, "fit")
    timed(Trainer, "save_checkpoint")
    timed(_LoggerConnector, "log_metrics")
    timed(controller, "log_samples")
    timed(tracking.WandbRun, "log_hyperparams")
    longer = {"stages.critic.trainer.max_epochs": "40", "stages.critic.trainer.check_val_every_n_epoch": "4"}
    run.fit(Recipe.read(["critic/sentiment"], options | longer), "last", callbacks=[Memory()])
    total = spent.pop("fit")
    print(f"{total:.1f} s, of which {spent.total() / total:.1%} is logging and checkpoints:", dict(spent))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts")
    parser.add_argument("--output", type=Path, default=Path("runs/training"))
    parser.add_argument("--prompts", type=int, default=384)
    args = parser.parse_args()
    options = {"data.path": args.texts, "data.prompts": str(args.prompts), "trainer.enable_progress_bar": "false"}
    flags, seconds = [f"--{key}={value}" for key, value in options.items()], {}
    for command, config in (("fit", "critic/sentiment"), ("sweep", "sweeps/critic")):
        os.environ["LIT_CTG_CACHE"], start = str(args.output / f"{command}-cache"), time.perf_counter()
        lit_ctg(command, "--config", config, *flags, "--trainer.default_root_dir", args.output / command)
        seconds[command] = time.perf_counter() - start
    print(machine(), seconds, f"{seconds['sweep'] / seconds['fit']:.2f}x", flush=True)
    long_run(options | {"trainer.default_root_dir": str(args.output / "fit")})


if __name__ == "__main__":
    main()
