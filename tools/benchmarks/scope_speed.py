"""ScoPE's training step and generation against the published work pattern, in float32.

python -m tools.benchmarks.scope_speed RUN PROMPTS [--only training generation]

RUN is a run of scope/sentiment-published, at any size. Memory is the peak that a step's tensors reach.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import lit_ctg
from lit_ctg.data.prompts import read_prompts
from lit_ctg.methods.scope.data import ScopeData
from lit_ctg.training.controller import Controller
from lit_ctg.training.stage import quieten
from tools.benchmarks import published_scope
from tools.benchmarks.timing import interleaved, machine, peak_megabytes

PAIRS, CHANGES = 8, 3  # in each row and round


def training(run: Path) -> None:
    module: Any = Controller.load_from_checkpoint(run)
    data, reader = ScopeData(stored=[str(run / "stages/pairs")]), module.reads_with
    data.reads_with = reader
    batch, supplied = data.gather(range(0, len(data.pairs), len(data.pairs) // PAIRS)[:PAIRS]), []
    torch.manual_seed(0)
    for _ in range(module.fitting.rounds):
        places = (torch.rand(batch.ids.shape) * batch.is_open).topk(CHANGES).indices
        before = supplied[-1] if supplied else batch.ids
        supplied.append(before.scatter(1, places, torch.randint(5, 2000, places.shape)).where(batch.is_open, before))
    scorer, classifier, words = module.teacher.load(), module.classifier.load(), module.classifier.tokenizer
    wanted = module.classifier.sides(module.reward.label)[0][0]

    @torch.no_grad()
    def classify(ids: torch.Tensor) -> torch.Tensor:
        inputs = words(reader.tokenizer.batch_decode(ids, skip_special_tokens=True), padding=True, return_tensors="pt")
        return module.fitting.classifier_weight * classifier(**inputs).logits[:, wanted]

    losses = {}

    def step(name: str, loss: Callable[[], torch.Tensor]) -> None:
        found = loss()
        found.backward()
        losses[name] = found.item()
        module.zero_grad()

    inputs = (module.model, scorer, classify, reader.tokenizer.mask_token_id, reader.is_banned, batch, supplied)
    ways = {
        "as published": partial(step, "as published", partial(published_scope.editor_loss, *inputs)),
        "lit_ctg": partial(step, "lit_ctg", lambda: module.weighted_loss(batch, supplied)[0]),
    }
    ways["lit_ctg"]()  # loads the frozen models
    seconds, memory = interleaved(ways, 3), {name: peak_megabytes(way) for name, way in ways.items()}
    print(f"{PAIRS} pairs of {batch.is_real.sum() / PAIRS:.0f} tokens")
    for name in ways:
        print(f"{name}: {seconds[name]:.2f} s, {memory[name]:.0f} MB, loss {losses[name]:.6g}")


def generation(run: Path, path: str, repeats: int, tokens: int) -> None:
    module: Any = lit_ctg.load(run / "checkpoints/last.ckpt", device="cpu", backbone="openai-community/gpt2-large")
    prompts, sampling = [str(prompt.content) for prompt in read_prompts(path)[:10]], {"top_p": 1.0, "top_k": 0}
    models = (module.backbone.load(), module.backbone.tokenizer, module.model, module.reads_with)
    module.warm_up()
    ways = {
        "as published": partial(published_scope.generate, *models, prompts, tokens, 16, 5, do_sample=True, **sampling),
        "lit_ctg": partial(
            module.generate, prompts, max_new_tokens=tokens, min_new_tokens=tokens, rounds=5, **sampling
        ),
    }
    for name, seconds in interleaved(ways, repeats).items():
        print(f"{name}: {seconds:.1f} s for 10 texts of {tokens} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("prompts")
    parser.add_argument("--only", nargs="+", default=["training", "generation"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    quieten()
    print(machine())
    if "training" in args.only:
        training(args.run)
    if "generation" in args.only:
        generation(args.run, args.prompts, args.repeats, args.tokens)


if __name__ == "__main__":
    main()
