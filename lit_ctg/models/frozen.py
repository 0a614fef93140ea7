"""Faster layers for a model that will only run forwards. Each stands in for a stock one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import NewGELUActivation
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D

from lit_ctg.models.hardware import widened
from lit_ctg.models.linear import PackedLinear

ATTENTION = "lit_ctg"  # its name among transformers' implementations
WIDENED_KEYS = 2**17  # so many numbers stay in the processor's cache between their conversion and their use


def speed_up(module: nn.Module, linear: Callable[[Tensor, Tensor | None], nn.Module] | None = None) -> None:
    for name, child in module.named_children():
        if linear and type(child) in (nn.Linear, Conv1D):
            weight, bias = child.get_parameter("weight"), child._parameters["bias"]
            setattr(module, name, linear(weight.T if type(child) is Conv1D else weight, bias))
        elif type(child) is NewGELUActivation:  # eight tensor operations, against one
            setattr(module, name, nn.GELU(approximate="tanh"))
        else:
            speed_up(child, linear)
    parts: Any = module
    is_gpt2 = type(module).__name__ == "GPT2MLP" and getattr(parts.act, "approximate", "") == "tanh"
    if is_gpt2 and isinstance(parts.c_fc, PackedLinear):
        parts.c_fc.then, parts.act = ("gelu", "tanh"), nn.Identity()


def _attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> Any:
    """An engine may pass its own. On a CPU, torch's half-precision attention is slower than converting and back."""
    if paged := kwargs.get("paged_attention"):
        if (mask is not None and mask.numel() > 1) or kwargs.get("position_bias") is not None:
            raise ValueError("This model makes a mask or a bias of its own, which paged attention would ignore.")
        return paged(module, query, key, value, kwargs.get("scaling")), None
    if not query.is_cpu or value.dtype.itemsize > 2:
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    if mask is not None:
        mask = (mask.float() if mask.is_floating_point() else mask).expand(len(query), -1, -1, -1)
    size, outputs = len(query) if query.requires_grad else max(1, WIDENED_KEYS // key[0].numel()), []
    with torch.autocast("cpu", enabled=False):
        for rows in (slice(at, at + size) for at in range(0, len(query), size)):
            inputs = query[rows].float(), key[rows].float(), value[rows].float(), None if mask is None else mask[rows]
            outputs.append(sdpa_attention_forward(module, *inputs, **kwargs)[0].to(value.dtype))
    return torch.cat(outputs), None


def replace_attention(model: Any) -> None:
    is_causal_or_encoder = not model.config.is_encoder_decoder  # T5 adds a bias in its own precision
    if model.config._attn_implementation == "sdpa" and model._supports_attention_backend and is_causal_or_encoder:
        AttentionInterface.register(ATTENTION, _attention)
        AttentionMaskInterface.register(ATTENTION, sdpa_mask)
        model.set_attn_implementation(ATTENTION)


def centre_logits(head: nn.Linear) -> None:
    """Shift each row of logits to mean zero, which leaves the softmax as it is.

    GPT-2's logits lie near -100, where bfloat16 counts in steps of 0.5.
    """
    if not hasattr(head, "centre"):
        head.register_buffer("centre", centre := head.weight.mean(0, dtype=torch.float32), persistent=False)
        head.weight = nn.Parameter((head.weight - centre).to(head.weight.dtype), requires_grad=False)


def restore_logits(head: nn.Module, centre: Tensor) -> None:
    """Undo that shift in float32, since a repetition penalty reads each logit's size and sign."""
    head.register_forward_hook(lambda _, inputs, logits: widened(logits).add_(inputs[0].to(centre) @ centre[:, None]))
