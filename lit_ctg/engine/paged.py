"""Continuous batching: one pass reads the newest token of every text, and pieces of the prompts that wait."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lit_ctg.engine.attention import Cache, Pass, Piece
from lit_ctg.engine.pages import PAGE, ROOT, Pages
from lit_ctg.engine.requests import Request
from lit_ctg.engine.runner import Pace, Reading, hidden_of, layers_of, side_by_side
from lit_ctg.models.abilities import attention_windows
from lit_ctg.models.hardware import widened

AGEING = 16  # short prompts go first, and a waiting one counts as so many tokens shorter at each step


@dataclass
class _Text:
    pages: list[int] = field(default_factory=list)
    read: int = 0  # tokens in the cache
    waited: int = 0


@dataclass
class _Plan:
    """Of one pass."""

    ids: list[int] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    ends: dict[Request, int] = field(default_factory=dict)
    copies: dict[int, int] = field(default_factory=dict)
    borrowed: list[int] = field(default_factory=list)  # pages that are needed until its end


class PagedRunner:
    def __init__(self, model: Any) -> None:
        self.model, self.device, self.windows = model, model.device, attention_windows(model.config) or []
        self.pages, self.cache = Pages(), Cache()
        self.texts: dict[Request, _Text] = {}
        self.no_mask = torch.zeros(1, 1, 1, 1, dtype=model.dtype, device=self.device)  # so the model builds none

    def add(self, request: Request) -> None:
        self.texts[request] = _Text()

    def remove(self, request: Request) -> None:
        pages = self.texts.pop(request).pages
        self.pages.release(pages)
        if request.error:  # its pages may hold NaN, which would spoil the next texts to use them
            for page in filter(self.pages.unused.__contains__, pages):
                self.pages.tokens[page] = []
                for layer in self.cache.layers.values():
                    layer.clear(page)

    def run(self, pace: Pace) -> Reading | None:
        plan = _Plan()
        for request in self.texts:
            if request.tokens:
                self._read(plan, request, request.tokens[-1:])
        self._prefill(plan, pace.cpu_tokens if self.device.type == "cpu" else pace.gpu_tokens)
        layers, one = layers_of(plan.ends), self._pass(plan, plan.ids, list(plan.ends.values()))
        ids, ends = one.extras
        if not plan.ends:
            self._forward(self.model.base_model, one, ids, [])
            return None
        output = self._forward(self.model, one, ids, layers, logits_to_keep=ends)
        hidden = {layer: states[0] for layer, states in hidden_of(output, layers).items()}
        return Reading(list(plan.ends), widened(output.logits[0]), hidden, ends)

    def look_ahead(self, requests: Sequence[Request], candidates: Tensor) -> Tensor:
        plan, count, layers = _Plan(), candidates.shape[1], requests[0].layers
        for text in map(self.texts.__getitem__, requests):
            spare = [self.pages.take(ROOT) for _ in range(len(text.pages) * PAGE, text.read + count, PAGE)]
            plan.borrowed += spare
            plan.pieces.append(Piece(text.pages + spare, text.read, count, is_siblings=True))
        output = self._forward(self.model.base_model, self._pass(plan), candidates.flatten(), layers)
        return side_by_side(hidden_of(output, layers), layers).view(*candidates.shape, -1)

    def _prefill(self, plan: _Plan, budget: float) -> None:
        def unread(request: Request) -> int:
            return len(request.prompt_ids) - self.texts[request].read - AGEING * self.texts[request].waited

        left = budget
        finished: dict[tuple[int, ...], Request] = {}
        for request in sorted((request for request in self.texts if not request.tokens), key=unread):
            text, ids, window = self.texts[request], request.prompt_ids, request.prompt_window
            text.waited += 1
            if not text.read and (twin := finished.get((window, *ids))):  # samples of one prompt share its pass
                self._share(plan, text, self.texts[twin].pages, len(ids))
                plan.ends[request] = plan.ends[twin]
            elif left > 0:
                last = max(0, len(ids) - window)  # the window is read in one piece, for its states
                pages, known = ([], text.read) if text.read else self.pages.match(ids[:last])
                end = len(ids) if known + left > last else int(known + left)
                # A piece of a long prompt would only hold up the short ones that end in this pass.
                if end == len(ids) or not finished:
                    self._share(plan, text, pages, known)
                    self._read(plan, request, ids[known:end])
                    finished |= {(window, *ids): request} if end == len(ids) else {}
                    text.waited = 0
                left -= end - known

    def _share(self, plan: _Plan, text: _Text, pages: list[int], length: int) -> None:
        """Start from an opening that is cached. Whole pages are shared, and a part of one is copied."""
        for page in pages:
            self.pages.hold(page)
        text.pages += pages[: length // PAGE]
        text.read = length
        for source in pages[length // PAGE :]:
            plan.borrowed.append(source)
            page = self._extend(text)
            self.pages.tokens[page] = self.pages.tokens[source][: length % PAGE]
            for at in range(length % PAGE):  # the source may itself be copied in this pass
                plan.copies[page * PAGE + at] = plan.copies.get(source * PAGE + at, source * PAGE + at)

    def _extend(self, text: _Text) -> int:
        text.pages.append(self.pages.take(text.pages[-1] if text.pages else ROOT))
        return text.pages[-1]

    def _read(self, plan: _Plan, request: Request, ids: list[int]) -> None:
        text = self.texts[request]
        for at, token in enumerate(ids, start=text.read):
            self.pages.tokens[text.pages[-1] if at % PAGE else self._extend(text)].append(token)
        plan.pieces.append(Piece(text.pages, text.read, len(ids)))
        plan.ids += ids
        text.read += len(ids)
        if text.read >= len(request.prompt_ids):
            plan.ends[request] = len(plan.ids) - 1

    def _pass(self, plan: _Plan, *extras: list[int]) -> Pass:
        cache = self.cache
        cache.cleared, cache.used = cache.used, len(self.pages)
        if cache.used > cache.capacity:  # on a CPU, a page takes no memory until it is used
            cache.capacity = max(cache.used * 5 // 4, sum(request.longest // PAGE + 1 for request in self.texts))
        self.pages.release(plan.borrowed)
        return Pass(cache, plan.pieces, self.windows, self.device, plan.copies, *extras)

    def _forward(self, model: Any, one: Pass, ids: Tensor, layers: Sequence[int], **options: Any) -> Any:
        return model(
            input_ids=ids[None],
            position_ids=one.positions[None],
            attention_mask=self.no_mask,
            use_cache=False,
            output_hidden_states=list(layers) or False,
            paged_attention=one,
            **options,
        )
