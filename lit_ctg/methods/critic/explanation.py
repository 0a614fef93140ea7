"""What a critic has learnt: the words that it favours, and a text's value token by token."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lit_ctg.engine.runner import hidden_of, side_by_side
from lit_ctg.errors import UserError
from lit_ctg.generation.generator import generate_rows
from lit_ctg.generation.prompts import Messages, Prompt, check_unicode
from lit_ctg.methods.critic.decoding import Booster, CriticSteering
from lit_ctg.methods.critic.guide import Guide
from lit_ctg.methods.critic.rollouts import invent_prompts
from lit_ctg.methods.critic.settings import CriticSettings
from lit_ctg.models.hardware import inference

TEXTS, TOKENS = 64, 12  # the sample of plain text in which boosts are averaged
FEWEST_CHANCES = 5


class Scored(NamedTuple):
    text: str
    score: float


class _Tally:
    """Stands in for a Booster. It adds up each token's boosts, and leaves the text unsteered."""

    def __init__(self, booster: Booster, totals: Tensor, counts: Tensor) -> None:
        self.booster, self.totals, self.counts = booster, totals, counts

    def __getattr__(self, name: str) -> Any:
        return getattr(self.booster, name)

    def boosts(self, logits: Tensor, candidates: Tensor, *given: Any) -> Tensor:
        found, tokens = self.booster.boosts(logits, candidates, *given), candidates.flatten().cpu()
        self.totals.index_add_(0, tokens, found.flatten().cpu().double())
        self.counts += tokens.bincount(minlength=len(self.counts))
        return torch.zeros_like(found)


def word_boosts(module: Guide[CriticSettings], control: str | None) -> list[Scored]:
    backbone = module.backbone
    totals, counts = torch.zeros(2, len(backbone.embeddings), dtype=torch.float64)
    prompts = invent_prompts(backbone, [Prompt(at, "", control) for at in range(TEXTS)], module.generation)
    rows = module.rows(prompts, strength=1, num_samples=1, max_new_tokens=TOKENS, truncate=True)
    if not module.generation.candidate_count:
        raise UserError("This checkpoint has no candidates, and so boosts no word. Set --candidates above 0.")
    tallies: Any = [_Tally(booster, totals, counts) for booster in module.boosters(module.generation, backbone)]
    steering = CriticSteering(module.view, tallies)
    for row in rows:
        row.steering = steering
    generate_rows(rows)
    tokens = (counts >= FEWEST_CHANCES).nonzero()[:, 0].tolist()
    pieces = backbone.token_texts(tokens)
    means = (totals / counts * module.generation.strength_unit)[tokens].tolist()
    words = [Scored(piece[1:], mean) for piece, mean in zip(pieces, means, strict=True) if _is_word(piece)]
    return sorted(words, key=lambda word: -word.score)


def _is_word(piece: str) -> bool:
    return piece.startswith(" ") and piece[1:].isalpha()


def token_values(
    module: Guide[CriticSettings],
    booster: Booster,
    text: str,
    prompt: str | Messages,
    control: str | None,
    truncate: bool,
) -> list[Scored]:
    backbone, view = module.backbone, module.view
    check_unicode(text)
    encoded = backbone.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    if not (new := encoded["input_ids"]):
        return []
    row = module.rows([prompt], control, strength=1, num_samples=1, max_new_tokens=len(new), truncate=truncate)[0]
    ids = torch.tensor([row.prompt_ids + new], device=backbone.placement.device)
    with inference():
        output = backbone.model.base_model(input_ids=ids, output_hidden_states=list(view.layers), use_cache=False)
        states = side_by_side(hidden_of(output, view.layers, view.prompt_window + len(new)), view.layers)
        affinity = None
        if booster.affinities:
            affinity = pad(booster.affinities(str(control))[new], (states.shape[1] - len(new), 0))[None]
        values = booster.critic(states, affinity=affinity).value[0, -len(new) :].sigmoid().tolist()
    # The tokens of one character share its end, and the last of them speaks for it.
    by_end = dict(zip([*(end for _, end in encoded["offset_mapping"][:-1]), len(text)], values, strict=True))
    return [Scored(text[start:end], by_end[end]) for start, end in zip([0, *by_end], by_end, strict=False)]
