"""One steering's part in an engine: its slots, its followers, and what it is told at each step."""

from collections.abc import Sequence
from functools import partial
from itertools import count

import torch
from torch import Tensor

from lit_ctg.engine.probing import runner_for
from lit_ctg.engine.requests import Request
from lit_ctg.engine.runner import AT_ONCE, Reading, Runner, side_by_side
from lit_ctg.engine.steering import Admission, Steering, Step
from lit_ctg.models.hardware import upload


class Steered:
    def __init__(self, steering: Steering, runner: Runner) -> None:
        self.steering, self.runner = steering, runner
        self.followers = [runner_for(follower.model) for follower in steering.followers]
        self.slots: dict[Request, int] = {}
        self.shadows: dict[Request, list[Request]] = {}  # what each follower reads for a request

    def arrange(self, reading: Reading, rows: list[int]) -> None:
        """Take these rows of the readings from now on."""
        self.requests, device = [reading.requests[at] for at in rows], reading.logits.device
        if new := {at: reading.requests[at] for at in rows if reading.requests[at] not in self.slots}:
            self._admit(reading, new)
        self.rows, self.slot_index = upload([rows, [self.slots[request] for request in self.requests]], device)
        (self.power,) = upload([[[request.power] for request in self.requests]], device, reading.logits.dtype)

    def apply(self, reading: Reading) -> Tensor:
        """The reading's logits, with its own rows steered."""
        logits, is_whole = reading.logits, len(self.requests) == len(reading.requests)
        states = self._states(reading, reading.ends if is_whole else reading.ends[self.rows])
        for at, request in enumerate(self.requests):
            if request.states is not None and request.tokens:
                request.states.append(states[at : at + 1])
        followers = [self._follow(number) for number in range(len(self.followers))]
        look_ahead = partial(self.runner.look_ahead, self.requests)
        self.step = Step(self.slot_index, self.power, states, followers, look_ahead)
        if is_whole:
            return self.steering.apply(logits, self.step)
        return logits.index_copy_(0, self.rows, self.steering.apply(logits[self.rows], self.step))

    def observe(self, tokens: Tensor) -> None:
        self.steering.observe(tokens if len(tokens) == len(self.requests) else tokens[self.rows], self.step)

    def release(self, request: Request) -> None:
        self.steering.release(self.slots.pop(request))
        for follower, shadow in zip(self.followers, self.shadows.pop(request), strict=True):
            shadow.error = request.error
            follower.remove(shadow)

    def _admit(self, reading: Reading, new: dict[int, Request]) -> None:
        requests, window, taken = list(new.values()), self.steering.prompt_window, set(self.slots.values())
        slots = [slot for _, slot in zip(requests, (slot for slot in count() if slot not in taken), strict=False)]
        self.slots |= zip(requests, slots, strict=True)
        rows, lengths = upload([list(new), [[len(each.prompt_ids)] for each in requests]], reading.ends.device)
        back = torch.arange(window - 1, -1, -1, device=rows.device)
        is_real = back < lengths
        states = self._states(reading, reading.ends[rows, None] - back * is_real).where(is_real[..., None], 0)
        prompts, controls = [each.prompt_ids for each in requests], [each.control for each in requests]
        self.steering.admit(Admission(slots, prompts, controls, states, is_real))
        for request, own in zip(requests, states, strict=True):
            if request.states is not None:
                request.states.append(own[-len(request.prompt_ids) :])
            self.shadows[request] = [  # each shares the request's list of tokens
                Request(model, prompt(request.prompt_ids), request.settings, tokens=request.tokens)
                for model, prompt in self.steering.followers
            ]
            for follower, shadow in zip(self.followers, self.shadows[request], strict=True):
                follower.add(shadow)

    def _states(self, reading: Reading, places: Tensor) -> Tensor:
        layers: Sequence[int] = self.steering.layers
        if not layers:
            return reading.logits.new_empty(*places.shape, 0)
        return side_by_side({layer: reading.hidden[layer][places] for layer in layers}, layers)

    def _follow(self, number: int) -> Tensor:
        reading = self.followers[number].run(AT_ONCE)
        assert reading is not None
        shadows = [self.shadows[request][number] for request in self.requests]
        if shadows == reading.requests:
            return reading.logits
        place = {shadow: at for at, shadow in enumerate(reading.requests)}
        return reading.logits[upload([[place[shadow] for shadow in shadows]], reading.logits.device)[0]]
