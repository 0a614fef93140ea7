"""What a controller steers to, and which metrics can judge that."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import HEADLINE, SENTIMENT_MODEL, Evaluation
from lit_ctg.scoring.rewards import Reward

log = logging.getLogger(__name__)
SENTIMENTS = {"positive": "positive", "pos": "positive", "negative": "negative", "neg": "negative"}
USUAL = Evaluation()


class Aim(NamedTuple):
    steers_to: str | None = None
    judge: str | None = None  # the held-out metric that fits it
    label: str | None = None  # for a sentiment


POSITIVE = Aim("positive sentiment", "held_out_judge", "positive")


def aim_of(reward: Reward | None, label: str | None) -> Aim:
    """By a reward's first part or, with no reward, by the label of the texts that were learnt from."""
    if reward and reward.takes_control:
        return Aim("a topic", "nearest_topic")
    if reward and reward.kind != "classifier":
        return Aim({"words": "a word list", "function": reward.function}.get(reward.kind, f'"{reward.description}"'))
    name, is_avoided = (reward.label, reward.weight < 0) if reward else (label, False)
    key = (name or "").casefold()
    if key in SENTIMENTS:
        side = "positive" if (SENTIMENTS[key] == "positive") != is_avoided else "negative"
        return Aim(f"{side} sentiment", "held_out_judge", side)
    if "toxic" in key and is_avoided != key.startswith(("no", "un")):
        return Aim("non-toxic text", "held_out_toxicity")
    return Aim(name and f"{'anything but ' * is_avoided}the class {name}")


def fitted(options: Evaluation, aims: Sequence[Aim], rewards: Sequence[Reward], fluency: str) -> Evaluation:
    """Fill in what the user left open. A judge that does not fit is no default, and is refused if asked for."""
    judges = list(dict.fromkeys(aim.judge for aim in aims if aim.judge))
    sentiment = next((aim.label for aim in aims if aim.label), None)
    one_class = next((reward for reward in rewards[:1] if reward.is_one_class), None)
    label = options.label or (one_class.label if one_class else sentiment)
    is_sentiment = bool(sentiment) or (options.label or "").casefold() in SENTIMENTS
    scorer = options.scorer or (one_class.classifier if one_class else None)
    scorer = scorer or (SENTIMENT_MODEL if is_sentiment and not rewards else None)
    fits = {
        "training_scorer": bool(scorer or rewards),
        "held_out_judge": is_sentiment or bool(options.judge_label) or options.judge != USUAL.judge,
    }
    steers_to = " and ".join(dict.fromkeys(aim.steers_to for aim in aims if aim.steers_to)) or "nothing that has a name"
    other = next(iter(judges), "another metric")
    remedies = {
        "training_scorer": "Name a classifier with --scorer and --label, or choose another metric.",
        "held_out_judge": f"Name a classifier with --judge and --judge_label, or choose {other}.",
    }
    metrics = options.metrics
    if metrics == HEADLINE:
        metrics = [name for name in dict.fromkeys([*judges, *HEADLINE]) if fits.get(name, True)]
        if not (judges or fits["held_out_judge"]):
            log.warning("No held-out judge is known for %s. %s", steers_to, remedies["held_out_judge"])
    elif metrics == USUAL.metrics:
        metrics = [name for name in metrics if fits.get(name, True)]
    for name in (name for name in metrics if not fits.get(name, True)):
        raise UserError(f"The default {name} judges sentiment, and this steers to {steers_to}. {remedies[name]}")
    return options.replace(
        metrics=metrics,
        scorer=scorer,
        label=label or "positive",
        judge_label=options.judge_label or (sentiment if options.judge == USUAL.judge and not options.label else None),
        perplexity_model=options.perplexity_model or fluency,
    )
