"""Computing a reward. N texts, P parts."""

import inspect
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lit_ctg import plugins
from lit_ctg.data.reader import Reader
from lit_ctg.data.source import Reading
from lit_ctg.errors import UserError, first_line
from lit_ctg.files import digest
from lit_ctg.generation.prompts import Result
from lit_ctg.scoring.classifier import ENTAILED, Classifier
from lit_ctg.scoring.rewards import CONTROL, Reward, RewardPart
from lit_ctg.scoring.words import word_pattern

log = logging.getLogger(__name__)
Models = Callable[[Any, str], Any]  # gives the one shared model of a kind and name
ENOUGH_TO_VARY = 16


class _Part:
    name: str  # for messages
    revision: str  # changes when its scores would

    def read(self, result: Result, view: str) -> str:
        return getattr(result, view)

    def score(self, texts: list[str], controls: list[str]) -> Tensor:
        raise NotImplementedError


class _Class(_Part):
    def __init__(self, part: RewardPart, models: Models) -> None:
        self.part, self.model = part, models(Classifier, part.classifier)
        self.model.sides(part.label)
        self.name, self.revision = part.classifier, self.model.revision

    def read(self, result: Result, view: str) -> str:
        return self.model.read(result, view)

    def score(self, texts: list[str], controls: list[str]) -> Tensor:
        return self.model.scores(texts, self.part.label, self.part.output)


class _Description(_Part):
    def __init__(self, part: RewardPart, models: Models) -> None:
        self.sentence, self.model = str(part.description), models(Classifier, part.zero_shot_model)
        self.model.sides(ENTAILED)
        self.name, self.revision = f'"{self.sentence}"', self.model.revision

    def score(self, texts: list[str], controls: list[str]) -> Tensor:
        return self.model.log_odds(texts, ENTAILED, [self.sentence.replace(CONTROL, control) for control in controls])


class _Words(_Part):
    """log(1 + how many different ones occur), so that repeating a word gains nothing."""

    name = "the word list"

    def __init__(self, part: RewardPart, models: Models) -> None:
        words = part.words or []
        if isinstance(words, str):
            if part.is_stored:
                raise UserError(
                    f"A saved reward cannot open the file {words}. Use the config that it was trained with."
                )
            reader = Reader(words, Reading(format="text"))
            role = reader.roles.need("text")
            words = [record.values.get(role) or "" for record in reader]
        listed = sorted({word.strip() for word in words} - {""})
        self.pattern, self.revision = word_pattern(listed), digest(listed)

    def score(self, texts: list[str], controls: list[str]) -> Tensor:
        return torch.tensor([math.log1p(len(set(map(str.casefold, self.pattern.findall(text))))) for text in texts])


class _Function(_Part):
    def __init__(self, part: RewardPart, models: Models) -> None:
        self.name = self.revision = str(part.function)
        module = self.name.replace(":", ".").rpartition(".")[0]
        if part.is_stored and module not in plugins.named:
            raise UserError(
                f"The saved reward is the function {self.name}. If you trust that code, name it with --plugin "
                f"{module} or, in Python, pass the reward to load."
            )
        self.function = plugins.import_own(self.name)
        with suppress(TypeError, OSError):  # not every callable has a source
            self.revision = digest(inspect.getsource(self.function))

    def score(self, texts: list[str], controls: list[str]) -> Tensor:
        try:
            scores = torch.tensor([float(score) for score in self.function(list(texts))])
        except Exception as error:
            raise UserError(
                f"The reward {self.name} failed with {type(error).__name__}: {first_line(error).rstrip('.')}. "
                "It must take a list of texts, empty ones too, and return a number for each."
            ) from error
        if len(scores) != len(texts):
            raise UserError(f"The reward {self.name} gave {len(scores)} numbers for {len(texts)} texts. Give one each.")
        return scores


KINDS = {"classifier": _Class, "description": _Description, "words": _Words, "function": _Function}


class Scorer:
    """Building it checks the reward's options, and loads no weights."""

    def __init__(self, reward: Reward, models: Models) -> None:
        self.reward = reward
        self.parts: list[_Part] = [KINDS[part.kind](part, models) for part in reward.parts]

    @property
    def revision(self) -> str:
        return " ".join(part.revision for part in self.parts)

    def __call__(self, results: Sequence[Result], must_vary: bool = False) -> Tensor:
        """[N]. With `must_vary`, it is an error if the first part gives all of these texts one score."""
        total = torch.zeros(len(results))
        for options, part in zip(self.reward.parts, self.parts, strict=True):
            views = ("text", "whole") if options.reads == "both" else (options.reads,)
            texts = [part.read(result, view) for view in views for result in results]
            scores = part.score(texts, [result.control or "" for result in results] * len(views))
            for text, score in zip(texts, scores.tolist(), strict=True):
                if not math.isfinite(score):
                    remedy = "Mend it." if options.function else "Try --trainer.precision 32-true."
                    raise UserError(f"The reward {part.name} is not finite: {score} for {text[:80]!r}. {remedy}")
            if must_vary and len(results) >= ENOUGH_TO_VARY and scores.min() == scores.max():
                same = f"All {len(results)} rollouts got the same reward from {part.name}, {scores[0]:.3g}"
                if part is self.parts[0]:
                    remedy = "Use a reward that some plain texts meet, or prompts nearer to it."
                    raise UserError(f"{same}, so there is nothing to learn. {remedy}")
                log.warning("%s. It will count only if later ones differ.", same)  # as a rare penalty may
            total += options.weight * scores.view(len(views), -1).mean(dim=0)
        return total
