"""Writing under a latent."""

from collections.abc import Callable, Sequence

from torch import Tensor

from lit_ctg.engine.batches import ConditionedBatch
from lit_ctg.engine.requests import Output
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.rows import Row
from lit_ctg.methods.gspt_cvae.networks import Bridge
from lit_ctg.models.conditioning import Conditioning


class LatentBatch(ConditionedBatch):
    def __init__(
        self, backbone: LocalBackbone, bridge: Bridge, words: Tensor | None, draw: Callable[[Sequence[Row]], Tensor]
    ) -> None:
        super().__init__(backbone, self._condition)
        self.bridge, self.words, self.draw = bridge, words, draw

    def _condition(self, rows: Sequence[Row]) -> Conditioning:
        self.latents = self.draw(rows)
        return self.bridge(self.latents)

    def advance(self, ids: Tensor, layers: Sequence[int], window: int) -> Output:
        logits, hidden = super().advance(ids, [-1], 1)
        return Output(self.bridge.favour(logits, hidden[-1][:, 0], self.latents, self.words), {})

    def keep(self, index: Tensor) -> None:
        super().keep(index)
        self.latents = self.latents[index]
