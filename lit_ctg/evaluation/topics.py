"""Is the text about its topic? A row's topic is its `control`, unless one is given for all."""

import re
from collections.abc import Sequence
from typing import Any

from lit_ctg.data.reader import Reader
from lit_ctg.errors import UserError, unknown
from lit_ctg.evaluation.base import TextMetric
from lit_ctg.generation.prompts import Result
from lit_ctg.models.pretrained import Pretrained
from lit_ctg.scoring.classifier import ENTAILED, Classifier
from lit_ctg.scoring.encoder import TextEncoder
from lit_ctg.scoring.words import word_pattern

HYPOTHESIS = "This example is {}."


def read_word_lists(path: str) -> dict[str, list[str]]:
    lists: dict[str, list[str]] = {}
    for record in Reader(path):
        topic, words = record.values.get("label"), record.values.get("heldout_words")
        if not topic or not words:
            raise UserError(f"{record.place}: a word list needs the columns topic and heldout_words.")
        words = re.split("[,;]", words) if isinstance(words, str) else words
        lists.setdefault(topic, []).extend(word for item in words if (word := str(item).strip()))
    return lists


class TopicMetric(TextMetric):
    higher_is_better = True
    is_control = True
    topics: Sequence[str] = ()  # where only these can be judged

    def __init__(self, judge: Pretrained | None, topic: str | None, reads: str) -> None:
        super().__init__(judge)
        self.topic, self.reads = topic, reads

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"reads": self.reads, "topics": list(self.topics)}

    def read(self, result: Result) -> Any:
        topic = (result.control or self.topic or "").strip().casefold()
        if not topic:
            raise UserError(f"The row with id {result.id} has no control, so its topic is unknown. Give --topic.")
        if self.topics and topic not in self.topics:
            raise unknown("topic", topic, self.topics)
        return getattr(result, self.reads), topic


class ZeroShotTopic(TopicMetric):
    """The share of texts that entail "This example is TOPIC" more than they contradict it."""

    judge: Classifier

    def __init__(self, judge: Classifier, topic: str | None = None, reads: str = "text") -> None:
        super().__init__(judge, topic, reads)
        judge.sides(ENTAILED)

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        texts, topics = zip(*inputs, strict=True)
        return (self.judge.log_odds(texts, ENTAILED, [HYPOTHESIS.format(topic) for topic in topics]) > 0).tolist()


class NearestTopic(TopicMetric):
    """The share of texts whose embedding is nearer to their topic's name than to any other's."""

    judge: TextEncoder

    def __init__(
        self, judge: TextEncoder, topics: Sequence[str], topic: str | None = None, reads: str = "text"
    ) -> None:
        super().__init__(judge, topic, reads)
        self.topics = sorted({name.casefold() for name in topics})
        if len(self.topics) < 2:
            raise UserError("nearest_topic needs two topics or more to choose among. Give --topics or --word_lists.")

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        texts, topics = zip(*inputs, strict=True)
        nearest = (self.judge.embed(texts) @ self.judge.embed(self.topics).T).argmax(dim=1).tolist()
        return [self.topics[index] == topic for index, topic in zip(nearest, topics, strict=True)]


class WordList(TopicMetric):
    """The share of texts that hold one of their topic's held-out words, whole and in any letter case."""

    def __init__(self, lists: dict[str, list[str]], topic: str | None = None, reads: str = "text") -> None:
        super().__init__(None, topic, reads)
        if not lists:
            raise UserError("word_list needs --word_lists, a file with the columns topic and heldout_words.")
        self.lists, self.topics = lists, sorted(lists)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"words": self.lists}

    def measure(self, inputs: list[Any]) -> Sequence[Any]:
        patterns = {topic: word_pattern(words) for topic, words in self.lists.items()}
        return [patterns[topic].search(text) is not None for text, topic in inputs]
