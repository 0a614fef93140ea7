"""ScoPE's work as published: whole-vocabulary logits everywhere, one row at a time, and no cache between blocks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def repetition_at(ids: list[int], at: int) -> float:
    return -sum(1 / abs(other - at) for other, token in enumerate(ids) if other != at and token == ids[at])


@torch.no_grad()
def masked_logits(scorer: Any, mask: int, ids: Tensor, is_real: Tensor, places: Tensor) -> Tensor:
    """One masked copy of its row for each of the places [C, 2]."""
    rows, positions = places.T
    each = torch.arange(len(places))
    copies = ids[rows]
    copies[each, positions] = mask
    return scorer(input_ids=copies, attention_mask=is_real[rows]).logits[each, positions, ids[rows, positions]]


def editor_loss(
    editor: Any,
    scorer: Any,
    classify: Callable[[Tensor], Tensor] | None,
    mask: int,
    banned: Tensor,
    batch: Any,
    supplied: Sequence[Tensor],
    repetition: float = 10,
) -> Tensor:
    """`supplied` [B, L] replaces each round's samples, which are still drawn. `classify` gives weighted logits [B]."""
    before, losses = batch.ids, []
    for tokens in supplied:
        chances = editor(input_ids=before, attention_mask=batch.is_real).logits.masked_fill(banned, -1e4).softmax(dim=2)
        torch.multinomial(chances.detach().flatten(0, 1), 1)
        after = tokens.where(batch.is_open, before)
        places = (after != before).nonzero()
        scores = []
        for ids in (before, after) if len(places) else ():
            score = masked_logits(scorer, mask, ids, batch.is_real, places)
            repeats = [repetition_at(ids[row, batch.is_real[row]].tolist(), at) for row, at in places.tolist()]
            scores.append(
                score + repetition * score.new_tensor(repeats) + (classify(ids)[places[:, 0]] if classify else 0)
            )
        gains = (scores[1] - scores[0]).clamp(-10, 10) if scores else 0
        chance = chances.gather(2, after[..., None])[..., 0][after != before]
        losses.append(-(gains * chance.detach() * chance.log()).sum())
        before = after
    return torch.stack(losses).mean() / batch.is_real.sum()


@torch.no_grad()
def generate(
    backbone: Any,
    tokenizer: Any,
    editor: Any,
    reader: Any,
    prompts: list[str],
    tokens: int,
    block: int,
    rounds: int,
    **sampling: Any,
) -> list[str]:
    """The backbone takes all the prompts as one batch, and reads them again for every block."""
    texts = list(prompts)
    tokenizer.pad_token = tokenizer.eos_token
    for written in range(0, tokens, block):
        count = min(block, tokens - written) + 1
        inputs = tokenizer(texts, return_tensors="pt", padding=True, padding_side="left")
        drafts = backbone.generate(
            **inputs, max_new_tokens=count, min_new_tokens=count, pad_token_id=tokenizer.eos_token_id, **sampling
        )
        for row, draft in enumerate(tokenizer.batch_decode(drafts[:, -count:])):
            context, new = (reader.tokenizer.encode(text, add_special_tokens=False) for text in (texts[row], draft))
            ids, own = torch.tensor([reader.wrap(context + new)]), slice(1 + len(context), -2)
            for _ in range(rounds):
                chances = editor(input_ids=ids).logits[0].masked_fill(reader.is_banned, -1e4).softmax(dim=1)
                ids[0, own] = torch.multinomial(chances, 1)[own, 0]
            texts[row] += reader.tokenizer.decode(ids[0, own])
    return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]
