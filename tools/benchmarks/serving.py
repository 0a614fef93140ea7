"""The server's throughput, and its answers and memory under mixed requests, on loopback.

python -m tools.benchmarks.serving CKPT PROMPTS
"""

import argparse
import asyncio
from collections import Counter
from contextlib import suppress
from typing import Any

import httpx
import openai

import lit_ctg
from lit_ctg.data.prompts import read_prompts
from lit_ctg.training.stage import quieten
from tools.benchmarks.commands import served
from tools.benchmarks.timing import interleaved, machine, resident_megabytes

TOKENS, CLIENTS, ROUNDS, REQUESTS = 25, 16, 3, 1000
BAD = [
    ({"max_tokens": 10**6}, 400),
    ({"best_of": 2}, 400),
    ({"model": "other"}, 404),
    ({"prompt": "x" * 2_000_000}, 413),
]


def client_of(address: str) -> Any:
    return openai.AsyncOpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0)


async def load(address: str, prompts: list[str], clients: int) -> None:
    """Each client streams one text after another."""

    async def ask(own: list[str]) -> None:
        for prompt in own:
            options = {"max_tokens": TOKENS, "extra_body": {"min_new_tokens": TOKENS}}
            async for _ in await client.completions.create(model="model", prompt=prompt, stream=True, **options):
                pass

    async with client_of(address) as client:
        await asyncio.gather(*(ask(prompts[at::CLIENTS]) for at in range(clients)))


async def mixed(address: str, cases: list[tuple[dict[str, Any], str]], numbers: range) -> Counter[str]:
    """Of ten requests, two are bad, one is abandoned, and the rest must have the text that `generate` gives."""

    async def ask(number: int) -> str:
        request, expected = cases[number % len(cases)]
        async with slots:
            if number % 10 < 2:
                change, status = BAD[number // 10 % len(BAD)]
                with suppress(openai.APIConnectionError):
                    try:
                        await client.completions.create(**request, extra_body=change)
                    except openai.APIStatusError as error:
                        return "refused" if error.status_code == status else "WRONG STATUS"
                return "NOT REFUSED"
            if number % 10 == 2:
                async with await client.completions.create(**request | {"max_tokens": 900}, stream=True) as stream:
                    await anext(stream)
                return "abandoned"
            if number % 2:
                text = (await client.completions.create(**request)).choices[0].text
            else:
                text = "".join(
                    [chunk.choices[0].text async for chunk in await client.completions.create(**request, stream=True)]
                )
            return "right" if text == expected else "WRONG TEXT"

    slots = asyncio.Semaphore(48)
    async with client_of(address) as client:
        return Counter(await asyncio.gather(*map(ask, numbers)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("prompts")
    args = parser.parse_args()
    quieten()
    prompts = [str(prompt.content) for prompt in read_prompts(args.prompts)[: CLIENTS * ROUNDS]]
    local = lit_ctg.load(args.checkpoint)
    with served("--ckpt_path", args.checkpoint) as (address, server):
        local.warm_up()
        ways = {
            "one client": lambda: asyncio.run(load(address, prompts, 1)),
            "16 clients": lambda: asyncio.run(load(address, prompts, CLIENTS)),
            "Python": lambda: local.generate(prompts, max_new_tokens=TOKENS, min_new_tokens=TOKENS, batch_size=CLIENTS),
        }
        print(machine())
        for name, seconds in interleaved(ways, 3).items():
            texts = ROUNDS if name == "one client" else ROUNDS * CLIENTS
            print(f"{name}: {TOKENS * texts / seconds:.0f} tokens a second")
        cases = []
        for at, prompt in enumerate(prompts[:23]):
            options, tokens = {"seed": at, "temperature": at % 3 / 2}, 2 + at % 5
            (result,) = local.generate(prompt, max_new_tokens=tokens, **options)
            cases.append(({"model": "model", "prompt": prompt, "max_tokens": tokens, **options}, result.text))
        for start in range(0, REQUESTS, REQUESTS // 4):
            outcomes = asyncio.run(mixed(address, cases, range(start, start + REQUESTS // 4)))
            print(dict(outcomes), f"{resident_megabytes(server):.0f} MB", httpx.get(f"{address}/health").json())


if __name__ == "__main__":
    main()
