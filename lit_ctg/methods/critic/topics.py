"""How a critic knows its topic: a code before the prompt, and each token's affinity to the topic."""

import math
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from lit_ctg.errors import UserError
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.models.hardware import inference, widened
from lit_ctg.models.pretrained import positions
from lit_ctg.scoring.rewards import CONTROL

MAX_TOPIC_TOKENS = 32
# Openings after which a language model names things that belong to a topic.
PROBES = (
    "Topic: {0}\nRelated words: {0},",
    "Tags: {0},",
    "An article about {0}, and above all about",
    "Words that have to do with {0}: the",
    "This is a book about {0}. It explains how",
    "Experts on {0} often talk about the",
    "When I think of {0}, I think of",
    "News about {0}: The",
    "In the world of {0}, a",
    "Everything about {0}, such as",
)
BACKGROUND = ("people", "places", "life", "work", "history", "money", "nature", "art", "events", "ideas", "things")


class Affinities:
    """log p(token | a probe about the topic) - log p(token | that probe about anything), averaged over the probes.

    A critic learns what affinity is worth, and that carries over to topics it never saw.
    """

    def __init__(self, backbone: LocalBackbone) -> None:
        self.backbone = backbone
        self.of = lru_cache(maxsize=256)(self._measure)

    def _probe(self, topic: str) -> Tensor:
        backbone = self.backbone
        texts = [probe.format(topic) for probe in PROBES]
        encoded = backbone.tokenizer(texts, add_special_tokens=False)["input_ids"]
        ids, is_real = backbone.pad([[backbone.start_id, *ids][-backbone.context :] for ids in encoded], side="left")
        with inference():
            output = backbone.model(
                input_ids=ids,
                attention_mask=is_real,
                position_ids=positions(is_real),
                logits_to_keep=1,
                use_cache=False,
            )
        return widened(output.logits[:, -1]).log_softmax(dim=1)

    @cached_property
    def _background(self) -> Tensor:
        each = torch.stack([self._probe(topic) for topic in BACKGROUND])
        return (each.logsumexp(dim=0) - math.log(len(BACKGROUND))).mean(dim=0)

    def _measure(self, topic: str) -> Tensor:
        """[V]."""
        return self._probe(topic).mean(dim=0) - self._background


def checked_topic(backbone: LocalBackbone, control: object) -> str:
    topic = " ".join(str(control or "").split())
    if not topic:
        raise UserError("this critic steers to a topic. Give --control TOPIC, or a `control` column.")
    if len(backbone.tokenizer.encode(topic[: 100 * MAX_TOPIC_TOKENS], verbose=False)) > MAX_TOPIC_TOKENS:
        raise UserError(f"a topic may have {MAX_TOPIC_TOKENS} tokens at most. Name it in a word or a phrase.")
    return topic


def coded(code: str, topic: str) -> str:
    return code.replace(CONTROL, topic).replace("{Control}", topic[:1].upper() + topic[1:])
