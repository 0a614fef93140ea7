"""Frozen linear layers on PyTorch's oneDNN kernels, the ones that `torch.compile` uses when it freezes a model."""

from functools import cached_property

import torch
from torch import Tensor, nn

from lit_ctg.models.hardware import Placement, has_fast_bfloat16, has_onednn

USUAL_ROWS = 64  # a hint for the layout


class PackedLinear(nn.Module):
    """The stock layer lays out its weight on every call, which costs more than the product at decoding's batches."""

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
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, self.then[0], [], self.then[1])


def linear_for(placement: Placement) -> type[PackedLinear] | None:
    """None where the stock layer is the fastest."""
    is_fast_half = placement.dtype == torch.bfloat16 and has_fast_bfloat16(placement.device)
    return PackedLinear if has_onednn(placement.device) and (placement.dtype == torch.float32 or is_fast_half) else None
