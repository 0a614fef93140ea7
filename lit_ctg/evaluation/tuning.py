"""Choosing a strength within a perplexity budget."""

from typing import NamedTuple

from lit_ctg.evaluation.comparison import Comparison

MIN_DIVERSITY = 0.9  # of the plain model's Dist-2 and length: control bought with repetition does not count
BUDGET = 1.25  # of the plain model's perplexity
GUARDS = ("perplexity", "dist_2", "length")


class Trial(NamedTuple):
    strength: float
    control: float
    ratios: dict[str, float]  # to plain
    is_allowed: bool


def trials(comparison: Comparison, objective: str, budget: float) -> list[Trial]:
    """One for each strength but the baseline's. A failed text, or a figure that is missing, rules a strength out."""
    plain, found = comparison.values[comparison.baseline.name], []
    sign = 1 if comparison.metrics[objective].higher_is_better else -1
    for system in comparison.systems:
        values = comparison.values[system.name]
        control, counts = values[objective].value, system.counts
        if system is comparison.baseline or control is None:
            continue
        ratios = {name: (values[name].value or float("nan")) / (plain[name].value or float("nan")) for name in GUARDS}
        # An empty text is in no metric, so here it counts as one of no words.
        ratios["length"] *= (counts["texts"] - counts["empty"]) / max(
            1, counts["texts"] - comparison.baseline.counts["empty"]
        )
        is_diverse = ratios["dist_2"] >= MIN_DIVERSITY and ratios["length"] >= MIN_DIVERSITY
        is_allowed = ratios["perplexity"] <= budget and is_diverse and not counts["failed"]
        found.append(Trial(system.strength or 0, sign * control, ratios, is_allowed))
    return found


def strongest(candidates: list[Trial]) -> Trial | None:
    """The allowed trial with the most control and, among equals, the highest strength."""
    allowed = [trial for trial in candidates if trial.is_allowed]
    return max(allowed, key=lambda trial: (trial.control, abs(trial.strength)), default=None)
