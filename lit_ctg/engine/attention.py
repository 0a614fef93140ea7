"""Attention over a paged cache, for stock models. T tokens in a pass, H heads, D head size, P tokens in a page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from lit_ctg.engine.pages import PAGE
from lit_ctg.models.hardware import upload, widened

FEW_QUERIES = 24  # on a CPU, up to so many tokens of one text attend faster one by one than after gathering its pages
MOST_QUERIES = 256  # in a row of a group
CPU_WASTE, GPU_WASTE = 48, 4096  # pages of padding that cost as much as one more group
CPU_PAGES, GPU_PAGES = 2048, 16384  # the most in a group, which bounds its memory. Runs of queries get a quarter
Queries = tuple[range, list[int]]  # some of a pass's tokens, and their text's pages


class Piece(NamedTuple):
    """The tokens of one text in a pass."""

    pages: list[int]
    start: int  # how many tokens come before them
    size: int
    is_siblings: bool = False  # whether they are all candidates for one position


class Layer:
    """One layer's keys and values [pages, P, H, D]."""

    def __init__(self, pages: int, keys: Tensor, values: Tensor) -> None:
        """They are like the given ones, [T, H, D]."""
        (_, heads, size), value_size = keys.shape, values.shape[2]
        self.key_lines = keys.new_empty(pages * heads * size, PAGE)
        self.value_lines = values.new_empty(pages * heads * PAGE, value_size)
        if keys.is_cpu:  # a page's keys lie by dimension and its values by token, which is how they are summed
            self.keys = self.key_lines.view(pages, heads, size, PAGE).permute(0, 3, 1, 2)
            self.values = self.value_lines.view(pages, heads, PAGE, value_size).transpose(1, 2)
        else:
            self.keys = self.key_lines.view(pages, PAGE, heads, size)
            self.values = self.value_lines.view(pages, PAGE, heads, value_size)

    def clear(self, pages: int | slice) -> None:
        """Masking would not hide a NaN."""
        self.keys[pages], self.values[pages] = 0, 0


class Cache:
    """A layer's room is allocated when it first attends."""

    def __init__(self) -> None:
        self.layers: dict[nn.Module, Layer] = {}
        self.used = self.cleared = self.capacity = 0  # pages

    def of(self, module: nn.Module, keys: Tensor, values: Tensor) -> Layer:
        if self.cleared < self.used:
            if not (old := self.layers.get(module)) or len(old.keys) < self.used:
                new, kept = Layer(self.capacity, keys, values), slice(self.cleared)
                self.layers[module] = new
                if old:
                    new.keys[kept], new.values[kept] = old.keys[kept], old.values[kept]
            self.layers[module].clear(slice(self.cleared, self.used))
        return self.layers[module]


@dataclass
class Group:
    """R rows of Q queries, each row over N pages."""

    queries: Tensor  # [R, Q], among the pass's tokens
    pages: Tensor  # [R, N]
    positions: Tensor  # [R, Q, 1]
    places: Tensor  # [R, Q, 1]: where each query's own key lies, which for a sibling is beyond its position
    shared: dict[Any, Any] = field(default_factory=dict)  # what several layers need

    def bias(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """[R, Q, N·P]: zero where a query sees a key."""
        if (window, dtype) not in self.shared:
            distance = self.positions - (keys := torch.arange(self.pages.shape[1] * PAGE, device=self.pages.device))
            sees = (distance > 0) & (distance < (window or len(keys))) | (keys == self.places)
            self.shared[window, dtype] = torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, -torch.inf)
        return self.shared[window, dtype]

    def attend(self, query: Tensor, layer: Layer, window: int | None, scale: float) -> Tensor:
        """[R, Q, H, D] from a query of that shape."""
        if query.is_cpu and query.shape[1] == 1:
            return self.attend_in_place(query[:, 0], layer, window, scale)[0, :, None]
        keys, values = (part[self.pages].flatten(1, 2).transpose(1, 2) for part in (layer.keys, layer.values))
        if query.is_cpu:  # its half-precision attention is slower than converting
            query, keys, values = map(widened, (query, keys, values))
        # Heads that share their keys count as further queries, which every kernel takes.
        (rows, count, heads, size), kinds = query.shape, keys.shape[1]
        folded = query.transpose(1, 2).reshape(rows, kinds, -1, size)
        bias = self.bias(window, query.dtype)[:, None]
        bias = bias.repeat(1, 1, heads // kinds, 1) if count > 1 and heads > kinds else bias
        output = scaled_dot_product_attention(folded, keys, values, bias, scale=scale)
        return output.reshape(rows, heads, count, -1).transpose(1, 2)

    def attend_in_place(self, query: Tensor, layer: Layer, window: int | None, scale: float) -> Tensor:
        """[1, R, H, D] from a query [R, H, D], on a CPU.

        Both products are weighted sums of the cache's lines, which `embedding_bag` takes without copying them.
        """
        (rows, heads, size), kinds, count = query.shape, layer.keys.shape[2], self.pages.shape[1]
        if (shape := (heads, kinds, size, scale)) not in self.shared:
            blocks = (self.pages[:, None] * kinds + (torch.arange(heads) * kinds // heads)[:, None]).int()[..., None]
            lines = [(blocks * step + torch.arange(step, dtype=torch.int32)).flatten() for step in (size, PAGE)]
            starts = [
                torch.arange(0, len(own), bag).int() for own, bag in zip(lines, (size, count * PAGE), strict=True)
            ]
            self.shared[shape] = *zip(lines, starts, strict=True), query.new_full((count, 1), scale)
        by_dimension, by_token, scales = self.shared[shape]
        scores = _weighted_sums(layer.key_lines, by_dimension, query.unsqueeze(2) * scales).view(rows, heads, -1)
        weights = scores.add_(self.bias(window, scores.dtype)).softmax(dim=2)
        return _weighted_sums(layer.value_lines, by_token, weights).view(1, rows, heads, -1)


def _weighted_sums(table: Tensor, bags: tuple[Tensor, Tensor], weights: Tensor) -> Tensor:
    return torch.embedding_bag(table, *bags, False, 0, False, weights.flatten())[0]


def _grouped(rows: list[Queries], waste: int, most: int) -> Iterator[list[Queries]]:
    """In groups of a similar size. Single queries stay apart from runs of them."""
    group, padding = list[Queries](), 0
    for row in sorted(rows, key=lambda row: (len(row[0]) > 1, len(row[1])), reverse=True):
        if group:
            is_run, pages = len(group[0][0]) > 1, len(group[0][1])
            padding += pages - len(row[1])
            if padding > waste or len(group) * pages >= most // (4 if is_run else 1) or is_run != (len(row[0]) > 1):
                yield group
                group, padding = [], 0
        group.append(row)
    yield group


class Pass:
    """One forward pass over several texts' tokens, end to end. It stands in for each layer's attention."""

    def __init__(
        self,
        cache: Cache,
        pieces: Sequence[Piece],
        windows: Sequence[int | None],
        device: torch.device,
        copies: dict[int, int],
        *extras: Sequence[int],
    ) -> None:
        """`copies` gives some places in the cache another's content. `extras` are sent to the device with the rest."""
        self.cache, self.windows = cache, windows
        places = np.concatenate([np.arange(piece.start, piece.start + piece.size) for piece in pieces])
        positions, stored, rows = places.copy(), [], []
        for piece, end in zip(pieces, accumulate(piece.size for piece in pieces), strict=True):
            queries = range(end - piece.size, end)
            stored += [
                piece.pages[at // PAGE] * PAGE + at % PAGE for at in range(piece.start, piece.start + piece.size)
            ]
            if piece.is_siblings:
                positions[queries] = piece.start
            most = 1 if device.type == "cpu" and piece.size <= FEW_QUERIES else MOST_QUERIES
            runs = (queries[at : at + most] for at in range(0, piece.size, most))
            rows += [(run, piece.pages[: places[run[-1]] // PAGE + 1]) for run in runs]

        parts: list[Any] = [*extras, positions, *np.divmod(stored, PAGE)]
        parts += [part for side in (copies.keys(), copies.values()) for part in np.divmod(list(side), PAGE)]
        limits = (CPU_WASTE, CPU_PAGES) if device.type == "cpu" else (GPU_WASTE, GPU_PAGES)
        for group in (groups := list(_grouped(rows, *limits))):
            group.sort(key=lambda row: row[0].start)
            count, width = (max(len(row[side]) for row in group) for side in (0, 1))
            # Padding repeats a row's last query, and its first page.
            index = np.array([[*queries, *[queries[-1]] * (count - len(queries))] for queries, _ in group])
            table = [pages + pages[:1] * (width - len(pages)) for _, pages in group]
            parts += index, table, positions[index, None], places[index, None]
        sent = iter(upload(parts, device))
        self.extras, self.positions = [next(sent) for _ in extras], next(sent)
        self.stored, self.targets, self.sources = ((next(sent), next(sent)) for _ in range(3))
        self.groups = [Group(next(sent), next(sent), next(sent), next(sent)) for _ in groups]
        self.has_copies = bool(copies)
        self.is_plain = len(groups) == 1 and count == 1  # one query in each row, in the pass's order

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """[1, T, H, D] from the queries, keys and values [1, H, T, D]."""
        query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
        layer = self.cache.of(module, key, value)
        for part, own in ((layer.keys, key), (layer.values, value)):
            part.index_put_(self.stored, own)  # first, as one text may read what another adds in this pass
            if self.has_copies:
                part[self.targets] = part[self.sources]
        options = layer, self.windows[module.layer_idx], scale or query.shape[-1] ** -0.5
        if self.is_plain:
            group = self.groups[0]
            return (
                group.attend_in_place(query, *options)
                if query.is_cpu
                else group.attend(query[:, None], *options)[None, :, 0]
            )
        output = query.new_empty(*query.shape[:2], value.shape[-1])
        for group in self.groups:
            output[group.queries] = group.attend(query[group.queries], *options).to(output.dtype)
        return output[None]
