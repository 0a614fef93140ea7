"""A causal language model as a judge."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.models.hardware import inference, widened
from lit_ctg.models.pretrained import by_length, positions

BATCH_TOKENS = 768  # logits take 4 bytes for each token and vocabulary entry


class Window(NamedTuple):
    owner: int
    ids: list[int]
    scored: int  # how many of its last tokens count


def negative_log_likelihood(judge: LocalBackbone, pairs: Sequence[Sequence[str]]) -> Tensor:
    """[N, 2]: for each (prompt, text), the text's nats given the prompt, and its number of tokens."""
    return window_nats(judge, list(_windows(judge, pairs)), len(pairs))


def window_nats(judge: LocalBackbone, windows: Sequence[Window], owners: int) -> Tensor:
    totals = torch.zeros(owners, 2, dtype=torch.float64)
    for batch in by_length([len(window.ids) for window in windows], BATCH_TOKENS, BATCH_TOKENS):
        chosen = [windows[index] for index in batch]
        # Padded on the left, so that the scored tokens line up and no logits are made for the prompts.
        ids, is_real = judge.pad([window.ids for window in chosen], side="left")
        kept = max(window.scored for window in chosen)
        with inference():
            logits = judge.model(
                input_ids=ids[:, :-1],
                attention_mask=is_real[:, :-1],
                position_ids=positions(is_real[:, :-1]),
                logits_to_keep=kept,
                use_cache=False,
            ).logits[:, -kept:]
            for window, row_logits, row_ids in zip(chosen, logits, ids, strict=True):
                nats = cross_entropy(widened(row_logits[-window.scored :]), row_ids[-window.scored :], reduction="sum")
                totals[window.owner] += totals.new_tensor([float(nats), window.scored])
    return totals


def _windows(judge: LocalBackbone, pairs: Sequence[Sequence[str]]) -> Iterator[Window]:
    """Each new token is scored once. Beyond the context, it sees at least half a context before it."""
    # Tokenised together, as the text may start in the middle of a word. A token with any new character is new.
    encoded = judge.tokenizer([prompt + text for prompt, text in pairs], return_offsets_mapping=True, verbose=False)
    for owner, (prompt, _) in enumerate(pairs):
        ids, offsets = encoded["input_ids"][owner], encoded["offset_mapping"][owner]
        done = next((at for at, (_, end) in enumerate(offsets) if end > len(prompt)), len(ids))
        if done == 0:
            ids, done = [judge.start_id, *ids], 1
        while done < len(ids):
            end = min(len(ids), max(judge.context, done + judge.context // 2))
            yield Window(owner, ids[max(0, end - judge.context) : end], end - done)
            done = end
