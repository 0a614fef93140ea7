"""For a model whose cache cannot be paged. Prompts that wait start a padded batch, beside those that are running."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lit_ctg.engine.requests import Batch, Output, Request
from lit_ctg.engine.runner import Pace, Reading, layers_of
from lit_ctg.models.hardware import upload
from lit_ctg.models.pretrained import by_length

BATCH_TOKENS = 32_768  # long prompts go in smaller batches, which bounds the padding's memory


@dataclass
class _Running:
    batch: Any
    requests: list[Request]


class PaddedRunner:
    def __init__(self, make_batch: Callable[[], Batch], device: torch.device, is_alone: bool) -> None:
        self.make_batch, self.device, self.most_rows = make_batch, device, 1 if is_alone else BATCH_TOKENS
        self.waiting: list[Request] = []
        self.running: list[_Running] = []
        self.live: set[Request] = set()
        self.waited = 0

    def add(self, request: Request) -> None:
        self.waiting.append(request)
        self.live.add(request)

    def remove(self, request: Request) -> None:
        self.live.remove(request)
        self.running = self.running if self.live else []

    def run(self, pace: Pace) -> Reading:
        self.waiting = [request for request in self.waiting if request in self.live]
        self.running = [running for running in self.running if self._close_up(running)]
        layers, window = layers_of(self.live), max(request.prompt_window for request in self.live)
        tokens = upload([[request.tokens[-1] for request in each.requests] for each in self.running], self.device)
        outputs = [running.batch.step(own, layers) for running, own in zip(self.running, tokens, strict=True)]
        # Each batch costs a pass of its own, so one starts when it is as large as the rest, or has waited enough.
        self.waited += bool(self.waiting)
        if 2 * len(self.waiting) >= len(self.live) or self.waited > pace.patience * len(self.running) ** 2:
            for group in by_length([request.longest for request in self.waiting], self.most_rows, BATCH_TOKENS):
                self.running.append(new := _Running(self.make_batch(), [self.waiting[at] for at in group]))
                outputs.append(new.batch.start(new.requests, layers, window))
            self.waiting, self.waited = [], 0
        return _joined([request for running in self.running for request in running.requests], outputs, window)

    def look_ahead(self, requests: Sequence[Request], candidates: Tensor) -> Tensor:
        place, found = {request: at for at, request in enumerate(requests)}, dict[int, Tensor]()
        for running in self.running:
            if own := {at: place[request] for at, request in enumerate(running.requests) if request in place}:
                (rows,) = upload([list(own.values())], self.device)
                states = running.batch.look_ahead(list(own), candidates[rows], requests[0].layers)
                found |= dict(zip(own.values(), states, strict=True))
        return torch.stack([found[at] for at in range(len(requests))])

    def _close_up(self, running: _Running) -> bool:
        """Whether any row is left. The last rows take the places of finished ones, so the cache moves little."""
        going = [at for at, request in enumerate(running.requests) if request in self.live]
        if 0 < len(going) < len(running.requests):
            index = [at if running.requests[at] in self.live else going.pop() for at in range(len(going))]
            running.batch.keep(upload([index], self.device)[0])
            running.requests = [running.requests[at] for at in index]
        return running.requests[0] in self.live


def _joined(requests: list[Request], outputs: list[Output], window: int) -> Reading:
    logits = outputs[0].logits if len(outputs) == 1 else torch.cat([output.logits for output in outputs])
    hidden = {}
    for layer in outputs[0].hidden:
        parts = (output.hidden[layer] for output in outputs)
        hidden[layer] = torch.cat([pad(part, (0, 0, window - part.shape[1], 0)) for part in parts]).flatten(0, 1)
    return Reading(requests, logits, hidden, torch.arange(1, len(requests) + 1, device=logits.device) * window - 1)
