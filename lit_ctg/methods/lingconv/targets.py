"""From what the user asks for to 40 possible values."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from lit_ctg.methods.lingconv.attributes import ATTRIBUTES, COUNT, NAMES, from_lengths, index
from lit_ctg.methods.lingconv.extractor import Vectors
from lit_ctg.methods.lingconv.scale import Scale
from lit_ctg.methods.lingconv.settings import ParaphraseSettings

IS_COUNT, IS_RATIO = (np.array([attribute.kind == kind for attribute in ATTRIBUTES]) for kind in ("count", "ratio"))
LEAST = {
    "words": 1,
    "sentences": 1,
    "parsed_sentences": 1,
    "characters": 1,
    "words_per_sentence": 1,
    "readability": -np.inf,
}
AT_MOST = [  # in the order in which they are enforced
    (index(smaller), index(larger))
    for smaller, larger in (
        ("sophisticated_words", "words"),
        ("lexical_words", "words"),
        ("unique_sophisticated_words", "sophisticated_words"),
        ("unique_lexical_words", "lexical_words"),
        ("sophisticated_lexical_words", "sophisticated_words"),
        ("sophisticated_lexical_words", "lexical_words"),
        ("unique_sophisticated_lexical_words", "unique_sophisticated_words"),
        ("unique_sophisticated_lexical_words", "unique_lexical_words"),
        ("unique_sophisticated_lexical_words", "sophisticated_lexical_words"),
        ("complex_t_units", "t_units"),
    )
]
# A level multiplies these, or divides by them.
SIMPLER = {"words": 0.75, "characters": 0.7, "sophisticated_words": 0.65}


class Target(NamedTuple):
    values: Vectors
    corrections: list[str]


def limits(bounds: Vectors) -> tuple[Vectors, Vectors]:
    """Bounds [2, 40], within what each kind of attribute can be."""
    low = np.maximum(np.where(IS_COUNT, np.floor(bounds[0]), bounds[0]), [LEAST.get(name, 0) for name in NAMES])
    high = np.where(IS_COUNT, np.ceil(bounds[1]), np.where(IS_RATIO, np.minimum(bounds[1], 1), bounds[1]))
    return low, np.maximum(low, high)


def correct(asked: Vectors, bounds: Vectors, given: Collection[int] = range(COUNT)) -> Target:
    """The nearest possible values. Clipping, rounding and recomputing an imputed value are part of imputing it."""
    values, corrections = asked.copy(), []

    def change(at: int, value: float, reason: str, is_news: bool = True) -> None:
        if is_news and abs(value - values[at]) > 1e-9:
            corrections.append(f"{NAMES[at]}: {values[at]:.4g} became {value:.4g}, {reason}.")
        values[at] = value

    for at, (low, high) in enumerate(zip(*limits(bounds), strict=True)):
        change(at, np.clip(values[at], low, high), f"as the model knows only {low:.4g} to {high:.4g}", at in given)
        change(at, round(values[at]) if IS_COUNT[at] else values[at], "as it is a count", at in given)
    needed = {at: values[at] for at in given}
    for smaller, larger in reversed(AT_MOST):
        if smaller in needed and larger not in given:
            needed[larger] = max(needed[smaller], needed.get(larger, 0))
            change(larger, max(values[larger], needed[larger]), f"to make room for {NAMES[smaller]}")
    for smaller, larger in AT_MOST:
        change(smaller, min(values[smaller], values[larger]), f"as it cannot exceed {NAMES[larger]}")
    sentences, characters, per_sentence = (
        values[index(name)] for name in ("sentences", "characters", "words_per_sentence")
    )
    for name, value in from_lengths(sentences, characters, per_sentence * sentences).items():
        values[index(name)] = values[index(name)] if index(name) in given else value
    return Target(values, corrections)


def stepped(values: Vectors, epsilon: float, scale: Scale) -> Vectors:
    moved = values + epsilon * scale.array("per_sentence")
    return np.where(IS_COUNT, moved.round(), moved)


def target_for(
    source: Vectors, reference: Vectors | None, settings: ParaphraseSettings, scale: Scale, drawn: int
) -> Target:
    """`drawn` is the sentence of the bank to aim at, where the user gave no aim."""
    bounds = scale.array("bounds")
    bounds = np.stack([np.minimum(bounds[0], source), np.maximum(bounds[1], source)])
    if reference is not None:
        return Target(reference, [])
    if settings.targets:
        return correct(scale.impute(settings.given, settings.imputation, source), bounds, settings.given)
    if settings.level:
        power = 1 if settings.level == "simpler" else -1
        moved = {index(name): source[index(name)] * factor**power for name, factor in SIMPLER.items()}
        return Target(correct(scale.impute(moved, "source", source), bounds, ()).values, [])
    if settings.epsilon is not None:
        return correct(stepped(source, settings.epsilon, scale), bounds)
    return Target(scale.array("bank")[drawn], [])
