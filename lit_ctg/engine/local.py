"""The local engine. At each step finished requests leave, waiting ones join, and the others get a token."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_ctg.engine.detokenizer import Detokenizer
from lit_ctg.engine.probing import runner_for
from lit_ctg.engine.requests import Batch, Request
from lit_ctg.engine.runner import BULK, Pace, Reading
from lit_ctg.engine.sampler import Sampler, logprobs_of
from lit_ctg.engine.sampling import FAILED
from lit_ctg.engine.steered import Steered
from lit_ctg.models.abilities import Rules
from lit_ctg.models.hardware import inference
from lit_ctg.models.language import LanguageModel
from lit_ctg.models.memory import free_memory

CACHE_SHARE = 0.4  # of the memory that is free. The rest is for a pass, and for any further model


@dataclass
class _Running:
    detokenizer: Detokenizer
    rules: Rules | None  # the model's own, as logits processors


class Engine:
    """Owns one model's cache."""

    def __init__(
        self,
        backbone: LanguageModel,
        batch_size: int,
        pace: Pace = BULK,
        batch: Callable[[], Batch] | None = None,
        is_alone: bool = False,
    ) -> None:
        """With `is_alone`, each request has passes of its own."""
        self.backbone, self.batch_size, self.pace = backbone, batch_size, pace
        self.runner = runner_for(backbone, "alone" if is_alone else None, batch)
        # Inference mode is faster, but a method's own batch may take gradients.
        self.mode: Callable[[], Any] = nullcontext if batch else torch.inference_mode
        self.token_budget = int(CACHE_SHARE * free_memory(backbone.placement.device) / backbone.bytes_per_token)
        self.reserved = 0  # tokens that the running requests may come to, so that none is ever set aside
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, _Running] = {}
        self.steered: dict[Hashable, Steered] = {}
        self.sampler: Sampler | None = None

    def submit(self, request: Request) -> None:
        self.waiting.append(request)

    def abort(self, request: Request) -> None:
        request.cancel()
        if request in self.running:
            with self.mode():
                self._leave(request)

    def step(self) -> list[Request]:
        """The requests that got a token, or failed."""
        with inference(), self.mode():
            self._admit()
            if not (self.running and (reading := self.runner.run(self.pace))):
                return []
            if not self.sampler or self.sampler.requests != reading.requests:
                self.sampler = self._arrange(reading)
            for steered in self.steered.values():
                reading = reading._replace(logits=steered.apply(reading))
            requests, logits = reading.requests, reading.logits.contiguous()
            for at, request in enumerate(requests):
                if rules := self.running[request].rules:
                    logits[at : at + 1] = rules(request.tokens, logits[at : at + 1])
            tokens = self.sampler(logits)
            valid = tokens.clamp(min=0)
            for steered in self.steered.values():
                steered.observe(valid)
            self._note_logprobs(requests, logits, valid)
            for request, token in zip(requests, tokens.tolist(), strict=True):
                self._append(request, token)
        return requests

    def _admit(self) -> None:
        for request in [request for request in self.running if request.finish_reason]:  # cancelled
            self._leave(request)
        while self.waiting and len(self.running) < self.batch_size:
            request, backbone = self.waiting[0], self.backbone
            if self.running and self.reserved + request.longest > self.token_budget:
                return
            if not self.waiting.popleft().finish_reason:
                context = [] if backbone.config.is_encoder_decoder else request.prompt_ids
                rules = backbone.rules(request.prompt_ids, request.settings)
                self.running[request] = _Running(Detokenizer(backbone.tokenizer, context), rules)
                self.reserved += request.longest
                self.runner.add(request)

    def _arrange(self, reading: Reading) -> Sampler:
        rows = defaultdict(list)
        for at, request in enumerate(reading.requests):
            if steering := request.steering:
                if steering.key not in self.steered:
                    self.steered[steering.key] = Steered(steering, self.runner)
                rows[steering.key].append(at)
        self.steered = {key: self.steered[key] for key in rows}
        for key, steered in self.steered.items():
            steered.arrange(reading, rows[key])
        return Sampler(self.backbone, reading.requests, reading.logits)

    def _note_logprobs(self, requests: list[Request], logits: Tensor, tokens: Tensor) -> None:
        if counts := [count for request in requests if (count := request.settings.logprobs) is not None]:
            for request, found in zip(requests, logprobs_of(logits, tokens, max(counts)), strict=True):
                if request.settings.logprobs is not None and found.logprob > -float("inf"):
                    request.logprobs.append(found._replace(top=found.top[: request.settings.logprobs]))

    def _append(self, request: Request, token: int) -> None:
        detokenizer, is_end = self.running[request].detokenizer, token in self.backbone.end_ids
        if token == FAILED:
            request.finish_reason = "error"
            request.error = "No token has a finite score. Try --dtype float32 or fewer bans."
        else:
            request.tokens.append(token)
            if not is_end:
                detokenizer.add(token)
            if is_end or (request.until and request.until(request.tokens)):
                request.finish_reason = "stop"
            elif len(request.tokens) == request.settings.max_new_tokens:
                request.finish_reason = "length"
        request.settle(detokenizer.text)
        if request.finish_reason:
            self._leave(request)

    def _leave(self, request: Request) -> None:
        del self.running[request]
        self.reserved -= request.longest
        self.runner.remove(request)
        if request.steering and (steered := self.steered.get(request.steering.key)) and request in steered.slots:
            steered.release(request)
