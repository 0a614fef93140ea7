"""What a language model does beyond scoring tokens: how it thinks, and what its makers' defaults forbid."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The entries of a generation config that change which token comes next, whatever the sampling.
RULES = (
    *("repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "min_length", "min_new_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
)
# The token that opens a model's thoughts, what closes them, and what goes before that when they are cut short.
THINKING = (
    ("<think>", "</think>", ""),
    ("[THINK]", "[/THINK]", ""),
    ("<seed:think>", "</seed:think>", ""),
    ("<|channel>", "<channel|>", ""),
    ("<|channel|>", "<|channel|>final<|message|>", "<|end|><|start|>assistant"),
)
Rules = Callable[[Sequence[int], Tensor], Tensor]  # from the new tokens and the next one's scores [1, V]


class Thinking(NamedTuple):
    opens: int
    closes: list[int]
    interrupts: list[int]

    @classmethod
    def of(cls, tokenizer: Any) -> Thinking | None:
        added = tokenizer.get_added_vocab()
        for opens, closes, before in THINKING:
            if opens in added:
                return cls(added[opens], *tokenizer([closes, before + closes], add_special_tokens=False)["input_ids"])
        return None

    def end_in(self, ids: Sequence[int]) -> int | None:
        """Where the last thoughts in these tokens end."""
        size = len(self.closes)
        return next((end for end in range(len(ids), size - 1, -1) if ids[end - size : end] == self.closes), None)


def decoder_start_id(model: Any) -> int:
    defaults = model.generation_config
    return defaults.bos_token_id if defaults.decoder_start_token_id is None else defaults.decoder_start_token_id


def attention_windows(config: Any) -> list[int | None] | None:
    """How far back each layer sees. None unless every layer is plain attention, whole or in a sliding window."""
    config = config.get_text_config()
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    kinds = kinds or ["sliding_attention"] * getattr(config, "num_hidden_layers", 0)
    if set(kinds) - {"full_attention", "sliding_attention"} or getattr(config, "attention_chunk_size", None):
        return None
    return [window if kind == "sliding_attention" else None for kind in kinds]


def rule_names(model: Any) -> set[str]:
    values = {name: getattr(model.generation_config, name, None) for name in RULES}
    return {
        name
        for name, value in values.items()
        if (value is not None if name.endswith("_id") else value and not (name.endswith("penalty") and value == 1))
    }


def rules_for(model: Any, prompt: Sequence[int], **options: Any) -> Rules:
    """The logits processors that stock `generate` builds for this prompt. It is stopped before any decoding."""

    def stop(_: Any, input_ids: Tensor, logits_processor: Any, **__: Any) -> Any:
        return input_ids, logits_processor

    ids = torch.tensor([prompt], device=model.device)
    options |= {"do_sample": False, "num_beams": 1, "max_length": None}
    start, processors = model.generate(ids, attention_mask=torch.ones_like(ids), custom_generate=stop, **options)
    return lambda tokens, scores: processors(torch.cat([start, start.new_tensor([tokens])], dim=1), scores)
