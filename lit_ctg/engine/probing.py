"""Choosing how to run a model. An architecture that is not known is checked against stock `generate`, once."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import torch
import transformers
from torch import Tensor

from lit_ctg.engine.batches import CausalBatch, Seq2SeqBatch
from lit_ctg.engine.padded import PaddedRunner
from lit_ctg.engine.paged import PagedRunner
from lit_ctg.engine.requests import Batch, Request
from lit_ctg.engine.runner import AT_ONCE, Runner
from lit_ctg.errors import UserError
from lit_ctg.files import cache_entry, digest, digest_files, write_text
from lit_ctg.generation.settings import Settings
from lit_ctg.models.abilities import attention_windows
from lit_ctg.models.frozen import ATTENTION
from lit_ctg.models.hardware import inference, widened
from lit_ctg.models.language import LanguageModel

Batching = Literal["paged", "padded", "recurrent", "alone"]  # fastest first. Some models take no padding at all
KNOWN = ("gpt2", "llama", "t5")
TEXT, LENGTHS, STEPS = "The old hotel by the sea was closed for the winter, so we drove on.", (11, 4), 5


def runner_for(
    backbone: LanguageModel, batching: Batching | None = None, batch: Callable[[], Batch] | None = None
) -> Runner:
    batching = batching or ("padded" if batch else batching_of(backbone))
    if batching == "paged":
        return PagedRunner(backbone.model)
    is_seq2seq = backbone.config.is_encoder_decoder
    stock = partial(Seq2SeqBatch, backbone) if is_seq2seq else partial(CausalBatch, backbone, batching != "padded")
    return PaddedRunner(batch or stock, backbone.placement.device, is_alone=batching == "alone")


def batching_of(backbone: LanguageModel) -> Batching:
    """The fastest way to run this model that gives stock's scores."""
    config = backbone.model.config
    can_page = config.get_text_config()._attn_implementation == ATTENTION and attention_windows(config)
    ways = get_args(Batching)[not can_page :]
    if config.model_type in KNOWN:
        return ways[0]
    code = digest_files(sorted(Path(__file__).parent.glob("*.py")))
    key = digest(backbone.config.to_json_string(), backbone.placement, transformers.__version__, code)
    with cache_entry(f"{key}.batching") as path:
        if not path.exists():
            with inference():
                write_text(path, _probe(backbone, ways))
        return path.read_text()  # type: ignore[return-value]


def _probe(backbone: LanguageModel, ways: tuple[Batching, ...]) -> Batching:
    prompts = [backbone.tokenizer.encode(TEXT)[:size] for size in LENGTHS]
    stock = [_stock(backbone, prompt) for prompt in prompts]
    for batching in ways:
        with suppress(RuntimeError, TypeError, ValueError, LookupError, AttributeError):
            # Two runners take turns, as in a server, which shows up any state that the model keeps for itself.
            runners, expected = [runner_for(backbone, batching) for _ in range(2)], {}
            for runner, at in ((0, 0), (0, 1), (1, 1)):
                runners[runner].add(request := Request(backbone, prompts[at], Settings(max_new_tokens=STEPS)))
                expected[request] = stock[at]
            errors: dict[Request, list[Tensor]] = {request: [] for request in expected}
            for step in range(STEPS):
                for reading in filter(None, (runner.run(AT_ONCE) for runner in runners)):
                    for request, ours in zip(reading.requests, reading.logits, strict=True):
                        tokens, theirs = expected[request]
                        errors[request].append((ours - theirs[step]).std() / theirs[step].std())
                        request.tokens.append(tokens[step])
            # The median step, since in few bits a near tie may send one token to another expert.
            limit = 0.1 if backbone.placement.is_coarse else 1e-3
            if all(torch.stack(own).median() < limit for own in errors.values()):
                return batching
    raise UserError(
        f"{backbone.name} is a {backbone.config.model_type}, which lit_ctg cannot run as transformers does. "
        "Name a model of another kind."
    )


def _stock(backbone: LanguageModel, prompt: list[int]) -> tuple[list[int], Tensor]:
    """Greedy tokens, and the raw logits [T, V] before each."""
    ids = torch.tensor([prompt], device=backbone.model.device)
    output = backbone.model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        num_beams=1,
        min_new_tokens=STEPS,
        max_new_tokens=STEPS,
        output_logits=True,
        return_dict_in_generate=True,
        disable_compile=True,
    )
    return output.sequences[0, -STEPS:].tolist(), widened(torch.cat(output.logits))
