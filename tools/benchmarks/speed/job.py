"""A realistic job: many prompts of mixed length, whose texts end at different steps."""

import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from lit_ctg.data.reader import Reader
from tools.benchmarks.speed.plain import Plain
from tools.benchmarks.speed.subjects import Bench, header, row

PROMPTS, BATCH_SIZES = 1000, (32, 64, 128, 256)
SAMPLING = {"max_new_tokens": 64, "temperature": 1.0, "top_p": 0.9, "top_k": 0}


def _prompts(bench: Bench, seed: int) -> list[str]:
    """4 to 100 words, evenly on a log scale. They are sorted by length."""
    draw, texts = random.Random(seed), [record.values["text"] for record in Reader(bench.data / "movie-plots")]
    found = [" ".join(text.split()[: round(4 * 25 ** draw.random())]) for text in draw.sample(texts, PROMPTS)]
    return sorted(found, key=len)


def _ours(controller: Any, prompts: list[str], batch_size: int) -> list[int]:
    rows = controller.rows(prompts, **SAMPLING, stop="\n", rule="fast", batch_size=batch_size)
    return [len(finished.tokens) for finished in controller.write(rows)]


def _plain(plain: Plain, ends: set[int], prompts: list[str], batch_size: int) -> list[int]:
    written = plain.generate(prompts, batch_size, **SAMPLING, eos_token_id=sorted(ends))
    return [next((at + 1 for at, token in enumerate(ids) if token in ends), len(ids)) for ids in written]


def _timed(write: Callable[[list[str], int], list[int]], prompts: list[str], size: int) -> tuple[float, list[int]]:
    start = time.perf_counter()
    lengths = write(prompts, size)
    return time.perf_counter() - start, lengths


def run(bench: Bench) -> None:
    """1,000 prompts of 4 to 100 words, each continued to the end of its paragraph or for 64 tokens, with top-p 0.9."""
    header("Side", "Seconds a text at batch 32, 64, 128, 256", "Tokens", "Ended early", "Seconds", "Tokens a second")
    for subject in (subject for subject in bench.subjects if subject.method == "critic"):
        plain, others = Plain(subject.backbone, bench.dtype), _prompts(bench, seed=1)
        # For `generate`, end tokens are much faster than a stop string.
        spellings = plain.tokenizer.batch_decode([[token] for token in range(len(plain.tokenizer))])
        ends = {plain.tokenizer.eos_token_id, *(token for token, text in enumerate(spellings) if "\n" in text)}
        sides = {"plain": partial(_plain, plain, ends), subject.name: partial(_ours, bench.load(subject))}
        for name, write in sides.items():
            # The batch size is chosen on the middle batch of another such job.
            middles = {size: others[(PROMPTS - size) // 2 :][:size] for size in BATCH_SIZES}
            tried = {size: _timed(write, batch, size)[0] / size for size, batch in middles.items()}
            seconds, lengths = _timed(write, _prompts(bench, seed=0), min(tried, key=tried.__getitem__))
            early = sum(length < SAMPLING["max_new_tokens"] for length in lengths)
            trials = ", ".join(f"{each:.3f}" for each in tried.values())
            row(name, trials, f"{sum(lengths):,}", early, f"{seconds:.0f}", f"{sum(lengths) / seconds:.0f}")
