"""LingConv's quality control and imputation as published: one text at a time, and gradients through every step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot
from transformers.modeling_outputs import BaseModelOutput

from lit_ctg.methods.lingconv.english import untokenised


def decode(module: Any, source: Tensor, aim: Tensor, own: Tensor, limit: int) -> tuple[list[int], Tensor]:
    """Greedy tokens and their logits, from a source's embeddings [P, D]."""
    model, cache, tokens, logits = module.model, None, [module.model.config.decoder_start_token_id], []
    encoded = BaseModelOutput(last_hidden_state=model.get_encoder()(inputs_embeds=source[None]).last_hidden_state)
    while len(logits) < limit and not (logits and tokens[-1] == module.end):
        written = module.injector.counts[tokens].sum(dim=0)[None, None]
        embedded = module.table[tokens[-1:]][None] + module.injector(
            aim[None], own[None], written, len(logits), module.scale
        )
        output = model(encoder_outputs=encoded, decoder_inputs_embeds=embedded, cache=cache, use_cache=True)
        cache = output.cache
        logits.append(output.logits[0, -1])
        tokens.append(int(logits[-1].argmax()))
    return tokens[1:], torch.stack(logits)


def error(module: Any, tokens: list[int], logits: Tensor, aim: Tensor) -> Tensor:
    chances = logits.softmax(dim=1)
    embedded = (
        one_hot(torch.tensor(tokens), logits.shape[1]) + chances - chances.detach()
    ) @ module.discriminator.table
    estimate = module.discriminator.read(embedded[None], torch.ones(1, len(tokens), dtype=torch.bool))[0]
    return (estimate - module.scale(aim)).square().mean()


def quality_control(module: Any, text: str, reference: str, settings: Any) -> list[tuple[str, float | None]]:
    """Each accepted text, with the step that led to it."""
    ids, (own, aim) = module.backbone.plain_ids([text])[0], module.tensor(module.extractor.vectors([text, reference]))
    source, trace, taken = module.table[module.opening(ids)], [], None

    def spelled(tokens: list[int]) -> str:
        found = module.backbone.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return untokenised(found.rstrip("\ufffd"))

    while True:
        source = source.detach().requires_grad_()
        tokens, logits = decode(module, source, aim, own, settings.max_new_tokens)
        loss = error(module, tokens, logits, aim)
        trace.append((spelled(tokens), taken))
        if loss < settings.good_enough or len(trace) > settings.search_rounds:
            return trace
        (slope,) = torch.autograd.grad(loss, source)
        with torch.no_grad():
            for taken in settings.steps:
                trial, logits = decode(module, source - taken * slope, aim, own, settings.max_new_tokens)
                is_better = error(module, trial, logits, aim) < loss and trial != tokens
                is_same = module.semantic.log_odds([ids], [trial[:-1]]).sigmoid() >= settings.same_meaning
                if is_better and is_same and trial[-1] == module.end and spelled(trial):
                    source = source - taken * slope
                    break
            else:
                return trace


def chained(bank: Any, known: dict[int, float], ridge: float, sweeps: int, random: np.random.Generator) -> Any:
    """Ridge regressions of each missing attribute on the others, in turn."""
    row = bank.mean(axis=0)
    row[list(known)] = list(known.values())
    fitted = {}
    for at in set(range(len(row))) - set(known):
        others = np.delete(bank, at, axis=1)
        fitted[at] = np.linalg.solve(others.T @ others + ridge * np.eye(len(row) - 1), others.T @ bank[:, at])
    for _ in range(sweeps):
        for at in random.permutation(list(fitted)):
            row[at] = np.delete(row, at) @ fitted[at]
    return row
