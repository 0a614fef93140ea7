"""LingConv's tables in docs/results.md.

python -m tools.benchmarks.lingconv DATA [--output runs/lingconv] [--only table simpler ...]

DATA holds paraphrases/, bbc-news/ and complexity/. Run it again to go on after an interruption.
"""

import argparse
import json
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lit_ctg.data.reader import Reader
from lit_ctg.methods.lingconv.attributes import COUNT, NAMES, index
from lit_ctg.methods.lingconv.english import sentence_spans, tidy
from lit_ctg.methods.lingconv.extractor import Extractor
from lit_ctg.methods.lingconv.lexical import lexical_measures
from lit_ctg.methods.lingconv.module import LingConv
from lit_ctg.methods.lingconv.options import Extraction
from lit_ctg.training.stage import quieten
from tools.benchmarks.commands import BFLOAT16, fit, generate, lit_ctg, write_rows

STEPS, BASELINE_EXAMPLES = 1100, 3200
L2SCA = {"W": 3, "S": 13, "VP": 14, "C": 15, "T": 16, "CT": 17, "DC": 18, "CN": 19}
LCA = "swordtypes lextypes slextypes wordtokens swordtokens lextokens slextokens LS2 VS1 TTR VV1 AdjV AdvV"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASKED = (
    "Paraphrase the sentence. Use {words:.0f} words, {clauses:.0f} clauses and {sophisticated_words:.0f} rare words. "
    "Reply with the paraphrase alone.\n\n{source}"
)


def read(path: Path) -> list[dict[str, Any]]:
    return [record.values for record in Reader(path)]


def written(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


class Experiments:
    def __init__(self, data: Path, output: Path, split: str, count: int) -> None:
        self.data, self.output, self.split, self.count = data, output, split, count

    def trained(self, name: str, config: str, *options: object) -> list[object]:
        data = ["--data.path", self.data / "paraphrases"]
        return ["--ckpt_path", fit(f"lingconv/{config}", self.output / "train" / name, *data, *options)]

    @cached_property
    def default(self) -> list[object]:
        steps = ["--stages.generator.trainer.max_epochs=-1", f"--stages.generator.trainer.max_steps={STEPS}"]
        return self.trained("default", "paraphrase", *steps)

    @cached_property
    def module(self) -> Any:
        return LingConv.load_from_checkpoint(self.default[1])

    def baselines(self) -> dict[str, list[object]]:
        short = ["--data.examples", BASELINE_EXAMPLES, "--trainer.limit_val_batches=0"]
        small = ["--model.backbone=google/flan-t5-small", "--model.checker_layers=3", "--trainer.max_epochs=1"]
        published = self.trained(
            "published", "paraphrase-published", *short, *small, "--stages.semantic.data.examples=1500"
        )
        fudge = self.trained("fudge", "fudge", *short)
        return {
            "t5": [*fudge, "--strength", 0],
            "best-of-16": [*fudge, "--strength", 0, "--quality_control", "select"],
            "fudge": fudge,
            "qcpg": self.trained("qcpg", "qcpg", *short),
            "published": [*published, "--quality_control", "none"],
            "published-search": published,
        }

    def rows(self, targets: str) -> list[dict[str, Any]]:
        pairs = read(self.data / "paraphrases" / f"{self.split}.jsonl.gz")[
            : self.count if targets == "shuffled" else self.count // 2
        ]
        sources, references = (
            [tidy(pair[role], self.module.spellings) for pair in pairs] for role in ("source", "target")
        )
        aims = references if targets == "true" else np.random.default_rng(0).permutation(references).tolist()
        return [
            dict(zip(("prompt", "reference", "control"), row, strict=True))
            for row in zip(sources, references, aims, strict=True)
        ]

    def chat(self, rows: list[dict[str, Any]], folder: Path) -> Path:
        aims = self.module.measure([row["control"] for row in rows])
        asked = ({"prompt": ASKED.format(source=row["prompt"], **aim)} for row, aim in zip(rows, aims, strict=True))
        options = ["--config", "baselines/system-prompt", "--backbone", CHAT, "--strength", 0, "--temperature", 0]
        replies = generate(
            folder / "asked/replies.jsonl",
            *options,
            "--max_new_tokens",
            48,
            "--input",
            write_rows(folder / "asked/prompts.jsonl", asked),
        )
        return write_rows(
            folder / "chat.jsonl",
            (row | {"text": reply["text"]} for row, reply in zip(rows, written(replies), strict=True)),
        )

    def table(self) -> None:
        """No system but the default is held to the rules of faithfulness."""
        one_pass = [*self.default, "--quality_control", "none"]
        systems = self.baselines() | {"one-pass": one_pass}
        for kind in ("shuffled", "true"):
            folder, rows = self.output / f"{self.split}-{kind}", self.rows(kind)
            shared = [
                "--input",
                write_rows(folder / "asked/rows.jsonl", rows),
                "--by_sentence",
                "false",
                "--max_new_tokens",
                64,
            ]
            files = [
                generate(folder / f"{name}.jsonl", *how, *shared, "--faithful", "false")
                for name, how in systems.items()
            ]
            files += [
                generate(folder / "default.jsonl", *self.default, *shared),
                self.chat(rows, folder),
            ]
            lit_ctg("scorecard", *self.default, *BFLOAT16, "--input", *files, "--output", folder / "report")

    def simpler(self) -> None:
        """The second sentence of each BBC article."""
        texts = [row["text"] for row in read(self.data / "bbc-news" / f"{self.split}.jsonl.gz")][: self.count]
        rows = ({"prompt": text[slice(*list(sentence_spans(text[:1500]))[1])]} for text in texts)
        folder = self.output / f"{self.split}-simpler"
        output = generate(
            folder / "default.jsonl",
            *self.default,
            "--level",
            "simpler",
            "--input",
            write_rows(folder / "rows.jsonl", rows),
        )
        before, after = (
            self.module.extractor.vectors([row[role] for row in written(output)]) for role in ("prompt", "text")
        )

        def kincaid(vectors: Any) -> Any:
            words = vectors[:, index("words")] / vectors[:, index("sentences")]
            return 0.39 * words + 11.8 * vectors[:, index("syllables_per_sentence")] / words - 15.59

        for name, level in {"ARI": lambda vectors: vectors[:, index("readability")], "Flesch-Kincaid": kincaid}.items():
            falls = (level(after) < level(before)).mean()
            print(f"{name} falls for {falls:.3f}, from {level(before).mean():.1f} to {level(after).mean():.1f}")
        print("Unchanged:", np.mean([row["unchanged"] > 0 for row in written(output)]))

    def imputation(self) -> None:
        scale, rows, random = self.module.scale, self.rows("shuffled"), np.random.default_rng(0)
        sources, targets = (
            self.module.extractor.vectors([row[role] for row in rows]) for role in ("prompt", "reference")
        )
        for share in (0.2, 0.4, 0.6, 0.8):
            errors = defaultdict(list)
            for source, target in zip(sources, targets, strict=True):
                known, hidden = np.split(random.permutation(COUNT), [round(share * COUNT)])
                given = {int(at): target[at] for at in known}
                filled = {way: scale.impute(given, way, source) for way in ("published", "corpus", "source")}
                for way, values in ({"mean": scale.array("mean")} | filled).items():
                    errors[way].append(np.square(scale.errors(values, target))[hidden].mean())
            print(
                share, {way: round(float(np.mean(found) / np.mean(errors["mean"])), 3) for way, found in errors.items()}
            )

    def agreement(self) -> None:
        """Ours, and then the outside value."""
        extractor, folder = Extractor(), self.data / "complexity"
        for row in written(folder / "l2sca.jsonl"):
            ours, phrases = (
                each.vectors([row["text"]])[0]
                for each in (extractor, Extractor(Extraction(slot_18="coordinate_phrases")))
            )
            print(
                {name: (int(ours[at]), row["expected"][name]) for name, at in L2SCA.items()},
                "CP",
                (phrases[18], row["expected"]["CP"]),
            )
        for row in written(folder / "lca.jsonl"):
            ours = lexical_measures(row["tokens"], extractor.common, extractor.adjectives)
            print({NAMES[at]: (round(ours[at], 2), row["expected"][name]) for at, name in enumerate(LCA.split())})
        articles: dict[str, dict[str, str]] = defaultdict(dict)
        for row in read(folder / "onestopenglish.jsonl.gz"):
            articles[row["article"]][row["label"]] = row["text"]
        texts = [
            levels[name]
            for levels in list(articles.values())[:60]
            for name in ("elementary", "intermediate", "advanced")
        ]
        levels = extractor.vectors(texts).reshape(-1, 3, COUNT)
        for name in ("readability", "lexical_sophistication", "words_per_sentence"):
            values = levels[..., index(name)]
            print(name, values.mean(axis=0).round(2), "in order:", (np.diff(values) > 0).all(axis=1).mean().round(2))


def main() -> None:
    names = ["table", "simpler", "imputation", "agreement"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("runs/lingconv"))
    parser.add_argument("--only", nargs="+", default=names, choices=names)
    parser.add_argument("--split", default="test", choices=["validation", "test"])
    parser.add_argument("--count", type=int, default=200)
    args = parser.parse_args()
    quieten()
    experiments = Experiments(args.data, args.output, args.split, args.count)
    for name in args.only:
        getattr(experiments, name)()


if __name__ == "__main__":
    main()
