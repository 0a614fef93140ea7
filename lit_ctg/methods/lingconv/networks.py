"""How targets reach the generator, and the two networks of quality control. B rows, L tokens, D features."""

import re
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lit_ctg.errors import UserError
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.methods.lingconv.attributes import COUNT, index
from lit_ctg.methods.lingconv.extractor import pipeline
from lit_ctg.methods.lingconv.scale import Scale
from lit_ctg.models.hardware import widened
from lit_ctg.models.tuned import omitting_frozen, trainable

FLAN_T5 = "google/flan-t5-small"
Injection = Literal["countdown", "start", "prefix", "none"]
COUNTED = {"words": 1, "characters": 5, "stop_words": 1, "sentences": 1}  # with the size of a step
WAVES, HIDDEN, BINS = 8, 512, 10


def need_t5(backbone: LocalBackbone) -> None:
    if backbone.config.model_type != "t5":
        raise UserError(f"LingConv needs a T5 model, and {backbone.name} is a {backbone.config.model_type}. Name one.")


def token_counts(backbone: LocalBackbone) -> Tensor:
    """[V, 4]: what each token adds to the counted attributes, as far as it alone can tell."""
    stop_words, counts = pipeline().Defaults.stop_words, torch.zeros(backbone.config.vocab_size, len(COUNTED))
    pieces = backbone.tokenizer.convert_ids_to_tokens(list(range(min(len(counts), len(backbone.tokenizer)))))
    rows = []
    for piece in pieces:
        text = piece.removeprefix("\u2581")
        is_word = text != piece and not re.match(r"\W", text)
        rows.append([is_word, len(text), is_word and text.lower() in stop_words, text[:1] in (".", "?", "!")])
    counts[: len(rows)] = torch.tensor(rows)
    return counts.index_fill_(
        0, torch.tensor([*backbone.tokenizer.all_special_ids, backbone.config.decoder_start_token_id]), 0
    )


class Injector(nn.Module):
    """`start` is the paper's. `countdown` tells every position the target, the change and what is left to write."""

    counts: Tensor
    gain: Tensor

    def __init__(self, injection: Injection, backbone: LocalBackbone, table: Tensor) -> None:
        super().__init__()
        self.injection, width = injection, table.shape[1]
        self.register_buffer("counts", token_counts(backbone))
        self.register_buffer("gain", table.detach().std())  # T5's embeddings are large
        if injection == "start":
            self.map = nn.Sequential(nn.Dropout(0.1), last := nn.Linear(COUNT, width))
        elif injection == "countdown":
            inputs = 2 * COUNT + len(COUNTED) * (2 * WAVES + 1)
            self.map = nn.Sequential(nn.Linear(inputs, HIDDEN), nn.GELU(), last := nn.Linear(HIDDEN, width))
        elif injection == "prefix":
            self.codes = nn.Parameter(0.1 * torch.randn(COUNT, BINS, width))
        if injection in ("start", "countdown"):
            nn.init.normal_(last.weight, std=0.02 if injection == "start" else 0.002)
            nn.init.zeros_(last.bias)

    def source(self, embedded: Tensor, is_real: Tensor, aims: Tensor, scale: Scale) -> tuple[Tensor, Tensor]:
        """The encoder's inputs. QCPG's prefix has a token for each attribute's bin."""
        if self.injection != "prefix":
            return embedded, is_real
        bins = (2 * scale(aims) + 4).floor().clamp(0, BINS - 1).long()
        prefix = self.gain * self.codes[torch.arange(COUNT, device=bins.device), bins]
        return torch.cat([prefix.to(embedded), embedded], dim=1), nn.functional.pad(is_real, (COUNT, 0), value=True)

    def forward(self, aims: Tensor, own: Tensor, written: Tensor, position: int, scale: Scale) -> Tensor | float:
        """What to add to the decoder's embeddings from `position` on, given the counts `written` [B, L, 4] so far."""
        length = written.shape[1]
        if self.injection == "start" and position == 0:
            return nn.functional.pad(self.map(scale(aims))[:, None], (0, 0, 0, length - 1))
        if self.injection != "countdown":
            return 0.0
        left = (aims[:, None, list(map(index, COUNTED))] - written) / written.new_tensor(list(COUNTED.values()))
        angles = (left[..., None] * 2 * 0.55 ** torch.arange(WAVES).to(left)).flatten(2)
        whole = torch.cat([scale(aims), scale(aims) - scale(own)], dim=1).asinh()  # a rare entity is many deviations
        features = [whole[:, None].expand(-1, length, -1), angles.sin(), angles.cos(), (left / 2).tanh()]
        return self.gain * self.map(torch.cat(features, dim=2))


class PooledEncoder(nn.Module):
    """The first layers of the backbone's encoder, the mean over real tokens, and a linear head."""

    def __init__(self, backbone: LocalBackbone, layers: int | None, head: Sequence[nn.Module]) -> None:
        super().__init__()
        need_t5(backbone)
        layers = min(layers or backbone.config.num_layers, backbone.config.num_layers)
        self.encoder = omitting_frozen(trainable(backbone, dropout=0, num_layers=layers).get_encoder())
        self.head, self.pad, self.end = nn.Sequential(*head), backbone.pad, backbone.tokenizer.eos_token_id
        self.train()

    @property
    def table(self) -> Tensor:
        return self.encoder.get_input_embeddings().weight

    def read(self, embedded: Tensor, is_real: Tensor) -> Tensor:
        states = widened(self.encoder(inputs_embeds=embedded, attention_mask=is_real).last_hidden_state)
        return widened(self.head((states * is_real[..., None]).sum(dim=1) / is_real.sum(dim=1, keepdim=True)))

    def forward(self, texts: Sequence[Sequence[int]]) -> Tensor:
        """Token ids, each text with its end token."""
        ids, is_real = self.pad(texts)
        return self.read(self.table[ids], is_real)


class Discriminator(PooledEncoder):
    """Estimates a text's normalised attributes."""

    def __init__(self, backbone: LocalBackbone, layers: int | None) -> None:
        need_t5(backbone)
        super().__init__(backbone, layers, [nn.Dropout(0.2), nn.Linear(backbone.config.d_model, COUNT)])

    def straight_through(self, logits: Tensor, ids: Tensor, is_real: Tensor) -> Tensor:
        """The same output as for the ids [B, L], with a gradient for the logits [real tokens, V] that chose them."""
        expected = logits.softmax(dim=1).to(self.table) @ self.table
        return self.read(self.table[ids].index_put((is_real,), expected - expected.detach(), accumulate=True), is_real)


class SemanticModule(PooledEncoder):
    def __init__(self, backbone: LocalBackbone, layers: int | None) -> None:
        need_t5(backbone)
        super().__init__(backbone, layers, [nn.ReLU(), nn.Dropout(0.2), nn.Linear(backbone.config.d_model, 1)])

    def log_odds(self, sources: Sequence[Any], texts: Sequence[Any]) -> Tensor:
        """That each text says what its source does. Neither has an end token."""
        return self([[*source, self.end, *text, self.end] for source, text in zip(sources, texts, strict=True)])[:, 0]
