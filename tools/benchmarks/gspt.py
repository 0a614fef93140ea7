"""GSPT-CVAE's tables in docs/results.md.

python -m tools.benchmarks.gspt DATA [--output runs/gspt] [--only fine_tuned default ...]

DATA holds arxiv/, whose rows have a `category`. Run it again to go on after an interruption.
"""

import argparse
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import bootstrap
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import lit_ctg
from lit_ctg.data.pairs import PairData
from lit_ctg.data.reader import Reader
from lit_ctg.files import write_json
from lit_ctg.training.controller import Controller
from lit_ctg.training.stage import quieten
from tools.benchmarks.commands import evaluate, fit, generate, write_rows

STEPS, SHORT_STEPS, TEXTS, FEW_TEXTS, PROBED = 300, 20, 200, 24, 16_000
NEUTRAL_TITLES = ("A New Approach", "An Empirical Study", "Towards a Better Method", "Some Recent Results")
SHORT_RUNS = {
    "fine-tuned": ["baselines/fine-tuned"],
    "default": ["gspt_cvae/arxiv"],
    **{name: [f"gspt_cvae/{name}"] for name in ("no-graph", "no-merge", "no-slot")},
    "published": [
        "gspt_cvae/arxiv-published",
        *("--model.backbone=distilbert/distilgpt2", "--data.batch_size=4", "--trainer.max_epochs=1"),
        *("--model.fitting.cycle_steps=5", "--model.fitting.frozen_steps=2"),
    ],
}


def interval(statistic: Any, *columns: Any) -> list[float]:
    found = bootstrap(columns, statistic, paired=True, vectorized=False, n_resamples=1000, method="percentile", rng=0)
    return [round(float(number), 3) for number in (statistic(*columns), *found.confidence_interval)]


def perplexity(nats: Any, units: Any) -> float:
    return float(np.exp(np.sum(nats) / np.sum(units)))


class Experiments:
    def __init__(self, data: Path, output: Path, split: str) -> None:
        self.data, self.output, self.split = data / "arxiv", output, split

    def rows(self, split: str) -> list[dict[str, Any]]:
        return [record.values for record in Reader(self.data / f"{split}.jsonl.gz")]

    def trained(self, name: str, config: str, steps: int, *options: str) -> Path:
        last = "decoder" if "gspt_cvae" in config and "published" not in config else "train"
        limit = f"--stages.{last}.trainer.limit_train_batches={steps}"
        return fit(config, self.output / name, "--data.path", self.data, limit, *options)

    def likelihoods(self, checkpoint: Path, count: int, **options: Any) -> dict[str, Any]:
        """Each text's figures, kept beside the run."""
        path = checkpoint.parents[1] / f"likelihoods-{self.split}.json"
        if not path.exists():
            module, data = (
                Controller.load_from_checkpoint(checkpoint).place(dtype="bfloat16"),
                PairData(path=str(self.data), eval_texts=count),
            )
            data.serve(module)
            pairs = sorted(
                (pair for batch in data.held_out(self.split) for pair in batch), key=lambda pair: len(pair.text)
            )
            write_json(
                path, [row for at in range(0, count, 4) for row in module.likelihoods(pairs[at : at + 4], **options)]
            )
        rows = json.loads(path.read_text())
        return {name: np.array([row[name] for row in rows]) for name in rows[0]}

    def report(self, name: str, found: dict[str, Any], **more: Any) -> None:
        figures = {key: interval(np.mean, found[key]) for key in ("kl", "own_latent_gain") if key in found}
        for key in (key for key in found if key.endswith("nats")):
            figures |= {
                f"{key} per {unit}": interval(perplexity, found[key], found[unit]) for unit in ("tokens", "words")
            }
        if "shift" in found:
            figures["active_units"] = int((found["shift"].var(axis=0) > 0.01).sum())
        write_json(self.output / name / f"figures-{self.split}.json", figures | more)
        print(name, figures | more, flush=True)

    def write(self, name: str, checkpoint: Path) -> Path:
        prompts = ["--input", self.data / f"{self.split}.jsonl.gz", "--limit", TEXTS]
        return generate(self.output / self.split / f"{name}.jsonl", "--ckpt_path", checkpoint, *prompts)

    @cached_property
    def checkpoint(self) -> Path:
        return self.trained("default", "gspt_cvae/arxiv", STEPS)

    def fine_tuned(self) -> dict[str, Any]:
        checkpoint = self.trained("fine-tuned", "baselines/fine-tuned", STEPS)
        self.write("fine-tuned", checkpoint)
        self.report("fine-tuned", found := self.likelihoods(checkpoint, TEXTS))
        return found

    def default(self) -> None:
        found, plain = self.likelihoods(self.checkpoint, TEXTS, samples=20), self.fine_tuned()
        ratio = interval(perplexity, found["importance_nats"] - plain["nats"], found["tokens"])
        self.report("default", found, ratio_to_plain=ratio, probe=self.probe(self.checkpoint))

    def overlap(self) -> None:
        files = [self.output / self.split / "fine-tuned.jsonl", self.write("default", self.checkpoint)]
        evaluate(self.output / self.split, files, "rouge_1,rouge_2,rouge_l,bleu,dist_2,length")

    def probe(self, checkpoint: Path, count: int = PROBED) -> list[float]:
        module, random = lit_ctg.load(checkpoint), torch.Generator().manual_seed(0)

        def sampled(rows: list[dict[str, Any]]) -> tuple[Any, list[str]]:
            found = module.posterior([row["text"] for row in rows], [row["prompt"] for row in rows])
            return found.draw(torch.randn(found.mean.shape, generator=random)).numpy(), [row["label"] for row in rows]

        probe = LogisticRegression(max_iter=300).fit(*sampled(self.rows("train")[:count]))
        latents, labels = sampled(self.rows(self.split)[:count])
        return interval(np.mean, probe.predict(latents) == labels)

    def steering(self) -> None:
        """The judge reads words, and is fitted to the training abstracts."""
        train, held_out = self.rows("train"), self.rows(self.split)
        judge = make_pipeline(TfidfVectorizer(min_df=3, sublinear_tf=True), LogisticRegression(max_iter=300))
        judge.fit([row["text"] for row in train], labels := [row["label"] for row in train])
        largest = sorted(set(labels), key=labels.count)[-3:]
        examples = [row for label in largest for row in [row for row in held_out if row["label"] == label][:68]]
        rows = (
            {"prompt": NEUTRAL_TITLES[at % 4], "control": row["text"], "aim": row["label"]}
            for at, row in enumerate(examples)
        )
        folder = self.output / f"steering-{self.split}"
        given = ["--ckpt_path", self.checkpoint, "--input", write_rows(folder / "examples.jsonl", rows)]
        output = generate(folder / "texts.jsonl", *given, "--strength", 0, 1, 2, "--max_new_tokens", 128)
        written = [json.loads(line) for line in output.read_bytes().splitlines()]
        systems = {f"strength {at}": [row["text"] for row in written if row["strength"] == at] for at in (0, 1, 2)}
        figures, aims = {}, np.array([row["label"] for row in examples])
        for name, texts in (systems | {"the examples": [row["text"] for row in examples]}).items():
            hits = judge.predict(texts) == aims
            figures[name] = {"all": interval(np.mean, hits)} | {
                aim: round(hits[aims == aim].mean(), 3) for aim in largest
            }
        write_json(folder / "figures.json", figures)
        print(figures, flush=True)
        evaluate(folder, [output], "perplexity,dist_2,length", "--perplexity_model", "distilbert/distilgpt2")

    def short(self) -> None:
        for name, (config, *options) in SHORT_RUNS.items():
            words = ["--stages.words.trainer.max_epochs=1"] * (name == "default" or name.startswith("no-"))
            checkpoint = self.trained(
                f"short/{name}", config, SHORT_STEPS, "--trainer.limit_val_batches=0", *options, *words
            )
            probe = {"probe": self.probe(checkpoint, 1000)} if "gspt_cvae" in config else {}
            self.report(f"short/{name}", self.likelihoods(checkpoint, FEW_TEXTS), **probe)


def main() -> None:
    names = ["fine_tuned", "default", "overlap", "steering", "short"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("runs/gspt"))
    parser.add_argument("--only", nargs="+", default=names, choices=names)
    parser.add_argument("--split", default="test", choices=["validation", "test"])
    args = parser.parse_args()
    quieten()
    experiments = Experiments(args.data, args.output, args.split)
    for name in args.only:
        getattr(experiments, name)()


if __name__ == "__main__":
    main()
