"""What is timed, and on which inputs."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import lit_ctg
from lit_ctg.data.reader import Reader

BACKBONES = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
TOKENS = 25
SAMPLING = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "temperature": 1.0, "top_p": 0.9, "top_k": 0}


class Subject(NamedTuple):
    name: str
    backbone: str
    config: str
    corpus: str
    sizes: dict[str, int]  # of a small fit. `rows` is its corpus's
    fixed: dict[str, Any]

    @property
    def method(self) -> str:
        return self.name.partition("/")[0]

    @property
    def options(self) -> dict[str, Any]:
        return {"level": "simpler"} if self.method == "lingconv" else SAMPLING


CAUSAL = {
    "critic": ("critic/sentiment", "movie-plots", {"rows": 16, "data.prompts": 12}, {}),
    "scope": ("scope/domain", "movie-plots", {"rows": 16, "data.chunks": 16, "data.pairs": 16}, {}),
    "gspt": ("gspt_cvae/arxiv", "movie-plots", {"rows": 4}, {"data.max_tokens": 192}),
}
SUBJECTS = {
    f"{method}/{short}": Subject(f"{method}/{short}", backbone, *recipe)
    for short, backbone in BACKBONES.items()
    for method, recipe in CAUSAL.items()
}
SUBJECTS["lingconv"] = Subject(
    "lingconv", "google/flan-t5-small", "lingconv/paraphrase", "paraphrases", {"rows": 64, "data.examples": 64}, {}
)


@dataclass
class Bench:
    data: Path
    output: Path
    subjects: list[Subject]
    trained: dict[str, str]
    dtype: str
    batches: list[int]
    longest: float

    def checkpoint(self, subject: Subject) -> Path:
        return Path(self.trained.get(subject.name) or self.output / subject.name / "shell-10/checkpoints/last.ckpt")

    def load(self, subject: Subject, dtype: str | None = None) -> Any:
        controller = lit_ctg.load(self.checkpoint(subject), device="cpu", dtype=dtype or self.dtype)
        controller.warm_up()
        return controller

    def shell(self, subject: Subject) -> list[object]:
        return ["--ckpt_path", self.checkpoint(subject), "--device", "cpu", "--dtype", self.dtype]

    @cached_property
    def articles(self) -> list[str]:
        return [" ".join(record.values["text"].split()) for record in Reader(self.data / "bbc-news")]

    def prompts(self, subject: Subject, count: int) -> list[str]:
        """Short ones: a sentence to paraphrase, or the first ten words of one."""
        sentences = [f"{text.split('. ')[1]}." for text in self.articles[: 2 * count] if text.count(". ") > 1][:count]
        return sentences if subject.method == "lingconv" else [" ".join(text.split()[:10]) for text in sentences]

    def long_prompts(self, tokenizer: Any, count: int, tokens: int) -> list[str]:
        texts = (" ".join(self.articles[at : at + 8]) for at in range(0, 8 * count, 8))
        return [tokenizer.decode(tokenizer.encode(text, verbose=False)[:tokens]) for text in texts]


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names: str) -> None:
    row(*names)
    print("|---" * len(names) + "|")
