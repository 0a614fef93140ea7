"""Frozen linear layers on PyTorch's oneDNN kernels, the ones that `torch.compile` uses when it freezes a model."""

from functools import cached_property

import torch
from torch import Tensor, nn

from lit_ctg.models.hardware import Placement, has_fast_bfloat16, has_onednn

USUAL_ROWS = 64  # a hint for the layout
MIDDLE = 64  # of a digit in base 128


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


class Int8Linear(nn.Module):
    """Weights in 8 bits, with a scale for each output.

    The kernel takes its inputs in 8 bits too, which more than doubles GPT-2's perplexity: a few features dwarf the
    rest. So each token's inputs go in as two digits of 7 bits, for one reading of the weights. With 8 bits, the sums
    would also saturate on a CPU that lacks VNNI.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.scales = weight.detach().abs().amax(dim=1).clamp(min=1e-30) / 127
        rounded = (weight.detach() / self.scales[:, None]).round_().to(torch.int8).contiguous()
        self.packed = torch.ops.onednn.qlinear_prepack(rounded, [USUAL_ROWS, weight.shape[1]])
        self.zeros, self.bias = torch.zeros(len(weight), dtype=torch.long), None if bias is None else bias.detach()

    @cached_property
    def weight(self) -> Tensor:
        return self.packed.to_dense().T * self.scales[:, None]

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        step = rows.abs().amax(dim=1, keepdim=True).div_(63 * 128).clamp_(min=1e-30)
        counts = (rows / step).add_(128 * MIDDLE + MIDDLE + 0.5).to(torch.int16)
        digits = torch.cat([counts >> 7, counts & 127]).to(torch.uint8)
        high, low = torch.ops.onednn.qlinear_pointwise(
            digits, 1.0, MIDDLE, self.packed, self.scales, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        ).view(2, len(rows), len(self.scales))
        outputs = low.add(high, alpha=128).mul_(step).view(*inputs.shape[:-1], len(self.scales))
        return outputs if self.bias is None else outputs.add_(self.bias)


def linear_for(placement: Placement) -> type[PackedLinear | Int8Linear] | None:
    """None where the stock layer is the fastest."""
    if placement.is_int8:
        return Int8Linear
    is_fast_half = placement.dtype == torch.bfloat16 and has_fast_bfloat16(placement.device)
    return PackedLinear if has_onednn(placement.device) and (placement.dtype == torch.float32 or is_fast_half) else None
