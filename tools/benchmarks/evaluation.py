"""Scoring texts in batches, against stock models that score one at a time in the same precision.

python -m tools.benchmarks.evaluation OUT.jsonl [--dtype bfloat16]

The one-at-a-time loop is timed on every tenth text and scaled up. Loading the models is timed on neither side.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lit_ctg.evaluation.base import TextMetric
from lit_ctg.evaluation.comparison import metrics_for
from lit_ctg.evaluation.fluency import Perplexity
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.evaluation.systems import read_systems
from lit_ctg.generation.prompts import Result
from lit_ctg.models.hardware import Placement
from tools.benchmarks.timing import machine

METRICS, ROUNDS, SAMPLED = ["held_out_judge", "training_scorer", "perplexity"], 5, 10


@torch.no_grad()
def one_at_a_time(metric: Any, stock: Any, results: list[Result]) -> None:
    for result in results:
        inputs = metric.judge.tokenizer(result.whole, return_tensors="pt")
        stock(**inputs, **{"labels": inputs["input_ids"]} if isinstance(metric, Perplexity) else {})


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def both(metric: TextMetric, results: list[Result]) -> tuple[float, float]:
    """The two sides take turns, on a fifth of the texts at a time."""
    assert metric.judge is not None
    stock, slow, fast = metric.judge.load(), 0.0, 0.0
    one_at_a_time(metric, stock, results[:2])
    metric.scored(results[:2])
    for part in (results[start::ROUNDS] for start in range(ROUNDS)):
        slow += seconds(partial(one_at_a_time, metric, stock, part[::SAMPLED])) * len(part) / len(part[::SAMPLED])
        fast += seconds(partial(metric.scored, part))
    metric.judge.unload()
    return slow, fast


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path)
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    systems = read_systems([args.input])
    metrics = metrics_for(systems, Evaluation(metrics=METRICS, judges_read="whole"), Placement.named("cpu", args.dtype))
    times = {name: both(metric, systems[0].results) for name, metric in metrics.items()}
    times["all three"] = (sum(slow for slow, _ in times.values()), sum(fast for _, fast in times.values()))
    print(f"{machine()}; {len(systems[0].results)} texts in {args.dtype}")
    print("| Metric | One at a time, extrapolated | Ours | Speed-up |\n" + "|---" * 4 + "|")
    for name, (slow, fast) in times.items():
        print(f"| {name} | {slow:.1f} s | {fast:.1f} s | {slow / fast:.1f}× |")


if __name__ == "__main__":
    main()
