"""PPO's rollouts a second against TRL's, taking turns on the same prompts in float32.

python -m venv TRL && TRL/bin/pip install trl==0.11.4 transformers==4.45.2 peft==0.13.2 accelerate==1.0.1 rich
python -m tools.benchmarks.ppo PROMPTS TRL/bin/python
"""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning.pytorch import Callback, Trainer

from lit_ctg.methods.critic.ppo.data import PPOData
from lit_ctg.methods.critic.ppo.module import PPO
from lit_ctg.methods.critic.ppo.options import PPOTraining
from lit_ctg.training.stage import quieten
from tools.benchmarks.timing import machine

ROLLOUTS, UPDATES, TOKENS = 32, 1, 25


class TakeTurns(Callback):
    def __init__(self, worker: Any) -> None:
        self.worker = worker
        self.seconds: dict[str, list[float]] = {"TRL": [], "lit_ctg": []}

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        start = time.perf_counter()
        print(json.dumps([prompt.content for prompt in batch]), file=self.worker.stdin, flush=True)
        next(line for line in self.worker.stdout if line == "stepped\n")
        self.start = time.perf_counter()
        self.seconds["TRL"].append(self.start - start)

    def on_train_batch_end(self, *_: Any) -> None:
        self.seconds["lit_ctg"].append(time.perf_counter() - self.start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("python", help="The Python of TRL's environment.")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    quieten()
    command = [args.python, Path(__file__).with_name("trl_worker.py"), *map(str, (ROLLOUTS, UPDATES, TOKENS))]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker,
        TemporaryDirectory() as run,
    ):
        turns = TakeTurns(worker)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = Trainer(max_epochs=1, limit_val_batches=0, callbacks=[turns], default_root_dir=run, **quiet)
        data = PPOData(path=args.prompts, prompts=ROLLOUTS * (args.repeats + 1), batch_size=ROLLOUTS)
        trainer.fit(PPO(invented_prompts=0, fitting=PPOTraining(samples=1, updates=UPDATES)), datamodule=data)
    rates = {name: ROLLOUTS / statistics.median(seconds[1:]) for name, seconds in turns.seconds.items()}  # 0 warms up
    print(machine(), *(f"{name}: {rate:.2f} rollouts a second" for name, rate in rates.items()), sep="\n")
    print(f"{rates['lit_ctg'] / rates['TRL']:.2f}x")


if __name__ == "__main__":
    main()
