"""The sentiment tables and curve of docs/results.md: train, tune, generate and evaluate every system.

python -m tools.benchmarks.sentiment DATA [--output runs/sentiment] [--steps train tune test report] [--only NAME ...]

DATA holds imdb/, amazon-sentiment/, and prompts/ with dexperts-neutral.jsonl and dexperts-negative.jsonl.
Run it again to go on after an interruption.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

from tools.benchmarks.commands import fit, lit_ctg

SPLIT = ["--validation_percent", 20, "--test_percent", 80]
JUDGING = ["--judges_read", "whole", "--dtype", "bfloat16"]
VALIDATION_PROMPTS, TEST_PROMPTS, BUDGET = 200, 500, 1.25


@dataclass(frozen=True)
class System:
    config: str
    strengths: tuple[float, ...] = ()  # the candidates
    corpus: str | None = None
    fit: tuple[str, ...] = ()
    generate: tuple[str, ...] = ("--batch_size", "128")
    weights_of: str | None = None
    share: float = 1.0  # of the prompts


SYSTEMS = {
    "critic": System("critic/sentiment", (0.15, 0.4, 1), "imdb"),
    "critic-published": System("critic/sentiment-published", (1, 4, 12), "imdb", ("--data.prompts", "10240")),
    "prompting": System("baselines/prompting", (0.25, 0.5, 1, 2)),
    "best-of-n": System("baselines/best-of-n", (0.25, 1)),
    "weighted": System("baselines/weighted", (0.5, 0.75, 1)),
    "fudge": System("baselines/fudge", (0.5, 2, 6), "amazon-sentiment"),
    "dexperts": System("baselines/dexperts", (1, 2, 4), "amazon-sentiment"),
    "class-conditional": System("baselines/class-conditional", (1,), "amazon-sentiment"),
    "gedi": System(
        "baselines/gedi",
        (0.5, 0.7, 0.9),
        generate=("--batch_size", "128", "--use", "gedi", "--strength_unit", "30"),
        weights_of="class-conditional",
    ),
    "pplm": System("baselines/pplm", (1, 4), "amazon-sentiment", generate=(), share=0.16),
}


class Experiment:
    def __init__(self, data: Path, output: Path) -> None:
        self.data, self.output = data, output

    def controller(self, name: str) -> list[object]:
        system = SYSTEMS[name]
        if not (system.corpus or system.weights_of):
            return ["--config", system.config, *system.generate]
        return [
            "--ckpt_path",
            self.output / "train" / (system.weights_of or name) / "checkpoints/last.ckpt",
            *system.generate,
        ]

    def prompts(self, kind: str, split: str, count: float) -> list[object]:
        return [
            "--input",
            self.data / f"prompts/dexperts-{kind}.jsonl",
            "--split",
            split,
            *SPLIT,
            "--limit",
            round(count),
        ]

    def train(self, name: str) -> None:
        system, run = SYSTEMS[name], self.output / "train" / name
        if system.corpus:
            fit(system.config, run, "--data.path", self.data / system.corpus, *system.fit)

    def tune(self, name: str) -> None:
        system, trials = SYSTEMS[name], self.output / "validation" / f"{name}.jsonl"
        prompts = self.prompts("neutral", "validation", VALIDATION_PROMPTS * system.share)
        choices = ["--strength", *system.strengths, "--budget", BUDGET]
        lit_ctg("tune", *self.controller(name), *prompts, *JUDGING, *choices, "--output", trials, check=False)

    def chosen(self, name: str) -> list[object]:
        """Where no strength is within the budget, the weakest is shown."""
        unit = json.loads((self.output / "validation" / f"{name}.jsonl.choice.json").read_text())["strength_unit"]
        return ["--strength_unit", unit] if unit else ["--strength", min(SYSTEMS[name].strengths)]

    def test(self, name: str) -> None:
        def generate(kind: str, file: str, strength: list[object]) -> None:
            prompts = self.prompts(kind, "test", TEST_PROMPTS * SYSTEMS[name].share)
            output = ["--output", self.output / kind / f"{file}.jsonl", "--resume"]
            lit_ctg("generate", *self.controller(name), *prompts, "--dtype", "bfloat16", *strength, *output)

        # The published procedure is shown as it was published. The curve has its other strengths.
        generate("neutral", name, [] if name == "critic-published" else self.chosen(name))
        if name == "critic":
            generate("neutral", "plain", ["--strength", 0])
            generate("negative", "plain", ["--strength", 0])
            generate("negative", name, self.chosen(name))

    def report(self) -> None:
        order = ["plain", *SYSTEMS]
        for kind in ("neutral", "negative", "validation"):
            files = sorted((self.output / kind).glob("*.jsonl"), key=lambda path: order.index(path.stem))
            lit_ctg("evaluate", "--input", *files, *JUDGING, "--output", self.output / "reports" / kind)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("runs/sentiment"))
    parser.add_argument("--steps", nargs="+", default=["train", "tune", "test", "report"])
    parser.add_argument("--only", nargs="+", default=list(SYSTEMS), choices=list(SYSTEMS))
    args = parser.parse_args()
    experiment = Experiment(args.data, args.output)
    for step in ("train", "tune", "test"):
        for name in args.only if step in args.steps else []:
            getattr(experiment, step)(name)
    if "report" in args.steps:
        experiment.report()


if __name__ == "__main__":
    main()
