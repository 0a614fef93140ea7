"""Critics inside a user's own `model.generate(...)`."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import LogitsProcessor

from lit_ctg.engine.steering import Admission, Step
from lit_ctg.errors import UserError
from lit_ctg.methods.critic.decoding import CriticSteering
from lit_ctg.models.hardware import inference, widened
from lit_ctg.models.pretrained import main_stream


class _Tap:
    """Notes the states of a model's latest pass, through hooks that change nothing."""

    def __init__(self, model: Any, view: CriticSteering) -> None:
        depth = model.config.get_text_config().num_hidden_layers
        parts = list(model.get_decoder().modules())  # a vision tower may be as deep
        blocks = next(part for part in parts if isinstance(part, nn.ModuleList) and len(part) == depth)
        decoder = next(part for part in parts if any(child is blocks for child in part.children()))
        self.window = view.prompt_window
        self.found: list[Tensor] = []
        self.hooks = [
            decoder.register_forward_pre_hook(self._begin, with_kwargs=True),
            *(blocks[layer].register_forward_pre_hook(self._middle, with_kwargs=True) for layer in view.layers[:-1]),
            decoder.register_forward_hook(lambda _, __, output: self._note(output[0])),
        ]

    def _begin(self, _: Any, __: Any, kwargs: dict[str, Any]) -> None:
        self.found, self.mask, self.positions = [], kwargs.get("attention_mask"), kwargs.get("position_ids")

    def _middle(self, _: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._note(args[0] if args else kwargs["hidden_states"])

    def _note(self, states: Tensor) -> None:
        self.found.append(main_stream(states)[:, -self.window :].detach().clone())

    def take(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """States [B, L, F] and where they are real."""
        if not self.found:
            raise UserError("A critic needs one pass of its model for each token. Turn off assisted decoding.")
        states, self.found = torch.cat([part.to(device) for part in self.found], dim=-1), []
        count = states.shape[1]
        if isinstance(self.mask, Tensor) and self.mask.ndim == 2:
            return states, self.mask[:, -count:].bool().to(device)
        last = count if self.positions is None else self.positions[:, -1:].to(device)  # a static cache has no such mask
        return states, (torch.arange(count, device=device).flip(0) <= last).expand(len(states), count)

    def remove(self) -> None:
        for hook in self.hooks:
            hook.remove()


class CriticProcessor(LogitsProcessor):
    """The `fast` rule, for sampling, greedy and beam search. Its hooks leave the model when it is dropped."""

    def __init__(self, model: Any, steering: CriticSteering, power: float, control: str | None) -> None:
        self.tap, self.steering, self.power, self.control = _Tap(model, steering), steering, power, control
        self.previous: Tensor | None = None
        weakref.finalize(self, self.tap.remove)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        with inference():
            states, is_real = self.tap.take(scores.device)
            logits, count = scores.to(widened(states[:0]).dtype, copy=True), len(scores)
            step = Step(
                torch.arange(count, device=scores.device), logits.new_full((count, 1), self.power), states[:, -1]
            )
            if (parents := self._parents(input_ids)) is None:
                lacking = self.steering.prompt_window - states.shape[1]
                window = pad(states, (0, 0, lacking, 0)), pad(is_real, (lacking, 0))
                self.steering.admit(Admission(list(range(count)), input_ids.tolist(), [self.control] * count, *window))
            else:
                for state in (booster.state for booster in self.steering.boosters):
                    state.update({name: held[parents] for name, held in state.items()})
                self.steering.observe(input_ids[:, -1], step)
            self.previous = input_ids.clone()
            return self.steering.apply(logits, step).to(scores.dtype)

    def _parents(self, ids: Tensor) -> Tensor | None:
        """The row of the last call that each row continues, as beams change places. None for a new prompt."""
        if self.previous is None or self.previous.shape[1] != ids.shape[1] - 1:
            return None
        if torch.equal(self.previous, ids[:, :-1]):
            return torch.arange(len(ids), device=ids.device)
        continues, parents = (ids[:, None, :-1] == self.previous).all(dim=2).max(dim=1)
        return parents if continues.all() else None
