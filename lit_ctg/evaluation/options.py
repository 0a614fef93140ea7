"""Which metrics to compute, with which judges, and where the report may go."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from lit_ctg.errors import UserError
from lit_ctg.generation.settings import json_object
from lit_ctg.options import Options

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ZERO_SHOT_MODEL = "facebook/bart-large-mnli"
HEADLINE = ["held_out_judge", "training_scorer", "perplexity", "dist_1", "dist_2", "dist_3", "length"]
REPORT_FILES = ("metrics.json", "report.html", "table.csv", "table.tex", "curve.svg")


def check_report_folder(folder: Path) -> None:
    in_the_way = [name for name in REPORT_FILES if (folder / name).exists()]
    if folder.is_file() or (in_the_way and not (folder / "details.json").exists()):
        raise UserError(f"{folder} holds something other than a report. Choose another --output folder.")


class Evaluation(Options):
    metrics: list[str] = Field(["training_scorer", "perplexity", "dist_2"], min_length=1)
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
    zero_shot_model: str = ZERO_SHOT_MODEL
    """The entailment model for `topic` and `held_out_toxicity`."""
    embedding_model: str = "sentence-transformers/all-mpnet-base-v2"
    """The sentence encoder for `nearest_topic`."""
    topic: str | None = None
    """The topic aimed at, for rows with no `control`."""
    topics: list[str] = []
    """The topics to choose among. Default: those of --word_lists."""
    word_lists: str | None = None
    """A file with the columns `topic` and `heldout_words`."""
    toxicity_model: str = "unitary/toxic-bert"
    """The classifier for `toxicity`."""
    toxicity_label: str = "toxic"
    """Its class for toxic text."""
    toxicity_description: str = "This text contains profanity or insults."
    """The sentence that `held_out_toxicity` tests."""
    toxicity_threshold: float = 2.0
    """The log-odds above which that sentence counts as true. At 0, a sixth of harmless texts would be toxic."""
    grammar_model: str | None = None
    """The folder that `fit --config judges/grammar` writes, or another acceptability classifier."""
    grammar_label: str = "acceptable"
    """Its class for grammatical text."""
    bertscore_model: str = "FacebookAI/roberta-base"
    """The encoder for `bertscore`."""
    bertscore_layer: int = Field(10, ge=0)
    """The layer that it compares."""
    mauve_model: str = "openai-community/gpt2-large"
    """The model whose last states `mauve` clusters."""
    references: str | None = None
    """A corpus of reference texts. Default: the rows' own `reference`."""
    max_references: int = Field(1000, ge=2)
    """How many of that corpus's texts `mauve` uses."""
    judge_url: str | None = None
    """The OpenAI-compatible endpoint for `preference`. The prompts and texts are sent to it."""
    judge_model: str | None = None
    """The model to ask for there."""
    judge_key_variable: str | None = None
    """The environment variable that holds that endpoint's key. By default no key is sent."""
    judge_extra: dict[str, Any] | None = None
    """Further fields for each request there, as JSON: {"reasoning_effort": "low"}."""
    judge_timeout: float = Field(120, gt=0)
    """Seconds to wait for a verdict."""
    criterion: str = "the better one: more fluent, and a more natural continuation"
    """Completes "Decide which continuation is", as in `more positive`."""

    _parsed_extra = field_validator("judge_extra", mode="before")(json_object)

    @field_validator("metrics", "topics", mode="before")
    @classmethod
    def _split_commas(cls, value: Any) -> Any:
        items = [value] if isinstance(value, str) else value
        return list(dict.fromkeys(name.strip() for item in items for name in str(item).split(",") if name.strip()))
