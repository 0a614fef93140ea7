"""Every method on one device, in bfloat16 and float16, on random weights. `tools/gpu-check` runs it."""

import argparse
import itertools
import logging
import os
import statistics
import tempfile
import time
import traceback
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers as tf

import lit_ctg
from lit_ctg.engine.sampling import Sampling, choose
from lit_ctg.engine.scheduler import Scheduler
from lit_ctg.methods.critic.module import CriticControl
from lit_ctg.models.hardware import default_device
from tests import tiny
from tests.helpers import randomised, tiny_recipe, write_rows

METHODS = [
    "critic/sentiment",
    "critic/topic",
    "critic/ppo",
    "scope/sentiment",
    "gspt_cvae/arxiv",
    "lingconv/paraphrase",
]
METHODS += [f"baselines/{name}" for name in ("fudge", "dexperts", "gedi", "pplm")]
PRECISIONS = {"bfloat16": "bf16-mixed", "float16": "16-mixed"}
SIZES = {"n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257}  # GPT-2's
TOKENS = 32


def check(config, dtype, device, models, folder):
    changes = {"trainer.accelerator": device, "trainer.devices": 1, "trainer.precision": PRECISIONS[dtype]}
    if (device, dtype) == ("cpu", "float16"):  # Lightning would turn to bfloat16
        changes |= {"trainer.precision": "null", "trainer.plugins": "tests.helpers.HalfOnCpu"}
    flags = tiny_recipe(config, models, folder / "reviews.jsonl", folder / dtype / config, **changes)
    options = dict(flag.removeprefix("--").split("=", 1) for flag in flags)
    controller = lit_ctg.load(lit_ctg.fit(options.pop("config"), options), device=device, dtype=dtype)
    control = "space" if config == "critic/topic" else None
    results = controller.generate(["The film was good.", "The hotel was"], control, strength=[0, 1], min_new_tokens=2)
    assert not [result.error for result in results if result.error], results


def same_text(device, models):
    """In float64 a seeded, steered text is the CPU's, in a batch that rows leave and join."""
    options = {
        "batch_size": 3,
        "num_samples": 2,
        "stop": "e",
        "strength": [0, 1],
        "frequency_penalty": 0.5,
        "top_k": 99,
    }
    prompts = ["The", "The film was good. " * 3, "The film was good. " * 3 + "So"]
    for name, rule in itertools.product(("gpt2", "llama", "mistral", "gemma2"), ("fast", "exact")):
        critic = randomised(CriticControl(getattr(models, name)))
        expected = critic.generate(prompts, rule=rule, **options)
        assert critic.place(device, "float64").generate(prompts, rule=rule, **options) == expected, (name, rule)


def few_waits(model):
    """On CUDA, a step waits for the device once, whatever the batch, also as rows leave."""
    critic = randomised(CriticControl(model)).place("cuda", "bfloat16")
    for count in (1, 64):
        scheduler, waits = Scheduler(64), []
        rows = critic.rows(["The"] * count, min_new_tokens=25, presence_penalty=1, min_p=0.1)
        for at, row in enumerate(rows):
            row.until = lambda tokens, length=5 + at % 7: len(tokens) == length
        for task in critic.tasks(rows):
            scheduler.start(task)
        scheduler.step()
        torch.cuda.set_sync_debug_mode("warn")
        while scheduler.tasks:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                scheduler.step()
            waits.append([f"{each.filename}:{each.lineno}" for each in caught if "synchroniz" in str(each.message)])
        torch.cuda.set_sync_debug_mode("default")
        assert set(map(len, waits)) == {1}, max(waits, key=len)


def captured():
    """The draw can be captured in a CUDA graph, and replayed on other logits."""
    logits, whole = torch.randn(8, 5000, device="cuda"), torch.arange(8, device="cuda")[:, None]
    sampling = Sampling(
        whole, whole, 50 * whole, *(torch.full((8, 1), part, device="cuda") for part in (0.8, 0.5, 0.01))
    )
    choose(logits, sampling, 350, {0.8})
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens = choose(logits, sampling, 350, {0.8})
    logits.normal_()
    graph.replay()
    assert tokens.equal(choose(logits, sampling, 350, {0.8}))


def speed(device, dtype, batch, folder):
    """Tokens a second, steered and by transformers' own `generate`."""
    critic = randomised(CriticControl(str(folder)), std=0.02).place(device, dtype)
    stock = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).to(device)
    prompts = [f"The film number {at:03} was" for at in range(batch)]
    inputs = tf.AutoTokenizer.from_pretrained(folder, pad_token=tiny.END, padding_side="left")
    inputs = inputs(prompts, padding=True, return_tensors="pt").to(device)
    length = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "top_p": 0.9, "top_k": 0}
    sides = {
        "steered": lambda: critic.generate(prompts, **length),
        "plain": lambda: stock.generate(**inputs, do_sample=True, pad_token_id=0, **length).tolist(),
    }
    seconds = {name: [] for name in sides}
    for _ in range(4):
        for name, side in sides.items():
            start = time.perf_counter()
            side()
            seconds[name].append(time.perf_counter() - start)
    return {name: batch * TOKENS / statistics.median(times[1:]) for name, times in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=default_device())
    parser.add_argument("--methods", nargs="*", default=METHODS, choices=METHODS)
    args, failures = parser.parse_args(), 0
    device = args.device
    logging.disable(logging.WARNING)
    tf.logging.disable_progress_bar()
    print(torch.cuda.get_device_name() if device == "cuda" else device)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["LIT_CTG_CACHE"] = str(folder / "cache")
        models = SimpleNamespace(**tiny.build(folder))
        write_rows(folder / "reviews.jsonl", tiny.reviews(60)), write_rows(folder / "pairs.jsonl", tiny.pairs(40))
        checks = {"the CPU's text": partial(same_text, device, models)}
        if device == "cuda":
            checks |= {
                f"one wait a step in {name}": partial(few_waits, getattr(models, name)) for name in ("llama", "gemma2")
            }
            checks |= {"a captured draw": captured}
        for config, dtype in itertools.product(args.methods, PRECISIONS):
            if not (config.startswith("lingconv") and dtype == "float16"):  # T5 is refused in it
                checks[f"{config} in {dtype}"] = partial(check, config, dtype, device, models, folder)
        for name, each in checks.items():
            try:
                each()
                print(f"ok      {name}")
            except Exception:
                failures += 1
                print(f"FAILED  {name}\n{traceback.format_exc(limit=-6)}")
        tf.GPT2LMHeadModel(tf.GPT2Config(**SIZES, eos_token_id=0, bos_token_id=0)).save_pretrained(folder / "timed")
        tiny.byte_level().save_pretrained(folder / "timed")
        for batch in (1, 64 if device == "cuda" else 16):
            rates = speed(device, "bfloat16", batch, folder / "timed")
            print(f"batch {batch}: steered {rates['steered']:.0f} tokens/s, transformers' plain {rates['plain']:.0f}")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
