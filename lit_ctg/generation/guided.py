"""A stepper that combines the scores of several others."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from lit_ctg.generation.loop import Stepper
from lit_ctg.generation.rows import Row


class Guided(ABC):
    """Drives several steppers in step. The first is the backbone's."""

    def __init__(self, *steppers: Stepper) -> None:
        self.steppers = steppers
        self.state: dict[str, Tensor] = {}  # anything with one entry for each row

    @abstractmethod
    def combine(self, *scores: Tensor) -> Tensor:
        """The scores to sample from, given each stepper's."""

    def begin(self, rows: Sequence[Row]) -> None:  # noqa: B027
        """Fill `state` from the prompts."""

    def advance(self, tokens: Tensor) -> None:  # noqa: B027
        """Update `state` with the chosen tokens."""

    def start(self, rows: Sequence[Row]) -> Tensor:
        scores = [stepper.start(rows) for stepper in self.steppers]
        self.state["power"] = scores[0].new_tensor([[row.power] for row in rows])
        self.begin(rows)
        return self.combine(*scores)

    def step(self, tokens: Tensor) -> Tensor:
        self.advance(tokens)
        return self.combine(*(stepper.step(tokens) for stepper in self.steppers))

    def keep(self, index: Tensor) -> None:
        for stepper in self.steppers:
            stepper.keep(index)
        self.state = {name: tensor[index] for name, tensor in self.state.items()}


def mass_below(keys: Tensor, probabilities: Tensor) -> Tensor:
    """[B, V]: each token's probability, plus that of all tokens with a lower key."""
    # NumPy's sort is vectorised, and several times faster than torch's on a CPU.
    order = torch.from_numpy(keys.numpy().argsort(axis=1)) if keys.is_cpu else keys.argsort(dim=1)
    return torch.empty_like(probabilities).scatter_(1, order, probabilities.gather(1, order).cumsum(dim=1))
