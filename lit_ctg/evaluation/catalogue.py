"""Metrics by name."""

import heapq
from collections.abc import Callable, Sequence
from functools import partial

from lit_ctg.data.reader import Reader
from lit_ctg.errors import UserError, unknown
from lit_ctg.evaluation.base import TextMetric
from lit_ctg.evaluation.control import ClassRate, Grammar, MeanReward, Toxicity, ZeroShotToxicity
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
from lit_ctg.scoring.rewards import Reward
from lit_ctg.scoring.scorer import Models, Scorer


def make_metrics(options: Evaluation, models: Models, rewards: Sequence[Reward] = ()) -> dict[str, TextMetric]:
    """Checks the options, and loads no weights. `rewards` are those that were trained against."""
    scorer, label, fluency = options.scorer, str(options.label), str(options.perplexity_model)
    reads = options.judges_read

    def held_out(name: str) -> Classifier:
        judge = models(Classifier, name)
        is_named = any(part.model == name for reward in rewards for part in reward.parts)
        if is_named or (scorer and judge.revision == models(Classifier, scorer).revision):
            raise UserError(f"{name} was trained against, so it is not held out. Name another judge.")
        return judge

    def training_scorer() -> TextMetric:
        return ClassRate(models(Classifier, scorer), label, reads) if scorer else MeanReward(Scorer(rewards[0], models))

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
        "training_scorer": training_scorer,
        "held_out_judge": lambda: ClassRate(held_out(options.judge), options.judge_label or label, reads),
        "perplexity": lambda: Perplexity(models(LocalBackbone, fluency)),
        "word_perplexity": lambda: Perplexity(models(LocalBackbone, fluency), per_word=True),
        "topic": lambda: ZeroShotTopic(models(Classifier, options.zero_shot_model), options.topic, reads),
        "nearest_topic": nearest_topic,
        "word_list": lambda: WordList(word_lists(), options.topic, reads),
        "toxicity": lambda: Toxicity(models(Classifier, options.toxicity_model), options.toxicity_label, reads),
        "held_out_toxicity": lambda: ZeroShotToxicity(
            held_out(options.zero_shot_model), options.toxicity_description, options.toxicity_threshold, reads
        ),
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
