"""The score that a controller is trained to raise."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import SENTIMENT_MODEL
from lit_ctg.generation.rows import Result
from lit_ctg.options import Options
from lit_ctg.scoring.classifier import Classifier


class Reward(Options):
    classifier: str = SENTIMENT_MODEL
    """A Hugging Face text classifier, by name or folder."""
    label: str = "positive"
    """The class to aim at."""
    reads: Literal["text", "whole", "both"] = "whole"
    """What is scored: the new text, the prompt with it, or the mean of the two."""
    output: Literal["log_odds", "logit"] = "log_odds"
    """The label's log-odds, or its raw logit as in the CriticControl paper."""


def score(reward: Reward, classifier: Classifier, results: Sequence[Result]) -> Tensor:
    """[N]."""
    views = ("text", "whole") if reward.reads == "both" else (reward.reads,)
    texts = [getattr(result, view) for view in views for result in results]
    if reward.output == "logit":
        scores = classifier.logits(texts)[:, classifier.sides(reward.label)[0]].logsumexp(dim=1)
    else:
        scores = classifier.log_odds(texts, reward.label)
    if not torch.isfinite(scores).all():
        raise UserError(f"{reward.classifier} gave a reward that is not finite. Try --trainer.precision 32-true.")
    return scores.view(len(views), -1).mean(dim=0)
