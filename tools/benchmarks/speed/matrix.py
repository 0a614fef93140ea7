"""Generation by every method and interface, at batch 1 and 64, on short and long prompts."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import groupby, product
from typing import Any

import httpx
import torch

from lit_ctg.files import write_json
from lit_ctg.methods.lingconv.english import sentence_spans
from tools.benchmarks import published_critic, published_gspt, published_lingconv, published_scope
from tools.benchmarks.commands import flags, served, write_rows
from tools.benchmarks.speed.plain import Plain
from tools.benchmarks.speed.subjects import SAMPLING, TOKENS, Bench, Subject, header, row
from tools.benchmarks.timing import interleaved, process

LONG, ROUND_SECONDS = 900, 15
LIMITS = ["--max_texts", 1000, "--max_prompt_characters", 10**6]


def generate(bench: Bench) -> None:
    """Generation. Ratios are of seconds, to plain `generate`; the shell's is to a script that also starts and loads."""
    header("Method", "Batch", "Prompt", "Plain, s", "Python", "HTTP", "Shell", "Shell, MB", "Plain, MB", "As published")
    for backbone, group in groupby(bench.subjects, lambda subject: subject.backbone):
        subjects, plain = list(group), Plain(backbone, bench.dtype)
        plain.generate(["It is."], **SAMPLING if plain.is_causal else {})
        with ExitStack() as stack:
            addresses = [stack.enter_context(served(*bench.shell(subject), *LIMITS))[0] for subject in subjects]
            ready = list(zip(subjects, map(bench.load, subjects), addresses, strict=True))
            for count, is_long in product(bench.batches, (False, True)):
                is_huge = is_long and count > 1 and not plain.is_causal  # 16 candidates for each of 2,000 sentences
                if not is_huge or bench.longest == float("inf"):
                    _cell(bench, plain, ready, count, is_long)


def _cell(bench: Bench, plain: Plain, ready: list[tuple[Subject, Any, str]], count: int, is_long: bool) -> None:
    first = ready[0][0]
    prompts = bench.long_prompts(plain.tokenizer, count, LONG) if is_long else bench.prompts(first, count)
    job: dict[str, Any] = {"prompts": prompts, **SAMPLING}
    if not plain.is_causal:
        job = {"prompts": [text[start:end] for text in prompts for start, end in sentence_spans(text, True)]}
    ways: dict[Any, Callable[[], Any]] = {"plain": partial(plain.generate, **job)}
    ways |= {subject.name: partial(controller.generate, prompts, **subject.options) for subject, controller, _ in ready}
    seconds, posts = interleaved(ways, 1), {at: partial(_post, at, prompts, each.options) for each, _, at in ready}
    cell = count, LONG if is_long else "short"
    if seconds["plain"] > bench.longest:
        for subject, *_ in ready:
            ratio = f"{seconds[subject.name] / seconds['plain']:.2f}"
            row(subject.name, *cell, f"{seconds['plain']:.3g}", ratio, *[""] * 5)
        return
    # LingConv remembers what it has parsed, so a second run would flatter it.
    is_repeated = plain.is_causal and sum(seconds.values()) < ROUND_SECONDS
    seconds |= interleaved(ways | posts, 3) if is_repeated else interleaved(posts, 1)
    write_json(bench.output / "job.json", job)
    script = process("tools.benchmarks.speed.plain", first.backbone, bench.dtype, bench.output / "job.json")
    inputs = write_rows(bench.output / "prompts.jsonl", ({"prompt": prompt} for prompt in prompts))
    for subject, controller, address in ready:
        shell = process("lit_ctg", "generate", *bench.shell(subject), "--input", inputs, *flags(subject.options))
        ratios = [f"{seconds[way] / seconds['plain']:.2f}" for way in (subject.name, address)]
        ratios.append(f"{shell.seconds / script.seconds:.2f} ({shell.seconds:.0f} s)")
        published = "" if is_long else f"{_published(subject, controller, plain, prompts) / seconds['plain']:.3g}"
        row(subject.name, *cell, f"{seconds['plain']:.3g}", *ratios, shell.megabytes, script.megabytes, published)


def _post(address: str, prompts: list[str], options: dict[str, Any]) -> None:
    body = {"model": "model", "prompt": prompts, "seed": 0, **options}
    httpx.post(f"{address}/v1/completions", json=body, timeout=None).raise_for_status()


def _published(subject: Subject, controller: Any, plain: Plain, prompts: list[str]) -> float:
    """Seconds for the published work pattern, extrapolated from one text, and for a critic from a fifth of it."""
    start, scale = time.perf_counter(), len(prompts)
    if subject.method == "critic":
        head = torch.nn.Linear(plain.model.config.hidden_size, 1, dtype=plain.model.dtype)
        published_critic.decode_greedily(plain.model, head, plain.tokenizer.encode(prompts[0]), TOKENS // 5)
        scale *= 5
    elif subject.method == "scope":  # it batches the backbone, so all of it is timed
        models = plain.model, plain.tokenizer, controller.model, controller.reads_with
        published_scope.generate(*models, prompts, TOKENS, 16, 5, do_sample=True, top_p=0.9, top_k=0)
        scale = 1
    elif subject.method == "gspt":
        published_gspt.generate(controller, prompts[0], TOKENS, 1.0, len(controller.table), 0.9)
    else:
        published_lingconv.quality_control(controller, prompts[0], "It is short and plain.", controller.generation)
    return (time.perf_counter() - start) * scale
