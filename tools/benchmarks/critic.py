"""CriticControl's speed against the published work pattern, on a CPU in float32.

python -m tools.benchmarks.critic CKPT PROMPTS CORPUS [--only exact training batches]
"""

import argparse
import tempfile
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch

import lit_ctg
from lit_ctg.data.prompts import read_prompts
from lit_ctg.methods.critic.module import CriticControl
from lit_ctg.methods.critic.settings import CriticSettings
from lit_ctg.scoring.classifier import Classifier
from lit_ctg.training.recipe import Recipe
from lit_ctg.training.run import fit
from lit_ctg.training.stage import quieten
from tools.benchmarks import published_critic
from tools.benchmarks.timing import interleaved, machine


def exact(controller: Any, prompts: list[str]) -> None:
    paper = Recipe.read(["critic/sentiment-published"]).stages[-1]["model"]["init_args"]["generation"]
    torch.manual_seed(0)
    settings = CriticSettings(**paper, temperature=0, min_new_tokens=25)
    module: Any = CriticControl(controller.backbone.name, critic="linear", generation=settings).eval()
    stock, rows = module.backbone.load(), module.rows(prompts[:16])
    list(module.write(rows))
    turn, alone = cycle(rows), cycle(prompts)

    def published() -> None:
        row = next(turn)
        if published_critic.decode_greedily(stock, module.critic.head, row.prompt_ids, 25) != row.tokens:
            raise SystemExit(f"The two loops differ on: {row.prompt.content}")

    ways = {
        "published": published,
        "one": lambda: module.generate(next(alone)),
        "all": partial(module.generate, prompts[:16]),
    }
    seconds = interleaved(ways, repeats=3)
    slow, one, each = seconds["published"], seconds["one"], seconds["all"] / 16
    print(
        f"As published {slow:.2f} s a text; `exact`, with the same tokens, {one:.2f} s at batch 1 ({slow / one:.0f}×)"
    )
    print(f"and {each:.3f} s a text at batch 16 ({slow / each:.0f}×).", flush=True)


def training(controller: Any, corpus: str, count: int = 512, timed: int = 16) -> None:
    """Ours is a whole `fit`, loading included. The published loop is timed on a few rollouts and scaled up."""
    backbone, classifier = controller.backbone, Classifier(controller.reward.classifier)
    model, reference, scorer = backbone.load().requires_grad_(False), backbone.load(), classifier.load()
    head = torch.nn.Linear(model.config.hidden_size, 1)
    optimizer = torch.optim.Adam(head.parameters(), 1.41e-5)
    openings = (" ".join(str(prompt.content).split()[:24]) for prompt in read_prompts(corpus, split="test")[:99])
    prompts = [ids[:28] for ids in map(backbone.tokenizer.encode, openings) if len(ids) >= 28][:timed]

    def reward(batch: torch.Tensor) -> torch.Tensor:
        texts = backbone.tokenizer.batch_decode(batch)
        return scorer(**classifier.tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 1]

    def ours() -> None:
        with tempfile.TemporaryDirectory() as folder:
            options = {
                "data.path": corpus,
                "data.prompts": str(count),
                "trainer.default_root_dir": str(Path(folder, "run")),
            }
            quiet = {"trainer.enable_progress_bar": "false", "trainer.limit_val_batches": "0"}
            same = {"model.backbone": backbone.name, "trainer.precision": "32-true", "trainer.accelerator": "cpu"}
            fit(Recipe.read(["critic/sentiment-published"], options | quiet | same))

    published = partial(published_critic.train_iteration, model, reference, head, optimizer, reward, prompts, 25)
    seconds = interleaved({"published": published, "ours": ours}, repeats=3)
    slow = seconds["published"] * count / len(prompts)
    print(f"Training on {count} rollouts: as published {slow:.0f} s (extrapolated from {len(prompts)}),")
    print(f"ours {seconds['ours']:.1f} s ({slow / seconds['ours']:.1f}×).")


def batches(controller: Any, prompts: list[str]) -> None:
    """How often rounding makes a text depend on its batch."""
    for dtype in ("float32", "bfloat16"):
        controller.place("cpu", dtype)
        large, small = (controller.generate(prompts[:200], batch_size=size) for size in (64, 13))
        changed = sum(one.text != other.text for one, other in zip(large, small, strict=True))
        print(f"{dtype}: {changed} of {len(large)} texts differ between batches of 64 and of 13.", flush=True)
    controller.place("cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("prompts", help="A file of prompts.")
    parser.add_argument("corpus", help="Texts of 30 words or more, for training.")
    parser.add_argument("--only", nargs="+", default=["exact", "training", "batches"])
    args = parser.parse_args()
    quieten()
    controller = lit_ctg.load(args.checkpoint, device="cpu")
    prompts = [str(prompt.content) for prompt in read_prompts(args.prompts)]
    print(machine())
    for name, benchmark, inputs in (
        ("exact", exact, prompts),
        ("training", training, args.corpus),
        ("batches", batches, prompts),
    ):
        if name in args.only:
            benchmark(controller, inputs)


if __name__ == "__main__":
    main()
