"""Frozen linear layers for x86 CPUs."""

import math
from collections.abc import Callable
from functools import cache, cached_property

import torch
from torch import Tensor, nn

from lit_ctg.models.hardware import Placement, has_fast_bfloat16, has_onednn

USUAL_ROWS = 64  # a hint for the layout
BLOCK, FEW_ROWS = 64, 6  # for so few rows, reading the weight is the work, and converting it would only add to that
WIDENED_WEIGHTS = 3 << 18  # so many stay in the processor's cache between their conversion and their use


class PackedLinear(nn.Module):
    """On the oneDNN kernels that `torch.compile` uses when it freezes a model.

    The stock layer lays out its weight on every call, which costs more than the product at decoding's batches.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), USUAL_ROWS)
        self.bias = None if bias is None else bias.detach()
        self.then = "none", ""  # oneDNN's name for an activation to apply in the same pass, and its variant

    @cached_property
    def weight(self) -> Tensor:
        """For the few architectures that read a layer's weight themselves."""
        return self.packed.to_dense()

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(
            inputs, self.packed, self.bias, self.then[0], [], self.then[1]
        )


class WidenedLinear(nn.Module):
    """For a CPU that only emulates bfloat16. The weight stays in it, in blocks of outputs, and sums are in float32."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.outputs, self.bias = len(weight), None if bias is None else bias.detach()
        whole = nn.functional.pad(weight.detach(), (0, 0, 0, -len(weight) % BLOCK)) if len(weight) % BLOCK else weight
        self.blocks = whole.detach().unflatten(0, (-1, BLOCK)).transpose(1, 2).contiguous()  # [blocks, inputs, BLOCK]

    @cached_property
    def weight(self) -> Tensor:
        return self.blocks.transpose(1, 2).flatten(0, 1)[: self.outputs]

    def forward(self, inputs: Tensor) -> Tensor:
        count, width, _ = self.blocks.shape
        rows = inputs.reshape(1, -1, width)
        if 0 < rows.shape[1] <= FEW_ROWS and not rows.requires_grad:  # a weighted sum of the blocks' lines
            bags, weights = _bags(count, width, rows.shape[1]), rows.expand(count, -1, -1).flatten()
            products = torch.embedding_bag(self.blocks.view(-1, BLOCK), *bags, False, 0, False, weights)[0]
        else:
            wide, parts = rows.float(), self.blocks.split(2 * math.ceil(WIDENED_WEIGHTS / (2 * width * BLOCK)))
            products = torch.cat([wide.expand(len(part), -1, -1).bmm(part.float()).to(rows.dtype) for part in parts])
        outputs = products.view(count, rows.shape[1], BLOCK).transpose(0, 1).reshape(*inputs.shape[:-1], count * BLOCK)
        outputs = outputs if count * BLOCK == self.outputs else outputs[..., : self.outputs].contiguous()
        return outputs if self.bias is None else outputs.add_(self.bias)


@cache
def _bags(blocks: int, width: int, rows: int) -> tuple[Tensor, Tensor]:
    lines = torch.arange(blocks * width, dtype=torch.int32).view(blocks, 1, width).expand(-1, rows, -1).flatten()
    return lines, torch.arange(0, len(lines), width, dtype=torch.int32)


def linear_for(placement: Placement) -> Callable[[Tensor, Tensor | None], nn.Module] | None:
    """None where the stock layer is the fastest."""
    if not has_onednn(placement.device) or placement.dtype not in (torch.float32, torch.bfloat16):
        return None
    return PackedLinear if placement.dtype == torch.float32 or has_fast_bfloat16(placement.device) else WidenedLinear
