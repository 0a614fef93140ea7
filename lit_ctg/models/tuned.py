"""A pretrained model that is being fine-tuned, whole or through LoRA."""

import re
from copy import deepcopy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_ctg.errors import UserError, first_line, require
from lit_ctg.files import atomic
from lit_ctg.models.frozen import replace_attention, speed_up
from lit_ctg.models.pretrained import Pretrained


def trainable(origin: Pretrained, lora_rank: int = 0, dropout: float | None = None, **options: Any) -> Any:
    """A copy whose `state_dict` holds only what trains. Token embeddings do not: a small corpus moves few of them."""
    if dropout is not None:
        options |= {name: dropout for name in vars(origin.config) if re.search(r"dropout(_rate)?$|pdrop$", name)}
    model = origin.load(**options)
    speed_up(model)
    replace_attention(model)
    for table in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        table.requires_grad_(False)
    if lora_rank:
        peft = require("peft", "lora")
        layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
        # Fused experts are no layers. peft would wrap them too, for any layer that is named as theirs once were.
        if any(weight.ndim == 3 and "experts" in name for name, weight in model.named_parameters()):
            layers = {name: layer for name, layer in layers.items() if not re.search("mlp|feed_forward|moe", name)}
        head = model.get_output_embeddings()
        adapter = peft.LoraConfig(
            r=lora_rank,
            lora_alpha=2 * lora_rank,
            target_modules=[name for name, layer in layers.items() if layer is not head],
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        )
        try:
            peft.inject_adapter_in_model(adapter, model)
        except ValueError as error:
            raise UserError(f"{origin.name} cannot take LoRA: {first_line(error)} Set lora_rank to 0.") from None
    return omitting_frozen(model)


def omitting_frozen(model: Any) -> Any:
    """Leave a pretrained module's frozen weights out of checkpoints."""
    names = [name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad]
    model.register_state_dict_post_hook(lambda *given: _omit(names, *given))
    model.register_load_state_dict_pre_hook(partial(_supply, names))
    return model


def _omit(names: list[str], model: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name in names:
        del state[prefix + name]


def _supply(names: list[str], model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state.update({prefix + name: model.get_parameter(name) for name in names})


def _merged(tuned: Any) -> dict[str, Tensor]:
    """The weight of each layer that has an adapter, with the adapter added."""
    adapted = ((name, layer) for name, layer in tuned.named_modules() if hasattr(layer, "get_delta_weight"))
    return {f"{name}.weight": layer.base_layer.weight + layer.get_delta_weight("default") for name, layer in adapted}


def as_stock(stock: Any, tuned: nn.Module) -> Any:
    """Write the trained weights into a stock copy of the same model, with LoRA merged."""
    with torch.no_grad(), torch.autocast(stock.device.type, enabled=False):
        changed = {name: weight for name, weight in tuned.named_parameters() if weight.requires_grad} | _merged(tuned)
        for name, weight in stock.named_parameters():
            if name in changed:
                weight.copy_(changed[name])
    return stock


def frozen_copy(tuned: nn.Module, dtype: torch.dtype) -> Any:
    """The model as it is now, with LoRA merged. Weights that have this precision already are shared, not copied."""
    with torch.no_grad(), torch.autocast(next(tuned.parameters()).device.type, enabled=False):
        copy = deepcopy(tuned, {id(weight): nn.Parameter(weight.to(dtype), False) for weight in tuned.parameters()})
        for name, weight in _merged(tuned).items():
            place = name.removesuffix(".weight")
            layer: Any = copy.get_submodule(place).base_layer
            layer.weight = nn.Parameter(weight.to(dtype), False)
            copy.set_submodule(place, layer)
    return copy.eval()


def save_stock(model: Any, tokenizer: Any, folder: Path) -> None:
    """A folder that `from_pretrained` opens. No file in it is ever half written."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent) as drafts:
        model.save_pretrained(drafts)
        tokenizer.save_pretrained(drafts)
        for file in Path(drafts).iterdir():
            with atomic(folder / file.name) as draft:
                file.replace(draft)


class BothWays(nn.Module):
    """The first layers of a causal model, as an encoder in which every token sees every other."""

    def __init__(self, origin: Pretrained, layers: int, dropout: float | None) -> None:
        super().__init__()
        self.layers = omitting_frozen(trainable(origin, dropout=dropout, num_hidden_layers=layers).base_model).train()

    def forward(self, ids: Tensor, is_real: Tensor) -> Tensor:
        """[B, L, D], for ids that are padded on the right."""
        mask = torch.where(is_real, 0, -1e4).to(self.layers.dtype)[:, None, None].expand(-1, 1, ids.shape[1], -1)
        return self.layers(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state
