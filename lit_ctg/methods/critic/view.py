"""Which of a backbone's states a critic reads."""

from typing import NamedTuple

from lit_ctg.generation.backbone import LocalBackbone

PROMPT_WINDOW = 12


class View(NamedTuple):
    layers: tuple[int, ...]
    features: int  # of those layers, side by side
    prompt_window: int  # how many of the prompt's last states the critic's memory starts from

    @classmethod
    def of(cls, backbone: LocalBackbone, is_linear: bool = False) -> View:
        config = backbone.config.get_text_config()
        depth = config.num_hidden_layers
        # A middle layer holds the tone best; the last knows which tokens may come next.
        layers = (depth,) if is_linear else tuple(sorted({round(0.6 * depth), depth}))
        features = config.hidden_size * (len(layers) - 1) + backbone.embedding_size
        return cls(layers, features, 1 if is_linear else PROMPT_WINDOW)
