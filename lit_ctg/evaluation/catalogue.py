"""Metrics by name."""

import heapq
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lit_ctg.data.reader import Reader
from lit_ctg.errors import UserError, unknown
from lit_ctg.evaluation.base import TextMetric
from lit_ctg.evaluation.control import ClassRate, Grammar, Toxicity
from lit_ctg.evaluation.diversity import Distinct, Length, Repetition, TextDistinct
from lit_ctg.evaluation.fluency import Perplexity
from lit_ctg.evaluation.mauve import Mauve
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.evaluation.preference import Preference
from lit_ctg.evaluation.references import ROUGES, BertScore, Bleu, Rouge
from lit_ctg.evaluation.topics import NearestTopic, WordList, ZeroShotTopic, read_word_lists
from lit_ctg.files import digest
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.scoring.classifier import Classifier
from lit_ctg.scoring.encoder import TextEncoder

Models = Callable[[Any, str], Any]  # gives the one shared model of a kind and name


def make_metrics(options: Evaluation, models: Models, trained_against: Sequence[str] = ()) -> dict[str, TextMetric]:
    """Checks the options, and loads no weights."""
    scorer, label, fluency = str(options.scorer), str(options.label), str(options.perplexity_model)
    reads = options.judges_read

    def held_out_judge() -> TextMetric:
        judge = models(Classifier, options.judge)
        if options.judge in trained_against or judge.revision == models(Classifier, scorer).revision:
            raise UserError(f"{options.judge} was trained against, so it is not held out. Name another judge.")
        return ClassRate(judge, options.judge_label or label, reads)

    def grammar() -> TextMetric:
        if not options.grammar_model:
            raise UserError("grammar needs --grammar_model. Train one with: lit-ctg fit --config judges/grammar")
        return Grammar(models(Classifier, options.grammar_model), options.grammar_label)

    def word_lists() -> dict[str, list[str]]:
        return read_word_lists(options.word_lists) if options.word_lists else {}

    def nearest_topic() -> TextMetric:
        topics = options.topics or list(word_lists())
        return NearestTopic(models(TextEncoder, options.embedding_model), topics, options.topic, reads)

    def mauve() -> TextMetric:
        corpus = _reference_texts(options.references, options.max_references) if options.references else []
        return Mauve(models(TextEncoder, options.mauve_model), corpus)

    makers: dict[str, Callable[[], TextMetric]] = {
        "training_scorer": lambda: ClassRate(models(Classifier, scorer), label, reads),
        "held_out_judge": held_out_judge,
        "perplexity": lambda: Perplexity(models(LocalBackbone, fluency)),
        "word_perplexity": lambda: Perplexity(models(LocalBackbone, fluency), per_word=True),
        "topic": lambda: ZeroShotTopic(models(Classifier, options.zero_shot_model), options.topic, reads),
        "nearest_topic": nearest_topic,
        "word_list": lambda: WordList(word_lists(), options.topic, reads),
        "toxicity": lambda: Toxicity(models(Classifier, options.toxicity_model), options.toxicity_label, reads),
        "grammar": grammar,
        **{f"dist_{n}": partial(Distinct, n) for n in (1, 2, 3)},
        **{f"text_dist_{n}": partial(TextDistinct, n) for n in (1, 2, 3)},
        "repetition": Repetition,
        "length": Length,
        **{f"rouge_{kind[-1].lower()}": partial(Rouge, kind) for kind in ROUGES},
        "bleu": Bleu,
        "bertscore": lambda: BertScore(models(TextEncoder, options.bertscore_model), options.bertscore_layer),
        "mauve": mauve,
        "preference": partial(Preference, options),
    }
    for name in options.metrics:
        if name not in makers:
            raise unknown("metric", name, makers)
    return {name: makers[name]() for name in options.metrics}


def _reference_texts(path: str, count: int) -> list[str]:
    """A fixed sample. Where the corpus comes with a test split, only that is drawn from."""
    reader = Reader(path)
    role = reader.roles.need("text", "target")
    split = "test" if any(record.split == "test" for record in reader) else None
    texts = (record.values.get(role) or "" for record in reader if split in (None, record.split))
    return heapq.nsmallest(count, filter(str.strip, texts), key=digest)
