"""The slow imports, made once by the server that test processes are forked from."""

import gc
from importlib import import_module

MODELS = ("gpt2", "bert", "roberta", "t5", "llama")
for name in (
    "peft",
    "spacy",
    "optuna",
    *(f"transformers.models.{m}.modeling_{m}" for m in MODELS),
):
    import_module(name)
import_module("lit_ctg.methods.lingconv.extractor").common_lemmas()
import_module("lit_ctg.methods.gspt_cvae.networks").geometric("nn")
gc.freeze()
