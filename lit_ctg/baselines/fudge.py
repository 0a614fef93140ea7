"""FUDGE (Yang and Klein, NAACL 2021)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, layer_norm, logsigmoid

from lit_ctg.baselines.supervised import Supervised
from lit_ctg.baselines.untrained import GPT2
from lit_ctg.data.labelled import Labelled
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.guided import Guided
from lit_ctg.generation.rows import Row
from lit_ctg.generation.settings import Settings
from lit_ctg.training.module import derived

CANDIDATES = 200


class Fudge(Supervised):
    """log p(x) + power·log P(class | text + x) over the 200 likeliest tokens, by an LSTM that classifies prefixes."""

    def __init__(
        self,
        backbone: str = GPT2,
        label: str = "positive",
        width: int = 128,
        learning_rate: float = 3e-3,
        generation: Settings = Settings(),
        evaluation: Evaluation = Evaluation(),
    ) -> None:
        """Configure the method.

        Args:
            backbone: The frozen model to steer. The LSTM reads its token embeddings.
            label: The class to aim at.
            width: The LSTM's hidden size.
            learning_rate: AdamW's peak rate.
            generation: The defaults for `generate`.
            evaluation: What `validate` and `test` measure.
        """
        super().__init__(backbone, label, learning_rate, generation, evaluation)
        self.save_hyperparameters()
        self.project = nn.Sequential(nn.Dropout(0.2), nn.Linear(self.backbone.embedding_size, width))
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.head = nn.Linear(width, 1)

    def embed(self, ids: Tensor) -> Tensor:
        embeddings = self.backbone.embeddings[ids].to(self.head.weight.dtype)
        return self.project(layer_norm(embeddings, embeddings.shape[-1:]))

    def forward(self, ids: Tensor) -> Tensor:
        """The class's log-odds [B, L] after each token."""
        with torch.autocast(self.device.type, enabled=False):  # not every CPU has a half-precision LSTM
            return self.head(self.lstm(self.embed(ids))[0])[..., 0]

    def loss(self, batch: Labelled) -> Tensor:
        logits = self(batch.ids)
        targets = batch.is_wanted[:, None].expand_as(logits).to(logits.dtype)
        return binary_cross_entropy_with_logits(logits[batch.is_real], targets[batch.is_real])

    @derived
    def vocabulary(self) -> Tensor:
        tokens = torch.arange(len(self.backbone.embeddings), device=self.device)
        return torch.cat([self.embed(part) for part in tokens.split(4096)])

    def stepper(self, settings: Settings) -> Guided:
        return _Prefixes(self)


class _Prefixes(Guided):
    """Keeps the LSTM's state, so that a candidate costs one step of it."""

    def __init__(self, module: Fudge) -> None:
        super().__init__(module.backbone.stepper())
        self.module = module

    def begin(self, rows: Sequence[Row]) -> None:
        prompts = [self.module.vocabulary[row.prompt_ids] for row in rows]
        self._remember(self.module.lstm(nn.utils.rnn.pack_sequence(prompts, enforce_sorted=False))[1])

    def advance(self, tokens: Tensor) -> None:
        self._remember(self._read(tokens[:, None])[1])

    def combine(self, *scores: Tensor) -> Tensor:
        logits, candidates = scores[0].topk(min(CANDIDATES, scores[0].shape[1]))
        log_odds = self.module.head(self._read(candidates)[0]).view_as(logits)
        return scores[0].fill_(-math.inf).scatter_(1, candidates, logits + self.state["power"] * logsigmoid(log_odds))

    def _read(self, tokens: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """One step from the current state, for each of the tokens [B, K]."""
        state = tuple(self.state[name].repeat_interleave(tokens.shape[1], dim=0)[None] for name in ("hidden", "cell"))
        return self.module.lstm(self.module.vocabulary[tokens.reshape(-1, 1)], state)

    def _remember(self, state: tuple[Tensor, Tensor]) -> None:
        self.state |= {"hidden": state[0][0], "cell": state[1][0]}
