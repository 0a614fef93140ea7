"""A critic on our engine, against vLLM and llama.cpp with no control, on a CPU under Linux.

python -m tools.benchmarks.engines CKPT TEXTS VLLM_ENVIRONMENT LLAMA_SERVER [--dtype bfloat16] [--only offline server]

The prompts are openings of TEXTS, of 4 to 100 words. Every side writes 64 tokens for each, with top-p 0.9.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx

import lit_ctg
from lit_ctg.data.reader import Reader
from lit_ctg.models.pretrained import hide_loading_bars
from tools.benchmarks.commands import flags, served, write_rows
from tools.benchmarks.engines import rivals
from tools.benchmarks.engines.rivals import TOKENS, TOP_P
from tools.benchmarks.timing import interleaved, machine, process

SAMPLING = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "top_p": TOP_P, "top_k": 0, "temperature": 1.0}
CLIENTS, SYSTEM_WORDS, LONG_WORDS = 32, 200, 600


class Bench:
    def __init__(self, args: argparse.Namespace, stack: ExitStack) -> None:
        self.args, self.stack, self.random = args, stack, random.Random(0)
        self.critic = lit_ctg.load(args.checkpoint, device="cpu", dtype=args.dtype)
        self.model = self.critic.backbone.name, args.dtype
        self.shell = ["--ckpt_path", args.checkpoint, "--device", "cpu", "--dtype", args.dtype]
        self.texts = [record.values["text"].split() for record in Reader(args.texts)]

    def prompts(self, count: int, longest: int = 100) -> list[str]:
        """Their lengths are even on a log scale."""
        lengths = (round(4 * (longest / 4) ** ((at + 0.5) / count)) for at in range(count))
        return [" ".join(self.random.choice(self.texts)[:length]) for length in lengths]

    def words(self, count: int) -> str:
        return " ".join([word for text in self.random.sample(self.texts, 40) for word in text][:count])

    def compare(self, ways: dict[str, Any], tokens: int, repeats: int) -> None:
        seconds = interleaved(ways, repeats, pause=1)  # an engine's threads spin for a while after its work
        for name, own in seconds.items():
            print(f"  {name}: {tokens / own:.1f} tokens a second; steered is {own / seconds['steered']:.3f} times that")

    def batch_and_one(self, ways: dict[str, Any], further: Callable[[], dict[str, Any]] = dict) -> None:
        ways = {"steered": partial(self.critic.generate, **SAMPLING, strength=1)} | ways
        for count, repeats in ((self.args.prompts, self.args.repeats), (1, 5 * self.args.repeats)):
            ways |= further() if count == 1 else {}
            for way in ways.values():
                way(self.prompts(min(count, 4)))
            prompts = self.prompts(count)
            print(count, "prompts")
            self.compare({name: partial(way, prompts) for name, way in ways.items()}, count * TOKENS, repeats)

    def offline(self) -> None:
        """In Python: a batch of prompts, and then one."""
        enter, args = self.stack.enter_context, self.args
        self.batch_and_one(
            {"vLLM": enter(rivals.vllm(args.vllm, *self.model))},
            lambda: {"llama.cpp": enter(rivals.llama_cpp(args.llama_server, *self.model))},
        )

    def critic_cost(self) -> None:
        """Against our own plain text. It is timed apart, as a turn that follows another engine's can be slower."""
        self.batch_and_one({"our plain": partial(self.critic.generate, **SAMPLING, strength=0)})

    def server(self) -> None:
        """32 clients stream one text each. Their prompts of 4 to 30 words follow the same 200."""
        system = self.words(SYSTEM_WORDS)
        sides = {
            "steered": (self.stack.enter_context(served(*self.shell))[0], {"min_new_tokens": TOKENS}),
            "vllm serve": (
                self.stack.enter_context(rivals.vllm_server(self.args.vllm, *self.model)),
                {"ignore_eos": True},
            ),
        }

        def load(address: str, options: dict[str, Any], count: int = CLIENTS) -> None:
            async def together() -> None:
                texts = (f"{system}\n\n{prompt}" for prompt in self.prompts(count, 30))
                await asyncio.gather(*(first_token(address, text, TOKENS, options) for text in texts))

            asyncio.run(together())

        for side in sides.values():
            load(*side, 2)
        self.compare({name: partial(load, *side) for name, side in sides.items()}, CLIENTS * TOKENS, self.args.repeats)

    def latency(self) -> None:
        """A short request's first token, alone and beside six with 600 words of prompt and 150 new tokens."""
        address = self.stack.enter_context(served(*self.shell))[0]

        async def short() -> float:
            await asyncio.sleep(0.3 + self.random.random() / 5)
            return await first_token(address, self.prompts(1, 16)[0], 1, {})

        async def measure() -> None:
            alone = statistics.median([await short() for _ in range(15)])
            options = {"min_new_tokens": 150, "truncate": True}
            long = asyncio.gather(*(first_token(address, self.words(LONG_WORDS), 150, options) for _ in range(6)))
            beside = []
            while not long.done():
                beside.append(await short())
            print(f"  alone: {alone:.3f} s. Beside them, over {len(beside)} tries, as a multiple of that:", end=" ")
            print(f"median {statistics.median(beside) / alone:.1f}, worst {max(beside) / alone:.1f}")

        asyncio.run(measure())

    def shell_and_memory(self) -> None:
        """A whole command, against a script with transformers' `generate`."""
        folder = Path(self.stack.enter_context(TemporaryDirectory()))
        for count, tokens, repeats in ((1, 25, 2 * self.args.repeats - 1), (self.args.prompts, TOKENS, 1)):
            prompts, options = self.prompts(count), SAMPLING | {"max_new_tokens": tokens, "min_new_tokens": tokens}
            (job := folder / "job.json").write_text(json.dumps({"prompts": prompts} | options))
            inputs = write_rows(folder / "prompts.jsonl", ({"prompt": prompt} for prompt in prompts))
            given = ["--prompt", prompts[0]] if count == 1 else ["--input", inputs]
            ours = partial(process, "lit_ctg", "generate", *self.shell, *given, *flags(options))
            turns = [(ours(), process("tools.benchmarks.speed.plain", *self.model, job)) for _ in range(repeats)]
            for name, costs in zip(("steered", "plain script"), zip(*turns, strict=True), strict=True):
                seconds, megabytes = map(statistics.median, zip(*costs, strict=True))
                print(f"  {count} prompts, {name}: {seconds:.1f} s, {megabytes:.0f} MB")


async def first_token(address: str, prompt: str, tokens: int, options: dict[str, Any]) -> float:
    """Streams a whole text, and returns the seconds until its first piece."""
    body = {"model": "model", "prompt": prompt, "max_tokens": tokens, "stream": True, "temperature": 1, "top_p": TOP_P}
    async with httpx.AsyncClient(timeout=None, verify=False) as client:
        start = time.perf_counter()
        async with client.stream("POST", f"{address}/v1/completions", json=body | options) as reply:
            reply.raise_for_status()
            return min([time.perf_counter() - start async for _ in reply.aiter_lines()])


def main() -> None:
    parts = ["offline", "critic_cost", "server", "latency", "shell_and_memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("checkpoint", "texts", "vllm", "llama_server"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=parts, choices=parts)
    args = parser.parse_args()
    hide_loading_bars()
    print(machine(), args.dtype)
    for name in args.only:
        with ExitStack() as stack:
            print((part := getattr(Bench(args, stack), name)).__doc__)
            part()


if __name__ == "__main__":
    main()
