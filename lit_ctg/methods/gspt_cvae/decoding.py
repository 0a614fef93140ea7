"""Writing under a latent."""

from collections.abc import Callable, Sequence

from torch import Tensor

from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.conditioning import ConditionedStepper, Conditioning
from lit_ctg.generation.rows import Row
from lit_ctg.methods.gspt_cvae.networks import Bridge


class LatentStepper(ConditionedStepper):
    def __init__(
        self,
        backbone: LocalBackbone,
        bridge: Bridge,
        words: Tensor | None,
        draw: Callable[[Sequence[Row]], Tensor],
    ) -> None:
        super().__init__(backbone, self._condition, layers=[-1])
        self.bridge, self.words, self.draw = bridge, words, draw

    def _condition(self, rows: Sequence[Row]) -> Conditioning:
        self.latents = self.draw(rows)
        return self.bridge(self.latents)

    def start(self, rows: Sequence[Row]) -> Tensor:
        return self.bridge.favour(super().start(rows), self.hidden, self.latents, self.words)

    def step(self, tokens: Tensor) -> Tensor:
        return self.bridge.favour(super().step(tokens), self.hidden, self.latents, self.words)

    def keep(self, index: Tensor) -> None:
        super().keep(index)
        self.latents = self.latents[index]
