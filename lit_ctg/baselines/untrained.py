"""The baselines that need no training: prompting, best-of-n and weighted decoding."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice

import torch
from torch import Tensor

from lit_ctg.baselines.settings import GPT2
from lit_ctg.engine.scheduler import Pipeline
from lit_ctg.engine.steering import Steering, Step
from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.prompts import Prompt
from lit_ctg.generation.rows import Row
from lit_ctg.generation.settings import Settings
from lit_ctg.scoring.rewards import Reward
from lit_ctg.training.controller import Controller


class Prompting(Controller):
    """Puts cue sentences before the prompt, or in a chat's system turn. The power is how many."""

    def __init__(
        self,
        cues: list[str],
        backbone: str = GPT2,
        generation: Settings = Settings(),
        evaluation: Evaluation = Evaluation(),
    ) -> None:
        super().__init__(backbone, generation, evaluation)
        self.save_hyperparameters()
        self.cues = cues

    def check_settings(self, settings: Settings) -> None:
        _refuse_outside(settings, 0, 100)

    def encode(self, prompt: Prompt, settings: Settings, strength: float) -> list[int]:
        cue = " ".join(islice(cycle(self.cues), round(strength * settings.strength_unit)))
        content = prompt.content
        if cue and isinstance(content, str) and not settings.chat:
            content = f"{cue} {content}" if content else cue
        elif cue:
            content = self.backbone.cued(content, cue, settings)
        return super().encode(replace(prompt, content=content, ids=()) if cue else prompt, settings, strength)


class BestOfN(Controller):
    """Writes n texts and keeps the one with the highest reward. The power is n."""

    reward: Reward

    def __init__(
        self,
        backbone: str = GPT2,
        reward: Reward = Reward(),
        generation: Settings = Settings(strength_unit=8),
        evaluation: Evaluation = Evaluation(),
    ) -> None:
        super().__init__(backbone, generation, evaluation)
        self.save_hyperparameters()
        self.reward, self.takes_control = reward, reward.takes_control

    def check_settings(self, settings: Settings) -> None:
        _refuse_outside(settings, 0, 1024)
        self.scorer  # noqa: B018  (building it checks the reward)

    def groups(self, rows: list[Row]) -> Iterable[Sequence[Row]]:
        settings = rows[0].settings
        size = max(1, settings.batch_size // max(1, round(max(settings.powers)))) * sum(map(bool, settings.powers))
        return (rows[at : at + size] for at in range(0, len(rows), size))

    def pipeline(self, rows: Sequence[Row]) -> Pipeline[None]:
        # Draw 0 is the plain text, and strengths share their drafts.
        drafts: dict[object, Row] = {}
        pools = [
            [
                drafts.setdefault((id(row.prompt), row.sample, draw), row.draft(draw=draw))
                for draw in range(max(1, round(row.power)))
            ]
            for row in rows
        ]
        yield (written := list(drafts.values()))
        rewards = self.scorer([draft.result() for draft in written])
        merit = {
            draft: (bool(draft.text.strip()) and not draft.error, reward)
            for draft, reward in zip(written, rewards.tolist(), strict=True)
        }
        for row, pool in zip(rows, pools, strict=True):
            row.take(max(pool, key=merit.__getitem__))


def _refuse_outside(settings: Settings, least: int, most: int) -> None:
    if not all(least <= power <= most for power in settings.powers):
        raise UserError(f"Here strength times strength_unit is a count, from {least} to {most}. Change --strength.")


class WeightedDecoding(Controller):
    """Adds the power to the logit of every listed word."""

    def __init__(
        self,
        words: list[str],
        backbone: str = GPT2,
        generation: Settings = Settings(strength_unit=4),
        evaluation: Evaluation = Evaluation(),
    ) -> None:
        super().__init__(backbone, generation, evaluation)
        self.save_hyperparameters()
        self.words = words

    @cached_property
    def word_ids(self) -> list[int]:
        """Words of one token only: the first piece of a longer word begins other words too."""
        tokenizer = self.backbone.tokenizer
        before = tokenizer.encode("a", add_special_tokens=False)
        forms = {form for word in self.words for form in (word, word.capitalize())}
        encoded = (tokenizer.encode(f"a {form}", add_special_tokens=False)[len(before) :] for form in forms)
        return sorted({ids[0] for ids in encoded if len(ids) == 1})

    def check_settings(self, settings: Settings) -> None:
        if not self.word_ids:
            raise UserError(f"None of the words is a single token of {self.backbone.name}. List commoner words.")

    def steering(self, settings: Settings) -> Steering:
        return _WordBoost(torch.tensor(self.word_ids, device=self.placement.device))


class _WordBoost(Steering):
    def __init__(self, word_ids: Tensor) -> None:
        super().__init__()
        self.word_ids = word_ids

    def apply(self, logits: Tensor, step: Step) -> Tensor:
        logits[:, self.word_ids] += step.power
        return logits
