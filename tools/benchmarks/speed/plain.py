"""Hugging Face `generate` with no control, as a function and as a script. It imports nothing of lit_ctg.

python -m tools.benchmarks.speed.plain MODEL DTYPE JOB.json
"""

import json
import sys
from pathlib import Path
from typing import Any

import transformers


class Plain:
    def __init__(self, name: str, dtype: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.is_causal = not transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
        kind = transformers.AutoModelForCausalLM if self.is_causal else transformers.AutoModelForSeq2SeqLM
        self.model = kind.from_pretrained(name, dtype=dtype)

    def generate(self, prompts: list[str], batch_size: int = 64, **options: Any) -> list[list[int]]:
        """Each row's new tokens, with its padding. The prompts are grouped by length, as a careful user would."""
        ordered, written = sorted(self.tokenizer(prompts)["input_ids"], key=len), []
        for at in range(0, len(ordered), batch_size):
            batch = {"input_ids": ordered[at : at + batch_size]}
            inputs = self.tokenizer.pad(batch, padding_side="left" if self.is_causal else "right", return_tensors="pt")
            width = inputs["input_ids"].shape[1]
            # A paraphrase is as long as its source.
            how = {"do_sample": True} if self.is_causal else {"min_new_tokens": width, "max_new_tokens": width}
            output = self.model.generate(**inputs, **how, **options, pad_token_id=self.tokenizer.pad_token_id)
            written += output[:, width if self.is_causal else 1 :].tolist()
        self.tokenizer.batch_decode(written)
        return written


if __name__ == "__main__":
    Plain(*sys.argv[1:3]).generate(**json.loads(Path(sys.argv[3]).read_bytes()))
