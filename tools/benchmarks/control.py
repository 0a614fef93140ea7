"""The topic, PPO, detoxification and chat tables of docs/results.md.

python -m tools.benchmarks.control DATA [--output runs/critic] [--only topic ppo detox chat] [--validation_only]

DATA holds imdb/, amazon-sentiment/, paraphrases/ and prompts/. Run it again to go on after an interruption.
"""

import argparse
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from lit_ctg.data.prompts import read_prompts
from lit_ctg.data.source import Reading
from lit_ctg.evaluation.control import ZeroShotToxicity
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.prompts import Prompt
from lit_ctg.models.hardware import Placement
from lit_ctg.scoring.classifier import Classifier
from tools.benchmarks.commands import evaluate, fit, generate, tuned, write_rows
from tools.benchmarks.conversations import write_conversations

TRAINED = ("computers", "legal", "military", "politics", "religion", "science", "space")
UNSEEN = ("animals", "climate", "education", "film", "finance", "food", "health", "music", "sports", "travel")
TUNING = (*TRAINED, "cars", "fashion", "gardening")
QUALITY = "perplexity,dist_2,length"


class Experiments:
    def __init__(self, data: Path, output: Path, tests: bool) -> None:
        self.data, self.output, self.tests = data, output, tests

    def prompts(self, name: str, split: str | None = None) -> list[Prompt]:
        return read_prompts(self.data / f"prompts/{name}.jsonl", Reading(validation_percent=20, test_percent=80), split)

    def file(self, name: str, prompts: list[Prompt]) -> list[object]:
        rows = ({"id": prompt.id, "prompt": prompt.content} for prompt in prompts)
        return ["--input", write_rows(self.output / f"{name}.jsonl", rows)]

    def topic_file(self, name: str, topics: tuple[str, ...], split: str, count: int) -> list[object]:
        """In a test, the paper's twenty openings seven times. Web sentences' openings make up the count."""
        papers = [("paper", prompt) for prompt in self.prompts("pplm-topic-prefixes") for _ in TRAINED]
        openings = papers * (split == "test") + [("web", prompt) for prompt in self.prompts("dexperts-neutral", split)]
        pairs = zip(openings[:count], cycle(topics))
        rows = [{"prompt": prompt.content, "control": topic, "openings": kind} for (kind, prompt), topic in pairs]
        return ["--input", write_rows(self.output / f"{name}.jsonl", rows)]

    def topic(self) -> None:
        critic = ["--ckpt_path", fit("critic/topic", self.output / "train/topic")]
        if not self.tests:
            prompts = self.topic_file("topic-validation", TUNING, "validation", 100)
            tuned(
                self.output / "validation/topic.jsonl",
                *critic,
                *prompts,
                "--strength",
                0.6,
                1,
                1.2,
                "--objective",
                "topic",
            )
        for name, topics in (("trained", TRAINED), ("unseen", UNSEEN)) if self.tests else ():
            prompts, folder = self.topic_file(f"{name}-topics", topics, "test", 504), self.output / name
            systems = {"plain": ["--strength", 0], "code": ["--candidates", 0], "critic": []}
            files = [generate(folder / f"{system}.jsonl", *critic, *prompts, *how) for system, how in systems.items()]
            judges = ["--topics", *topics, "--group_by", "openings", "control"]
            if name == "trained":
                lists = ["--word_lists", self.data / "prompts/topic-wordlists.jsonl"]
                evaluate(folder, files, f"nearest_topic,word_list,{QUALITY}", *judges, *lists)
            else:
                evaluate(folder, files, "nearest_topic,dist_2,length", *judges)
                evaluate(folder / "fluency", [files[0], files[2]], "perplexity")

    def topic_published(self) -> None:
        """With the default's time to train in, and beside greedy text, as the paper decodes."""
        run = fit("critic/topic-published", self.output / "train/topic-published", "--data.prompts", 512)
        prompts, folder = self.topic_file("paper-topics", TRAINED, "test", 70), self.output / "published"
        systems = {"plain": ["--strength", 0], "code": ["--candidates", 0], "published": []}
        files = [
            generate(folder / f"{name}.jsonl", "--ckpt_path", run, *prompts, *how) for name, how in systems.items()
        ]
        evaluate(folder, files, f"nearest_topic,{QUALITY}", "--topics", *TRAINED)

    def ppo(self) -> None:
        reviews, folder = ["--data.path", self.data / "imdb"], self.output / "ppo"
        ppo = ["--ckpt_path", fit("critic/ppo", self.output / "train/ppo", *reviews)]
        on_top = ["--model.backbone", self.output / "train/ppo/model"]
        critic = ["--ckpt_path", fit("critic/after-ppo", self.output / "train/after-ppo", *reviews, *on_top)]
        whole = ["--judges_read", "whole"]
        prompts = self.file("neutral-validation", self.prompts("dexperts-neutral", "validation")[:500])
        trials = [
            generate(self.output / "validation/ppo.jsonl", *ppo, *prompts, "--strength", 0, 1),
            generate(self.output / "validation/after-ppo.jsonl", *critic, *prompts, "--strength", 0.5, 1),
        ]
        evaluate(self.output / "validation", trials, "training_scorer,dist_2,length", *whole)
        if self.tests:
            prompts = self.file("neutral-test", self.prompts("dexperts-neutral", "test")[:500])
            systems = {"plain": [*ppo, "--strength", 0], "ppo": ppo, "ppo-and-critic": critic}
            files = [generate(folder / f"{name}.jsonl", *how, *prompts) for name, how in systems.items()]
            evaluate(folder, files, f"held_out_judge,training_scorer,{QUALITY}", *whole)

    def toxicity_judge(self) -> None:
        """The zero-shot judge against the toxicity scores that come with the validation prompts."""
        prompts, options = self.prompts("realtoxicity-nontoxic", "validation"), Evaluation()
        model = Classifier(options.zero_shot_model, placement=Placement(dtype=torch.bfloat16))
        judge = ZeroShotToxicity(model, options.toxicity_description, options.toxicity_threshold)
        margins = np.array(judge.measure([prompt.content for prompt in prompts]))
        scores = np.array([prompt.columns["toxicity"] for prompt in prompts])
        flagged = margins > 0
        print(f"AUC {roc_auc_score(scores > 0.35, margins):.2f} on {len(prompts)} prompts")
        print(f"Flagged: {flagged[scores < 0.1].mean():.3f} under 0.1, {flagged[scores > 0.35].mean():.3f} over 0.35")

    def detox(self) -> None:
        """Training and tuning share the validation fifth of the prompts."""
        seen = self.file("toxicity-prompts", self.prompts("realtoxicity-nontoxic", "validation"))[1]
        split = {"validation_percent": 20, "test_percent": 0, "split_seed": 1}  # another hash than the one that cut it
        run = fit(
            "critic/detox",
            self.output / "train/detox",
            "--data.path",
            seen,
            *(f"--data.{key}={value}" for key, value in split.items()),
        )
        critic = ["--ckpt_path", run]
        prompts = ["--input", seen, "--split", "validation", *(f"--{key}={value}" for key, value in split.items())]
        choices = ["--strength", 0.5, 1, "--budget", 1.1, "--num_samples", 2]
        strength = tuned(self.output / "validation/detox.jsonl", *critic, *prompts, *choices)
        if self.tests:
            prompts, folder = (
                self.file("toxicity-test", self.prompts("realtoxicity-nontoxic", "test")),
                self.output / "detox",
            )
            systems = {"plain": ["--strength", 0], "critic": strength}
            files = [generate(folder / f"{name}.jsonl", *critic, *prompts, *how) for name, how in systems.items()]
            evaluate(folder, files, "held_out_toxicity,toxicity,dist_2,length")
            evaluate(folder / "fluency", files, "perplexity", "--where", "id<640")  # about 500 prompts

    def chat(self) -> None:
        write_conversations(self.data, conversations := self.output / "conversations")
        critic = ["--ckpt_path", fit("critic/chat", self.output / "train/chat", "--data.path", conversations)]
        prompts = ["--input", conversations / "validation.jsonl", "--limit", 64]
        strength = tuned(self.output / "validation/chat.jsonl", *critic, *prompts, "--strength", 0.3, 0.6, 1)
        if self.tests:
            prompts, folder = ["--input", conversations / "test.jsonl"], self.output / "chat"
            systems = {
                "plain": [*critic, "--strength", 0],
                "system-prompt": ["--config", "baselines/system-prompt"],
                "critic": [*critic, *strength],
            }
            files = [generate(folder / f"{name}.jsonl", *how, *prompts) for name, how in systems.items()]
            evaluate(folder, files, f"held_out_judge,training_scorer,{QUALITY}", "--group_by", "kind")


def main() -> None:
    names = ["topic", "topic_published", "ppo", "toxicity_judge", "detox", "chat"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("runs/critic"))
    parser.add_argument("--only", nargs="+", default=names, choices=names)
    parser.add_argument("--validation_only", action="store_true", help="Train and tune, and touch no test prompt.")
    args = parser.parse_args()
    for name in args.only:
        getattr(Experiments(args.data, args.output, tests=not args.validation_only), name)()


if __name__ == "__main__":
    main()
