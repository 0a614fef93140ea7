"""ScoPE's tables in docs/results.md.

python -m tools.benchmarks.scope DATA [--output runs/scope] [--only sentiment domain ...] [--llama_server PROGRAM]

DATA holds amazon-sentiment/ and amazon-categories/. Run it again to go on after an interruption.
"""

import argparse
from pathlib import Path

import torch

from lit_ctg.data.reader import Reader
from lit_ctg.data.source import Reading
from lit_ctg.evaluation.options import SENTIMENT_MODEL
from lit_ctg.generation.backbone import LocalBackbone
from tools.benchmarks.commands import evaluate, fit, generate, write_rows
from tools.benchmarks.llama_server import serving

PROMPT_TOKENS, NEW_TOKENS, COUNT, FEW = 32, 128, 200, 24
QUALITY = "perplexity,dist_2,length"
CAMERA = ["--data.label_column", "domain", "--model.label", "camera"]
CATEGORIES = (
    "apparel",
    "books",
    "camera",
    "dvd",
    "electronics",
    "health",
    "kitchen",
    "music",
    "software",
    "sports",
    "toys",
    "video",
)
ABLATIONS = {
    "default": [],
    "no-repetition-score": ["--repetition", 0],
    "blocks-of-8": ["--block_size", 8],
    "one-round": ["--rounds", 1],
}


class Experiments:
    def __init__(self, data: Path, output: Path, llama_server: str) -> None:
        self.data, self.output, self.llama_server = data, output, llama_server
        self.tokenizer = LocalBackbone("openai-community/gpt2").tokenizer

    def texts(self, corpus: str, split: str, where: str) -> list[str]:
        return [row.values["text"] for row in Reader(self.data / corpus / f"{split}.jsonl.gz", Reading(where=where))]

    def prompts(self, corpus: str, where: str, split: str = "test", count: int = COUNT) -> list[object]:
        encoded = self.tokenizer(self.texts(corpus, split, where), verbose=False)["input_ids"]
        openings = [ids[:PROMPT_TOKENS] for ids in encoded if len(ids) > PROMPT_TOKENS][:count]
        rows = ({"prompt": text} for text in self.tokenizer.batch_decode(openings))
        return ["--input", write_rows(self.output / f"{corpus}-{split}-{count}.jsonl", rows)]

    def negative(self, split: str = "test", count: int = COUNT) -> list[object]:
        return self.prompts("amazon-sentiment", "label=negative", split, count)

    def editor(self, name: str) -> list[object]:
        corpus = ["amazon-sentiment"] if name == "sentiment" else ["amazon-categories", *CAMERA]
        data = ["--data.path", self.data / str(corpus[0]), *corpus[1:]]
        return ["--ckpt_path", fit(f"scope/{name}", self.output / "train" / name, *data)]

    def run(self, folder: str, systems: dict[str, list[object]], *shared: object) -> list[Path]:
        return [generate(self.output / folder / f"{name}.jsonl", *how, *shared) for name, how in systems.items()]

    def sentiment(self) -> None:
        editor = self.editor("sentiment")
        systems = {"plain": ["--strength", 0], "editor": [], "best-of-2": ["--rounds", 0], "one-draft": ["--drafts", 1]}
        files = self.run("sentiment", systems, *editor, *self.negative())
        evaluate(self.output / "sentiment", files, f"held_out_judge,training_scorer,{QUALITY}")

    def published(self) -> None:
        """At the default's model sizes, and in about its training time."""
        options = {
            "data.path": self.data / "amazon-sentiment",
            "model.backbone": "openai-community/gpt2",
            "model.editor": "distilbert/distilroberta-base",
            "model.classifier": SENTIMENT_MODEL,
            "data.chunks": 64,
            "data.pairs": 384,
            "data.batch_size": 4,
            "trainer.max_epochs": 1,
            "trainer.accumulate_grad_batches": 1,
            "trainer.limit_val_batches": 0,
        }
        run = fit(
            "scope/sentiment-published",
            self.output / "train/published",
            *(f"--{key}={value}" for key, value in options.items()),
        )
        systems = {
            "plain": [*self.editor("sentiment"), "--strength", 0],
            "published": ["--ckpt_path", run, "--top_p", 0.9],
        }
        evaluate(
            self.output / "published",
            self.run("published", systems, *self.negative(count=32)),
            f"held_out_judge,training_scorer,{QUALITY}",
        )

    def real(self, name: str, where: str) -> Path:
        """Windows of held-out reviews, end to end, as long as the generated texts."""
        texts = [text for split in ("test", "validation") for text in self.texts("amazon-categories", split, where)]
        ids = self.tokenizer.encode("\n\n".join(texts), verbose=False)
        windows = [ids[at : at + NEW_TOKENS] for at in range(0, len(ids) - NEW_TOKENS, NEW_TOKENS)][:COUNT]
        return write_rows(
            self.output / f"{name}.jsonl", ({"text": text} for text in self.tokenizer.batch_decode(windows))
        )

    def domain(self) -> None:
        camera, other = self.real("real-camera", "domain=camera"), self.real("real-other", "domain!=camera")
        prompts = self.prompts("amazon-categories", "domain!=camera")
        files = self.run("domain", {"plain": ["--strength", 0], "editor": []}, *self.editor("domain"), *prompts)
        judge = ["--topic", "camera", "--topics", *CATEGORIES]
        evaluate(self.output / "domain-judge", [camera, other], "nearest_topic", *judge)
        evaluate(self.output / "domain", files, f"nearest_topic,mauve,{QUALITY}", *judge, "--references", camera)

    def endpoint(self) -> None:
        editor, asked = self.editor("sentiment"), ["--instruction", "What you write must be a very positive review."]
        one, plain = ["--drafts", 1, "--prefill"], ["--strength", 0, "--prefill"]
        ablated = {"plain": plain, "instruction": plain + asked, "editor": one, "both": one + asked}
        with serving(self.llama_server, self.output / "smollm2.gguf", 8791, torch.get_num_threads()) as endpoint:
            shared = [*editor, *endpoint, "--batch_size", 16]  # the server keeps sixteen texts' caches
            few = self.run("instruction", ablated, *shared, *self.negative("validation", FEW))
            files = self.run("endpoint", {"plain": plain, "editor": ["--prefill"]}, *shared, *self.negative(count=48))
        evaluate(self.output / "instruction", few, f"training_scorer,{QUALITY}")
        evaluate(self.output / "endpoint", files, f"held_out_judge,training_scorer,{QUALITY}")

    def ablations(self) -> None:
        """With one draft."""
        systems = {"plain": ["--strength", 0]} | ABLATIONS
        files = self.run(
            "ablations", systems, *self.editor("sentiment"), *self.negative("validation", FEW), "--drafts", 1
        )
        evaluate(self.output / "ablations", files, f"training_scorer,{QUALITY}")

    def mix_match(self) -> None:
        baseline = ["--config", "baselines/mix-match"]
        systems = {"plain": [*baseline, "--strength", 0], "mix-match": baseline}
        files = self.run("mix-match", systems, *self.negative(count=20), "--max_new_tokens", 12)
        evaluate(self.output / "mix-match", files, f"held_out_judge,training_scorer,{QUALITY}")


def main() -> None:
    names = ["sentiment", "published", "domain", "endpoint", "ablations", "mix_match"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("runs/scope"))
    parser.add_argument("--only", nargs="+", default=names, choices=names)
    parser.add_argument("--llama_server", default="llama-server", help="llama.cpp's server, for `endpoint`.")
    args = parser.parse_args()
    for name in args.only:
        getattr(Experiments(args.data, args.output, args.llama_server), name)()


if __name__ == "__main__":
    main()
