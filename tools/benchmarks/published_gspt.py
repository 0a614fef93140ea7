"""GSPT-CVAE's work as published: a loop over windows, a dense matrix, and one text at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, normalize
from transformers import DynamicCache


@torch.no_grad()
def adjacency(features: Tensor, threshold: float, widest: int) -> tuple[Tensor, list[int]]:
    """A, and the width of each window."""
    count, width, widths = len(features), 3, []
    matrix = features.new_zeros(count, count)
    for start in range(count - 1):
        window = slice(start, min(start + width, count))
        units = normalize(features[window])
        cosines = (units @ units.T).fill_diagonal_(0)
        matrix[window, window] = cosines.clamp(min=0)
        widths.append(width)
        mean = cosines.sum() / (len(units) * (len(units) - 1))
        width = min(width + 1, widest) if mean > threshold else max(width - 1, 2)
    return matrix, widths


def normalised(matrix: Tensor) -> Tensor:
    looped = matrix + torch.eye(len(matrix))
    scale = looped.sum(dim=1).rsqrt()
    return scale[:, None] * looped * scale


def encode(encoder: Any, features: Tensor, threshold: float, widest: int) -> Tensor:
    """One text's merged vector."""
    mixing = normalised(adjacency(features, threshold, widest)[0])
    states = mixing @ (mixing @ features @ encoder.first.weight.T).relu() @ encoder.second.weight.T
    return gelu(states @ encoder.merge.vector).softmax(dim=0) @ states


@torch.no_grad()
def generate(module: Any, prompt: str, tokens: int, temperature: float, top_k: int, top_p: float) -> list[int]:
    """With a cache, as the authors have it. The latent is projected, and its slot joined on, for every token."""
    latent, model, prompt_ids = module.latent, module.model, module.backbone.plain_ids([prompt])[0]
    features = module.table[[*prompt_ids, module.end]] / latent.scale
    prior = latent.to_prior(encode(latent.encoder, features, float(latent.threshold), latent.network.widest)[None])
    z, ids, written, past = prior.draw(torch.randn_like(prior.mean)), module.opening(prompt_ids), [], []
    for _ in range(tokens):
        conditioning, before = module.bridge(z), past[0][0].shape[2] if past else 0
        cache = conditioning.fill(DynamicCache(), model.dtype)
        for layer, (keys, values) in enumerate(past):
            cache.update(keys, values, layer)
        output = model(
            inputs_embeds=module.table[ids][None] + conditioning.added,
            position_ids=torch.arange(before, before + len(ids))[None],
            attention_mask=torch.ones(1, 1 + before + len(ids)),
            cache=cache,
            output_hidden_states=True,
        )
        past = [(layer.keys[:, :, 1:], layer.values[:, :, 1:]) for layer in cache.layers]
        logits = module.bridge.favour(output.logits[:, -1], output.hidden_states[-1][:, -1], z, latent.words)[0]
        logits = (logits / temperature).masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
        chances, order = logits.softmax(dim=0).sort(descending=True)
        ids = [int(order[torch.multinomial(chances * (chances.cumsum(dim=0) - chances < top_p), 1)])]
        written += ids
    return written
