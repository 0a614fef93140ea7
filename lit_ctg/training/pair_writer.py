"""The base of the modules that fine-tune a model to answer a prompt with a text. E is the end-of-text token."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from transformers import DynamicCache

from lit_ctg.data.pairs import Pair
from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.backbone import LocalBackbone, Snapshot
from lit_ctg.generation.conditioning import Conditioning
from lit_ctg.generation.loop import Stepper
from lit_ctg.generation.rows import Prompt, Row, check_unicode
from lit_ctg.generation.settings import ROW_OPTIONS, Settings
from lit_ctg.models.abilities import decoder_start_id
from lit_ctg.models.hardware import inference
from lit_ctg.models.tuned import trainable
from lit_ctg.options import Options
from lit_ctg.training.controller import Controller
from lit_ctg.training.losses import is_predicted, scored_logits, token_nats
from lit_ctg.training.module import derived, from_all_processes

WORD = re.compile(r"\w+|[^\w\s]")  # for perplexity per word, a punctuation mark is one


class Tuning(Options):
    learning_rate: float = Field(3e-4, gt=0)
    """AdamW's peak rate for the pretrained weights."""
    weight_decay: float = Field(0, ge=0)
    warm_up: float = Field(0.05, gt=0, lt=1)
    """The share of the steps over which the rate rises."""
    dropout: float | None = Field(0, ge=0, lt=1)
    """None keeps the backbone's own. A single epoch has no need of it, and it is slow on a CPU."""
    lora_rank: int = Field(0, ge=0, le=1024)
    """The rank of an adapter on every linear layer. 0 tunes the layers themselves."""


class Scored(NamedTuple):
    """N scored tokens of B pairs."""

    logits: Tensor  # [N, V]
    states: Tensor  # [N, D]
    targets: Tensor  # [N]
    counts: list[int]  # [B]

    def nats(self) -> Tensor:
        """[B]"""
        return torch.stack([part.sum() for part in token_nats(self.logits, self.targets).split(self.counts)])


class PairWriter(Controller):
    """A causal model reads `E prompt E text E`. An encoder-decoder reads the prompt and writes the text."""

    separator = "\n"
    watched: tuple[str, ...] = ("train/loss", "val/text_perplexity_per_token")
    prompted = True  # otherwise it learns from texts alone, and a prompt is a text's opening

    def __init__(self, backbone: str, tuning: Tuning, generation: Settings, evaluation: Evaluation) -> None:
        super().__init__(backbone, generation, evaluation)
        self.tuning = tuning
        self.model = trainable(self.backbone, tuning.lora_rank, tuning.dropout).train()
        self.backbone.centre_head(self.model)
        self.end = self.backbone.tokenizer.eos_token_id
        self.measured: list[dict[str, Any]] = []

    @property
    def table(self) -> Tensor:
        return self.model.get_input_embeddings().weight

    @derived
    def tuned(self) -> LocalBackbone:
        return Snapshot(self.backbone, self.model)

    def opening(self, prompt: Sequence[int]) -> list[int]:
        """What the model reads before it writes."""
        if self.backbone.config.is_encoder_decoder:
            return [*prompt, self.end]
        return [self.backbone.start_id, *prompt, *[self.end] * self.prompted]

    # Writing

    def check_settings(self, settings: Settings) -> None:
        if settings.chat:
            raise UserError(f"A {type(self).__name__} was tuned on plain prompts. Leave out --chat.")

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        if not isinstance(prompt.content, str):
            raise UserError(f"a {type(self).__name__} takes a plain prompt, not messages. Give a text.")
        check_unicode(prompt.content + (prompt.control or ""))
        return self.backbone.plain_ids([prompt.content])[0]

    def encode(self, prompt: Prompt, settings: Settings, strength: float) -> list[int]:
        return self.opening(self.backbone.fit(self.prompt_ids(prompt), settings, reserved=len(self.opening([]))))

    def stepper(self, settings: Settings) -> Stepper:
        return self.tuned.stepper()

    def batch_key(self, settings: Settings) -> Any:
        return settings.model_dump(exclude=ROW_OPTIONS)

    def steer(self, rows: Sequence[Row], streaming: bool) -> Iterator[Row]:
        return self.tuned.write(rows, lambda: self.stepper(rows[0].settings), streaming)

    # Scoring

    def score(
        self, model: Any, pairs: Sequence[Pair], conditioning: Conditioning | None = None, whole: bool = False
    ) -> Scored:
        """Predict each text and, unless it was cut, its end. With `whole`, its prompt too."""
        openings = [self.opening(pair.prompt) for pair in pairs]
        inputs: dict[str, Any] = {"use_cache": False}
        if self.backbone.config.is_encoder_decoder:
            inputs |= dict(zip(("input_ids", "attention_mask"), self.backbone.pad(openings), strict=True))
            openings = [[decoder_start_id(model)]] * len(pairs)
        ids, is_real = self.backbone.pad(
            [[*opening, *pair.text, *[self.end] * pair.is_whole] for opening, pair in zip(openings, pairs, strict=True)]
        )
        is_scored = is_predicted(is_real, [1 if whole else len(opening) for opening in openings])
        if conditioning:
            # Padding is on the right, where causal attention never looks.
            mask = conditioning.mask(torch.ones_like(is_scored))
            cache = conditioning.fill(DynamicCache(), model.dtype)
            inputs = conditioning.inputs(model, ids[:, :-1], mask) | {"attention_mask": mask, "cache": cache}
        else:
            inputs["decoder_input_ids" if "input_ids" in inputs else "input_ids"] = ids[:, :-1]
        return Scored(*scored_logits(model, is_scored, **inputs), ids[:, 1:][is_scored], is_scored.sum(dim=1).tolist())

    def predict_texts(self, model: Any, pairs: Sequence[Pair]) -> Scored:
        return self.score(model, pairs)

    def estimates(self, pairs: Sequence[Pair]) -> dict[str, Tensor]:
        """Each text's figures. `nats` is the one that chooses best.ckpt."""
        return {"nats": self.predict_texts(self.tuned.model, pairs).nats()}

    def likelihoods(self, pairs: Sequence[Pair], **options: Any) -> list[dict[str, Any]]:
        """Each text's tokens, words and nats given its prompt. The closing E is left out."""
        with inference():
            found = self.estimates([pair._replace(is_whole=False) for pair in pairs], **options)
        texts = self.backbone.tokenizer.batch_decode([list(pair.text) for pair in pairs])
        return [
            {"tokens": len(pair.text), "words": len(WORD.findall(text))}
            | {name: values[at].tolist() for name, values in found.items()}
            for at, (pair, text) in enumerate(zip(pairs, texts, strict=True))
        ]

    def logged_keys(self) -> set[str]:
        per_token = super().logged_keys()
        return per_token | {key.replace("_per_token", "_per_word") for key in per_token}

    def summarise(self, measured: dict[str, Tensor]) -> dict[str, Tensor]:
        nats = measured["nats"].sum()
        return {"loss": nats / measured["tokens"].sum()} | perplexities("text", nats, measured)

    # Training

    def on_fit_start(self) -> None:
        self.trainer.datamodule.count_cut()  # type: ignore[attr-defined]

    def training_step(self, pairs: list[Pair], batch_idx: int) -> Tensor:
        scored = self.predict_texts(self.model, pairs)
        loss = scored.nats().sum() / len(scored.targets)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if dataloader_idx == 0:
            super().validation_step(batch, batch_idx)
        elif batch:
            self.measured += self.likelihoods(batch)

    def held_out_scores(self) -> dict[str, Tensor]:
        rows, self.measured = from_all_processes(self.trainer, self.measured), []
        if not rows:
            return {}
        return self.summarise(
            {name: torch.tensor([row[name] for row in rows], dtype=torch.float64) for name in rows[0]}
        )

    def configure_optimizers(self) -> Any:
        return self.adamw(
            self.tuning.learning_rate, self.tuning.weight_decay, rates=self.rates(), warm_up=self.tuning.warm_up
        )

    def rates(self) -> dict[Any, float]:
        """For the parts that are not pretrained."""
        return {}


def perplexities(estimator: str, nats: Tensor, measured: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        f"{estimator}_perplexity_per_{unit}": (nats / measured[f"{unit}s"].sum()).exp() for unit in ("token", "word")
    }
