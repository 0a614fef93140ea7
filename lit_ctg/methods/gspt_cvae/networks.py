"""The encoder, the prior and posterior, and the way into the decoder. N nodes, B texts, Z latent dimensions."""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm, gelu

from lit_ctg.errors import require
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.pairs import Pair
from lit_ctg.methods.gspt_cvae.graph import Graph, build_graph, calibrate
from lit_ctg.methods.gspt_cvae.losses import Gaussian
from lit_ctg.methods.gspt_cvae.options import LatentNetwork
from lit_ctg.models.conditioning import Conditioning, slot_shape
from lit_ctg.models.hardware import widened
from lit_ctg.models.tuned import BothWays

CALIBRATION_TEXTS = 64
EMBEDDING_GAIN, GATE_GAIN = 0.1, 10  # these only change how fast AdamW moves each
warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")


@cache
def geometric(name: str) -> Any:
    # On import, PyG 2.8 scripts two classes that are not used here, and torch 2.16 has no TorchScript.
    with patch.object(torch.jit, "script", lambda unscripted: unscripted, create=True):
        return require(f"torch_geometric.{name}", "gspt")


def normalised(graph: Graph) -> tuple[Tensor, Tensor]:
    """The edges and weights of D^-1/2 (A + I) D^-1/2."""
    return geometric("nn.conv.gcn_conv").gcn_norm(graph.edges, graph.weights, len(graph.widths))


class Merge(nn.Module):
    """Each node's weight in its text's one vector."""

    def __init__(self, width: int, by_attention: bool) -> None:
        super().__init__()
        self.vector = nn.Parameter(0.02 * torch.randn(width)) if by_attention else None

    def forward(self, project: Any, owners: Tensor) -> Tensor:
        """`project` gives the nodes' products [N] with a vector."""
        if self.vector is None:
            return owners.diff(append=owners.new_tensor([-1])).bool()
        return geometric("utils").softmax(gelu(widened(project(self.vector))), owners)


class GraphEncoder(nn.Module):
    """Merges H = N ReLU(N X W0) W1. The second layer is applied to the merged sum, which is equal and far cheaper."""

    def __init__(self, features: int, network: LatentNetwork) -> None:
        super().__init__()
        self.first = nn.Linear(features, network.width, bias=False)
        self.second = nn.Linear(network.width, network.width, bias=False)
        self.merge = Merge(network.width, network.merge == "attention")
        geometric("utils")  # a missing extra is named before any work

    def forward(self, features: Tensor, graph: Graph, owners: Tensor) -> Tensor:
        edges, weights = normalised(graph)

        def convolve(values: Tensor) -> Tensor:  # PyG 2.8's layers cannot be built under Python 3.15
            return geometric("utils").scatter(weights[:, None] * values[edges[0]], edges[1], dim_size=len(values))

        def spread(values: Tensor) -> Tensor:
            return convolve(values[:, None])[:, 0]

        with torch.autocast(features.device.type, enabled=False):  # sparse products lack half precision
            if features.device.type in ("cpu", "cuda"):
                mixed = geometric("utils").to_torch_csr_tensor(edges, weights, len(features)) @ features
            else:  # no sparse kernel
                mixed = convolve(features)
        hidden = widened(self.first(mixed).relu())
        shares = self.merge(lambda vector: spread(hidden @ (vector @ self.second.weight)), owners)
        with torch.autocast(features.device.type, enabled=False):  # texts differ in the sum's last digits
            return self.second(geometric("nn").global_add_pool(spread(shares.to(hidden))[:, None] * hidden, owners))


class TransformerEncoder(nn.Module):
    """Fang et al. 2021, which the paper extends."""

    def __init__(self, backbone: LocalBackbone, network: LatentNetwork) -> None:
        super().__init__()
        self.pad, self.layers = backbone.pad, BothWays(backbone, max(1, slot_shape(backbone.config)[0] // 2), 0)
        self.merge = Merge(backbone.embedding_size, network.merge == "attention")
        self.narrow = nn.Sequential(
            nn.LayerNorm(backbone.embedding_size), nn.Linear(backbone.embedding_size, network.width)
        )

    def forward(self, texts: Sequence[Any], owners: Tensor) -> Tensor:
        ids, is_real = self.pad(texts)
        states = widened(self.layers(ids, is_real)[is_real])
        shares = self.merge(lambda vector: states @ vector, owners)
        return self.narrow(geometric("nn").global_add_pool(shares[:, None] * states, owners))


class Head(nn.Module):
    """An affine map to a Gaussian. Merged vectors differ little, so the `words` stage standardises them."""

    centre: Tensor
    variance: Tensor

    def __init__(self, network: LatentNetwork, calibrates: bool) -> None:
        super().__init__()
        self.map, self.calibrates = nn.Linear(network.width, 2 * network.size), calibrates
        nn.init.zeros_(self.map.weight[network.size :])
        self.register_buffer("centre", torch.zeros(network.width))
        self.register_buffer("variance", torch.ones(network.width))

    def forward(self, merged: Tensor) -> Gaussian:
        learns = self.calibrates and self.training and len(merged) > 1
        with torch.autocast(merged.device.type, enabled=False):
            standard = batch_norm(widened(merged), self.centre, self.variance, training=learns)
            return Gaussian(*self.map(standard).chunk(2, dim=1))


class Latent(nn.Module):
    """The prior reads `prompt E` and the posterior `prompt E text E`, each as a graph of its own."""

    threshold: Tensor  # NaN until it is calibrated
    scale: Tensor

    def __init__(
        self, backbone: LocalBackbone, table: Tensor, network: LatentNetwork, prompted: bool, calibrates: bool = False
    ) -> None:
        super().__init__()
        self.network, self.end = network, backbone.tokenizer.eos_token_id
        is_graph = network.encoder != "transformer"
        self.encoder = GraphEncoder(table.shape[1], network) if is_graph else TransformerEncoder(backbone, network)
        self.to_prior, self.to_posterior = Head(network, calibrates) if prompted else None, Head(network, calibrates)
        self.words = nn.Parameter(torch.zeros(len(table), network.size)) if network.word_bias else None
        self.register_buffer("threshold", torch.tensor(torch.nan if network.threshold is None else network.threshold))
        self.register_buffer("scale", table.detach().std())  # so that one learning rate suits every backbone

    def nodes(self, table: Tensor, texts: Sequence[Any]) -> tuple[Tensor, list[int]]:
        ids = torch.from_numpy(np.concatenate(texts).astype(np.int64)).to(table.device)
        return table.index_select(0, ids).div_(self.scale), list(map(len, texts))

    def calibrate(self, table: Tensor, data: Any) -> None:
        if self.threshold.isnan():
            rows = np.random.default_rng(0).permutation(data.corpus.split("train"))[:CALIBRATION_TEXTS]
            nodes = self.nodes(table, [self.joined(data.pair(row)) for row in rows])
            self.threshold.fill_(calibrate(*nodes, self.network.mean_width, self.network.widest))

    def joined(self, pair: Pair) -> Any:
        return np.concatenate([pair.prompt, [self.end], pair.text, [self.end]]).astype(np.int64)

    def encode(self, table: Tensor, texts: Sequence[Any]) -> Tensor:
        features, lengths = self.nodes(table, texts)
        owners = torch.repeat_interleave(torch.tensor(lengths, device=table.device))
        if self.network.encoder == "transformer":
            return self.encoder(texts, owners)
        graph = build_graph(features, lengths, float(self.threshold), self.network.widest)
        if self.network.encoder == "tokens":
            graph = graph._replace(edges=graph.edges[:, :0], weights=graph.weights[:0])
        return self.encoder(features, graph, owners)

    def prior(self, table: Tensor, prompts: Sequence[Any]) -> Gaussian:
        if self.to_prior is None:
            return Gaussian(*widened(table.new_zeros(2, len(prompts), self.network.size)))
        return self.to_prior(self.encode(table, [[*prompt, self.end] for prompt in prompts]))

    def posterior(self, table: Tensor, pairs: Sequence[Pair]) -> Gaussian:
        return self.to_posterior(self.encode(table, [self.joined(pair) for pair in pairs]))


class Bridge(nn.Module):
    """Carries the latent into the decoder: U z to the embeddings, and C_l P_l z to each layer's cache."""

    def __init__(self, backbone: LocalBackbone, network: LatentNetwork) -> None:
        super().__init__()
        self.shape, size = slot_shape(backbone.config), network.size
        layers, slot_size = self.shape[0], torch.Size(self.shape[1:]).numel()
        self.to_embedding = nn.Linear(size, backbone.embedding_size, bias=False)
        self.to_layers = nn.Linear(size, layers * size, bias=False) if network.slot else None
        self.to_slots = nn.ModuleList(nn.Linear(size, slot_size) for _ in range(layers * network.slot))
        self.gate = nn.Linear(backbone.embedding_size, size) if network.word_bias else None
        for weight in (
            *self.to_embedding.parameters(),
            *self.to_slots.parameters(),
            *(self.gate.parameters() if self.gate else ()),
        ):
            nn.init.normal_(weight, std=1e-3)  # the decoder starts nearly as it was pretrained

    def forward(self, latents: Tensor) -> Conditioning:
        slots = latents.new_zeros(len(latents), 0, *self.shape)
        if self.to_layers is not None:
            parts = self.to_layers(latents).chunk(len(self.to_slots), dim=1)
            slots = torch.stack([layer(part) for layer, part in zip(self.to_slots, parts, strict=True)], dim=1)
            slots = slots.view(len(latents), 1, *self.shape)
        has_slot = torch.ones(slots.shape[:2], dtype=torch.bool, device=latents.device)
        return Conditioning(EMBEDDING_GAIN * self.to_embedding(latents), slots, has_slot)

    def favour(self, logits: Tensor, states: Tensor, latents: Tensor, words: Tensor | None) -> Tensor:
        """Add to the logits [N, V] the words that the latents [N, Z] favour, as far as the states [N, D] let them."""
        if self.gate is None or words is None:
            return logits
        opened = (self.gate(nn.functional.normalize(states.to(latents))) * GATE_GAIN).sigmoid()
        return logits.addmm_((opened * latents).to(logits), words.T.to(logits))
