"""Which metrics to compute, and with which judges."""

from typing import Any, Literal

from pydantic import field_validator

from lit_ctg.options import Options

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Evaluation(Options):
    metrics: list[str] = ["training_scorer", "perplexity", "dist_2"]
    """The metrics to compute."""
    scorer: str | None = None
    """The classifier that was trained against. Default: the checkpoint's."""
    label: str | None = None
    """The class aimed at. Default: the checkpoint's, or positive."""
    judge: str = "nlptown/bert-base-multilingual-uncased-sentiment"
    """A classifier that no training or tuning used."""
    judge_label: str | None = None
    """That classifier's name for the class, where it differs: `joy`, or `joy, love vs anger`."""
    judges_read: Literal["text", "whole"] = "text"
    """Whether control is judged on the new text alone, or on the prompt with it."""
    perplexity_model: str | None = None
    """The language model that judges fluency. Default: gpt2-large in `evaluate`, the backbone in training."""

    @field_validator("metrics", mode="before")
    @classmethod
    def _split_commas(cls, value: Any) -> Any:
        items = [value] if isinstance(value, str) else value
        return list(dict.fromkeys(name.strip() for item in items for name in str(item).split(",") if name.strip()))

    def with_defaults(self, reward: Any, perplexity_model: str) -> "Evaluation":
        """Fill in what the user left open, from the reward that was trained against."""
        return self.replace(
            scorer=self.scorer or (reward.classifier if reward else SENTIMENT_MODEL),
            label=self.label or (reward.label if reward else "positive"),
            perplexity_model=self.perplexity_model or perplexity_model,
        )
