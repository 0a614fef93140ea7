"""Several critics together, against Hugging Face's `generate` with no control.

python -m tools.benchmarks.mixed_critics PROMPTS CKPT [CKPT ...] [--control space]
"""

import argparse
from functools import partial

import lit_ctg
from lit_ctg.data.prompts import read_prompts
from lit_ctg.training.stage import quieten
from tools.benchmarks.timing import interleaved, machine

TOKENS = {"max_new_tokens": 25, "min_new_tokens": 25, "top_p": 0.9, "top_k": 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--control", default="space")
    args = parser.parse_args()
    quieten()
    panel = lit_ctg.load(args.checkpoints, device="cpu")
    stock, tokenizer = panel.backbone.load(), panel.backbone.tokenizer
    tokenizer.pad_token = tokenizer.eos_token
    panel.generate("The", args.control)  # a topic's affinities are measured once
    processor = panel.logits_processor(own := panel.backbone.load(), control=args.control)
    print(machine())
    for count in (1, 32):
        prompts = [str(prompt.content) for prompt in read_prompts(args.prompts)[:count]]
        inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
        options = {**inputs, **TOKENS, "do_sample": True, "pad_token_id": tokenizer.eos_token_id}
        ways = {
            "plain": partial(stock.generate, **options),
            "critics": partial(panel.generate, prompts, args.control, **TOKENS),
            "as a logits processor": partial(own.generate, **options, logits_processor=[processor]),
        }
        seconds = interleaved(ways, 3)
        print(
            f"batch {count}:",
            *(f"{name} {time:.2f} s ({time / seconds['plain']:.2f}x);" for name, time in seconds.items()),
        )


if __name__ == "__main__":
    main()
