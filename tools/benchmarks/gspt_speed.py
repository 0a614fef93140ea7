"""GSPT-CVAE's encoder and training step, against plain and as published.

python -m tools.benchmarks.gspt_speed CKPT PAIRS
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("pairs")
    args = parser.parse_args()
    quieten()
    module, data = GSPTCVAE.load_from_checkpoint(args.checkpoint), PairData(path=args.pairs, batch_size=4)
    data.serve(module)
    print(machine())
    encoder(module, data)
    training(module, data)


if __name__ == "__main__":
    main()
