"""Mix&Match (Mireshghallah et al. 2022): Metropolis-Hastings over a finished text, with no training."""

import math
from collections.abc import Sequence

import torch

from lit_ctg.engine.scheduler import Pipeline
from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.rows import Row
from lit_ctg.generation.settings import Settings
from lit_ctg.models.hardware import inference, widened
from lit_ctg.scoring.classifier import Classifier
from lit_ctg.scoring.masked import MaskedModel, logits_at
from lit_ctg.scoring.rewards import Reward
from lit_ctg.training.controller import Controller


class MixMatch(Controller):
    """The energy is -(each token's masked logit, summed) - power · (the classifier's logit)."""

    reward: Reward

    def __init__(
        self,
        backbone: str = "openai-community/gpt2",
        masked_model: str = "distilbert/distilroberta-base",
        reward: Reward = Reward(),
        sweeps: int = 15,
        generation: Settings = Settings(),
        evaluation: Evaluation = Evaluation(),
    ) -> None:
        """Configure the method.

        Args:
            backbone: Writes the text to start from.
            masked_model: An untuned masked language model of the RoBERTa family.
            reward: The classifier and its label.
            sweeps: How often each position is visited, in shuffled order.
            generation: The defaults for `generate`.
            evaluation: What `validate` and `test` measure.
        """
        super().__init__(backbone, generation, evaluation)
        self.save_hyperparameters()
        if not reward.is_one_class:
            raise UserError("Mix&Match takes one classifier as its reward. Give model.reward.classifier and label.")
        self.reward, self.sweeps = reward, sweeps
        self.masked = self.helper(MaskedModel, masked_model)
        self.masked.check_family()

    def check_settings(self, settings: Settings) -> None:
        if settings.max_new_tokens > self.masked.window // 2:
            raise UserError(f"Mix&Match writes {self.masked.window // 2} tokens at most. Lower --max_new_tokens.")

    def pipeline(self, rows: Sequence[Row]) -> Pipeline[None]:
        yield (drafts := [row.draft() for row in rows])
        for row, draft in zip(rows, drafts, strict=True):
            if not draft.error:
                yield from self._revise(draft)
            row.take(draft)

    def energy(self, ids: list[int], start: int, power: float) -> float:
        """Of <s> prompt text </s>, with the text from `start`."""
        positions = range(start, len(ids) - 1)
        text = self.masked.tokenizer.decode(ids, skip_special_tokens=True)
        classified = self.helper(Classifier, self.reward.classifier).scores([text], self.reward.label, "logit")
        return -float(self.masked.own_logits([ids] * len(positions), positions).sum()) - power * float(classified)

    def _revise(self, row: Row) -> Pipeline[None]:
        masked, random = self.masked, row.random()
        new, texts = masked.split(row.text)
        room = masked.window - 2 - len(new)
        if not new or room < 0:
            return
        context = masked.split(row.result().before).ids[::-1][:room][::-1]
        ids, start = masked.wrap(context + new), 1 + len(context)
        editable = [start + at for at, token in enumerate(new) if texts[at] == masked.spellings[token]]
        energy = self.energy(ids, start, row.power)
        for position in (int(at) for _ in range(self.sweeps) for at in random.permutation(editable)):
            yield ()
            chances = self._proposals(ids, position)
            token = int(random.choice(len(chances), p=chances.numpy()))
            if token == ids[position]:
                continue
            proposed = [*ids[:position], token, *ids[position + 1 :]]
            new_energy = self.energy(proposed, start, row.power)
            if math.log(1 - random.random()) < energy - new_energy + (chances[ids[position]] / chances[token]).log():
                ids, energy, texts[position - start] = proposed, new_energy, str(masked.spellings[token])
        row.text = "".join(texts)

    def _proposals(self, ids: list[int], position: int) -> torch.Tensor:
        mask = self.masked.tokenizer.mask_token_id
        padded, is_real = self.masked.pad([[*ids[:position], mask, *ids[position + 1 :]]])
        with inference():
            logits = widened(logits_at(self.masked.model, padded, is_real, padded == mask))[0].cpu().double()
        return logits.masked_fill(self.masked.is_banned, -math.inf).softmax(dim=0)
