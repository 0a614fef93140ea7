"""The paper's quality control: a line search along the gradient of the source's embeddings, for many texts at once."""

from collections.abc import Sequence
from itertools import product
from typing import cast

import numpy as np
import torch
from torch import Tensor

from lit_ctg.engine.scheduler import Pipeline
from lit_ctg.methods.lingconv.decoding import Draft, Sentence, aims_and_own, padded
from lit_ctg.methods.lingconv.sentences import SentenceWriter


def errors(module: SentenceWriter, drafts: Sequence[Draft], estimates: Tensor) -> Tensor:
    """J [drafts], by the discriminator."""
    return (estimates - module.scale(module.tensor(np.stack([draft.aim for draft in drafts])))).square().mean(dim=1)


def gradients(module: SentenceWriter, drafts: Sequence[Draft]) -> list[Tensor]:
    """dJ/de by one teacher-forced pass, which equals that through each step, as the choice of a token carries none."""
    with torch.inference_mode(False), torch.enable_grad():
        sources = [draft.embedded.detach().clone().requires_grad_() for draft in drafts]  # type: ignore[union-attr]
        ids, is_real = module.backbone.pad([draft.tokens for draft in drafts])
        aims, own = aims_and_own(module.scale, drafts)
        logits = module.teach(module.model, *padded(sources), ids, is_real, aims, own).logits
        total = errors(module, drafts, module.discriminator.straight_through(logits, ids, is_real)).sum()
        return list(torch.autograd.grad(total, sources))


def search(module: SentenceWriter, sentences: Sequence[Sentence]) -> Pipeline[list[list[Draft]]]:
    """Each sentence's accepted drafts, last first. The trace has their errors."""
    judged: dict[tuple[Sentence, tuple[int, ...]], float] = {}

    def error(draft: Draft) -> float:
        return judged[draft.sentence, tuple(draft.tokens)]

    def write(embedded: list[tuple[Sentence, Tensor]]) -> Pipeline[list[Draft]]:
        drafts = yield from module.decode([module.draft(sentence, embedded=source) for sentence, source in embedded])
        if new := [draft for draft in drafts if (draft.sentence, tuple(draft.tokens)) not in judged]:
            found = errors(module, new, module.discriminator([draft.tokens for draft in new])).tolist()
            judged.update(
                {(draft.sentence, tuple(draft.tokens)): value for draft, value in zip(new, found, strict=True)}
            )
        return drafts

    def accept(draft: Draft, step: float | None, meaning: float | None) -> None:
        accepted[draft.sentence].insert(0, draft)
        draft.sentence.trace.append({"text": draft.text, "error": error(draft), "step": step, "same_meaning": meaning})

    settings, accepted = sentences[0].settings, {sentence: list[Draft]() for sentence in sentences}
    current = yield from write([(sentence, module.embed_source(module.draft(sentence))) for sentence in sentences])
    for draft in current:
        accept(draft, None, None)
    for _ in range(settings.search_rounds):
        if not (current := [draft for draft in current if error(draft) >= settings.good_enough]):
            break
        # All steps are tried at once: most fail.
        starts = list(product(zip(current, gradients(module, current), strict=True), settings.steps))
        trials = yield from write(
            [(draft.sentence, cast(Tensor, draft.embedded) - step * slope) for (draft, slope), step in starts]
        )
        better = {
            trial: step
            for trial, ((draft, _), step) in zip(trials, starts, strict=True)
            if error(trial) < error(draft) and trial.finish_reason == "stop" and trial.text
        }
        moved: dict[Sentence, Draft] = {}
        for (trial, step), meaning in zip(better.items(), module.same_meaning(list(better)), strict=True):
            if meaning >= settings.same_meaning and moved.setdefault(trial.sentence, trial) is trial:
                accept(trial, step, meaning)
        current = list(moved.values())
    return list(accepted.values())
