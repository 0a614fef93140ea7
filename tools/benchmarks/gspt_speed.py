"""GSPT-CVAE's encoder, training step and generation, against plain and as published.

python -m tools.benchmarks.gspt_speed CKPT PAIRS [--tokens 128]
"""

import argparse
from functools import partial
from typing import Any

import torch

from lit_ctg.baselines.fine_tuned import FineTuned
from lit_ctg.data.pairs import PairData
from lit_ctg.methods.gspt_cvae.module import GSPTCVAE
from lit_ctg.training.stage import quieten
from tools.benchmarks import published_gspt
from tools.benchmarks.timing import interleaved, machine, peak_megabytes, show

SAMPLING = {"temperature": 0.95, "top_k": 100, "top_p": 0.95}


@torch.no_grad()
def encoder(module: Any, data: PairData) -> None:
    ids, latent = [token for row in range(100) for token in data.pair(row).text], module.latent

    def dense(length: int) -> torch.Tensor:
        features = module.table[ids[:length]] / latent.scale
        return published_gspt.encode(latent.encoder, features, float(latent.threshold), latent.network.widest)

    ways = {"as published": dense, "lit_ctg": lambda length: latent.encode(module.table, [ids[:length]])}
    show("Graph and encoder, 1,024 tokens", interleaved({name: partial(way, 1024) for name, way in ways.items()}, 15))
    for name, way in ways.items():
        print(name, *(f"{length}: {peak_megabytes(partial(way, length)):.0f} MB" for length in (1024, 2048, 4096)))


def training(module: Any, data: PairData) -> None:
    """In bfloat16, with clipping and the optimiser's step."""
    module.cycle, pairs = 1, next(iter(data.train_dataloader()))

    def stepping(trained: Any) -> Any:
        trained.train().log = trained.log_dict = lambda *_, **__: None
        optimizer = torch.optim.AdamW(
            [weight for weight in trained.parameters() if weight.requires_grad], 0, fused=True
        )

        def step() -> None:
            with torch.autocast("cpu", torch.bfloat16):
                loss = trained.training_step(pairs, 0)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained.parameters(), 5)
            optimizer.step()
            optimizer.zero_grad()

        return step

    show(
        "A training step",
        interleaved({"plain": stepping(FineTuned(module.backbone.name)), "lit_ctg": stepping(module)}, 5),
    )
    module.eval()


def generation(module: Any, data: PairData, tokens: int) -> None:
    """In float32."""
    prompts = [str(prompt.content) for prompt in data.prompts("test")[:16]]
    stock, tokenizer = module.backbone.load(), module.backbone.tokenizer
    tokenizer.pad_token, options = tokenizer.eos_token, SAMPLING | {"max_new_tokens": tokens, "min_new_tokens": tokens}
    module.warm_up()
    for count in (1, 16):
        inputs = tokenizer(prompts[:count], return_tensors="pt", padding=True, padding_side="left")
        ways = {
            "plain": partial(stock.generate, **inputs, **options, do_sample=True, pad_token_id=tokenizer.eos_token_id),
            "lit_ctg": partial(module.generate, prompts[:count], **options),
        }
        if count == 1:
            ways["as published"] = partial(published_gspt.generate, module, prompts[0], tokens, **SAMPLING)
        show(f"Batch {count}, {tokens} tokens", interleaved(ways, 3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("pairs")
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    quieten()
    module, data = GSPTCVAE.open(args.checkpoint, "cpu"), PairData(path=args.pairs, batch_size=4)
    data.serve(module)
    print(machine())
    encoder(module, data)
    generation(module, data, args.tokens)
    training(module, data)


if __name__ == "__main__":
    main()
