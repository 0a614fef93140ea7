"""Models that learn to answer a prompt with a text, with no latent and no control."""

from collections.abc import Sequence
from typing import Any

from lit_ctg.baselines.generators.fine_tuned import SlotGenerator, TunedGenerator
from lit_ctg.generation.pair_generator import Scored
from lit_ctg.generation.pairs import Pair
from lit_ctg.training.pair_writer import PairWriter


class FineTuned(TunedGenerator, PairWriter):
    """Plain fine-tuning: of a causal model with separator tokens, or of an encoder-decoder such as T5."""


class PseudoAttention(SlotGenerator, FineTuned):
    """Ziegler et al. 2019: the prompt reaches the decoder only as further keys and values in each layer."""

    def predict_texts(self, model: Any, pairs: Sequence[Pair]) -> Scored:
        return self.score(model, pairs, self.condition([pair.prompt for pair in pairs]))
