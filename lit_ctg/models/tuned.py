"""A pretrained model that is being fine-tuned, whole or through LoRA."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from lit_ctg.errors import require
from lit_ctg.files import atomic
from lit_ctg.models.frozen import speed_up, widen_attention
from lit_ctg.models.pretrained import Pretrained


def trainable(origin: Pretrained, lora_rank: int = 0) -> Any:
    """A copy whose `state_dict` holds only what trains. Token embeddings do not: a small corpus moves few of them."""
    model = origin.load()
    speed_up(model, pack=False)
    widen_attention(model)
    for table in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        table.requires_grad_(False)
    if lora_rank:
        peft = require("peft", "lora")
        is_transposed = any(type(layer).__name__ == "Conv1D" for layer in model.modules())
        adapter = peft.LoraConfig(
            r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear", fan_in_fan_out=is_transposed
        )
        peft.inject_adapter_in_model(adapter, model)
    model.register_state_dict_post_hook(_omit_frozen)
    model.register_load_state_dict_pre_hook(_supply_frozen)
    return model


def _frozen(model: nn.Module, prefix: str) -> dict[str, Tensor]:
    weights = model.named_parameters(remove_duplicate=False)
    return {prefix + name: weight for name, weight in weights if not weight.requires_grad}


def _omit_frozen(model: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name in _frozen(model, prefix):
        del state[name]


def _supply_frozen(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state.update(_frozen(model, prefix))


def as_stock(stock: Any, tuned: nn.Module) -> Any:
    """Write the trained weights into a stock copy of the same model, with LoRA merged."""
    with torch.no_grad(), torch.autocast(stock.device.type, enabled=False):
        changed = {name: weight for name, weight in tuned.named_parameters() if weight.requires_grad}
        for name, layer in tuned.named_modules():
            if hasattr(layer, "get_delta_weight"):
                changed[f"{name}.weight"] = layer.base_layer.weight + layer.get_delta_weight("default")
        for name, weight in stock.named_parameters():
            if name in changed:
                weight.copy_(changed[name])
    return stock


def save_stock(model: Any, tokenizer: Any, folder: Path) -> None:
    """A folder that `from_pretrained` opens. No file in it is ever half written."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent) as drafts:
        model.save_pretrained(drafts)
        tokenizer.save_pretrained(drafts)
        for file in Path(drafts).iterdir():
            with atomic(folder / file.name) as draft:
                file.replace(draft)
