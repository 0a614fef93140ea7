"""The LingConv LightningModule."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_ctg.evaluation.base import TextMetric
from lit_ctg.generation.pair_generator import Scored
from lit_ctg.generation.prompts import Result
from lit_ctg.methods.lingconv.attributes import named
from lit_ctg.methods.lingconv.checkers import DiscriminatorTraining, SemanticTraining
from lit_ctg.methods.lingconv.generator import Paraphraser
from lit_ctg.methods.lingconv.metrics import AttributeGap
from lit_ctg.training.pair_writer import PairWriter
from lit_ctg.training.tracking import Bars


class LingConv(Paraphraser, PairWriter):
    """A T5 model that paraphrases a sentence so that it meets 40 linguistic targets."""

    parts = (DiscriminatorTraining, SemanticTraining)
    plot_name = "error_by_attribute"

    def make_metrics(self) -> dict[str, TextMetric]:
        return super().make_metrics() | {"attribute_error": AttributeGap(self)}

    def plot(self, results: list[Result]) -> Bars:
        reports = (report for result in results for report in result.columns.get("sentences", []))
        errors = [list(report["errors"].values()) for report in reports if "errors" in report]
        return named(np.square(errors).mean(axis=0)) if errors else {}

    def predict_texts(self, model: Any, pairs: Sequence[Any]) -> Scored:
        aims, own = (self.tensor(np.stack([getattr(pair, name) for pair in pairs])) for name in ("aim", "own"))
        sources, has_source = self.backbone.pad([self.opening(pair.prompt) for pair in pairs])
        texts = self.backbone.pad([[*pair.text, *[self.end] * pair.is_whole] for pair in pairs])
        return self.teach(
            model, *self.injector.source(self.table[sources], has_source, aims, self.scale), *texts, aims, own
        )

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self.scale.fit(*self.trainer.datamodule.training_attributes())  # type: ignore[attr-defined]

    def rates(self) -> dict[Any, float]:
        return {self.injector: self.injector_learning_rate}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["extractor"] = {"identity": self.extractor.identity, "lists": self.extractor.lists}
