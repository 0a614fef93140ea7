"""Faster layers for a model that will only run forwards. Each computes the same function as the one it replaces."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import NewGELUActivation
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D

from lit_ctg.models.hardware import Placement, has_fast_bfloat16


class PackedLinear(nn.Module):
    """A linear layer whose weight is laid out once for oneDNN, as `torch.compile` does when it freezes a model.

    The stock layer repacks its weight on every call, which costs more than the product itself at
    the small batches of decoding.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 64)  # a batch-size hint
        self.bias = None if bias is None else bias.detach()

    @cached_property
    def weight(self) -> Tensor:
        """For the few architectures that read a layer's weight themselves."""
        return self.packed.to_dense()

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")


def can_pack(placement: Placement) -> bool:
    if placement.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if placement.dtype == torch.bfloat16:
        return has_fast_bfloat16(placement.device)
    return placement.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def speed_up(module: nn.Module, pack: bool) -> None:
    for name, child in module.named_children():
        if pack and type(child) is nn.Linear:
            setattr(module, name, PackedLinear(child.weight, child.bias))
        elif pack and type(child) is Conv1D:
            setattr(module, name, PackedLinear(child.weight.T, child.bias))
        elif type(child) is NewGELUActivation:  # eight tensor operations, against one
            setattr(module, name, nn.GELU(approximate="tanh"))
        else:
            speed_up(child, pack)


def _widened_attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> Any:
    if not query.is_cpu or value.dtype.itemsize > 2:
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    mask = mask.float() if mask is not None and mask.is_floating_point() else mask
    with torch.autocast("cpu", enabled=False):
        output, weights = sdpa_attention_forward(module, query.float(), key.float(), value.float(), mask, **kwargs)
    return output.to(value.dtype), weights


def widen_attention(model: Any) -> None:
    """On a CPU, torch's half-precision attention is slower than converting to float32 and back."""
    is_causal_or_encoder = not model.config.is_encoder_decoder  # T5 adds a bias in its own precision
    if model.config._attn_implementation == "sdpa" and model._supports_attention_backend and is_causal_or_encoder:
        AttentionInterface.register("lit_ctg_widened", _widened_attention)
        AttentionMaskInterface.register("lit_ctg_widened", sdpa_mask)
        model.set_attn_implementation("lit_ctg_widened")


def centre_logits(head: nn.Linear) -> None:
    """Shift each row of logits to mean zero, which leaves the softmax as it is.

    GPT-2's logits lie near -100, where bfloat16 counts in steps of 0.5.
    """
    weight = head.weight.float()
    head.weight = nn.Parameter((weight - weight.mean(0)).to(head.weight.dtype), requires_grad=False)
