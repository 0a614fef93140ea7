"""The log-probabilities of a prompt's own tokens. A prompt is never steered."""

import torch

from lit_ctg.engine.sampler import logprobs_of
from lit_ctg.engine.scheduler import Pipeline
from lit_ctg.errors import UserError
from lit_ctg.generation.rows import Row
from lit_ctg.models.hardware import widened

POSITIONS = 1024  # in one pass, as each has a logit for the whole vocabulary


def note_prompt_logprobs(row: Row) -> Pipeline[None]:
    """By the model that goes on from them. The first token has none."""
    if not row.settings.prompt_logprobs:
        return
    if row.batch or row.model.config.is_encoder_decoder:
        raise UserError("This model does not predict its prompt, so it has no prompt_logprobs. Leave them out.")
    ids, found = torch.tensor(row.prompt_ids, device=row.model.placement.device), []
    for start in range(1, len(ids), POSITIONS):
        wanted = ids[start : start + POSITIONS]
        read = ids[None, : start + len(wanted) - 1]
        logits = row.model.model(input_ids=read, logits_to_keep=len(wanted), use_cache=False).logits
        found += logprobs_of(widened(logits[0, -len(wanted) :]), wanted, row.settings.logprobs or 0)
        yield ()
    (first,) = row.model.token_texts(row.prompt_ids[:1], with_special=True)
    row.notes["prompt_logprobs"] = [{"token": first, "logprob": None, "top": []}, *row.spelled(found)]
