"""The base of the modules that fine-tune a model to answer a prompt with a text."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.pair_generator import PairGenerator, Scored, Tuning
from lit_ctg.generation.pairs import Pair
from lit_ctg.generation.settings import Settings
from lit_ctg.models.abilities import decoder_start_id
from lit_ctg.models.conditioning import Conditioning
from lit_ctg.models.hardware import inference
from lit_ctg.models.likelihood import is_predicted, scored_logits
from lit_ctg.training.controller import Controller
from lit_ctg.training.module import from_all_processes

WORD = re.compile(r"\w+|[^\w\s]")  # for perplexity per word, a punctuation mark is one


class PairWriter(PairGenerator[Any], Controller):
    watched: tuple[str, ...] = ("train/loss", "val/text_perplexity_per_token")

    def __init__(self, backbone: str, tuning: Tuning, generation: Settings, evaluation: Evaluation) -> None:
        super().__init__(backbone, tuning, generation, evaluation)
        self.measured: list[dict[str, Any]] = []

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
