"""A language model that generates text."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import transformers
from torch import Tensor, nn

from lit_ctg.errors import UserError
from lit_ctg.generation.settings import Settings
from lit_ctg.models.abilities import Rules, Thinking, rule_names, rules_for
from lit_ctg.models.frozen import centre_logits, restore_logits
from lit_ctg.models.hardware import widened
from lit_ctg.models.pretrained import Pretrained


class LanguageModel(Pretrained):
    def model_class(self) -> Any:
        if self.config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        is_wrapper = self.config.get_text_config() is not self.config  # of a language model and a vision tower
        if is_wrapper and type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    def prepare(self, model: Any, is_as_stored: bool = False) -> None:
        reads_both_ways = type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if reads_both_ways and not (self.config.is_encoder_decoder or getattr(self.config, "is_decoder", False)):
            raise UserError(f"{self.name} is an encoder and cannot write text. Name a causal language model.")
        if self.placement.is_coarse:
            self.centre_head(model)
        centre = getattr(model.get_output_embeddings(), "centre", None)
        super().prepare(model, is_as_stored)
        if centre is not None:
            restore_logits(model.get_output_embeddings(), centre)

    def centre_head(self, model: Any) -> None:
        """Keep a copy of this model's logits precise in few bits. Its output layer must be frozen."""
        head = model.get_output_embeddings()
        options = vars(self.config.get_text_config())
        is_rescaled = any(("cap" in key or "logit" in key) and value for key, value in options.items())
        if isinstance(head, nn.Linear) and not is_rescaled:
            centre_logits(head)

    @property
    def start_id(self) -> int:
        """The token before a new document, which stands in for an empty prompt."""
        return self.tokenizer.eos_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @cached_property
    def thinking(self) -> Thinking | None:
        return Thinking.of(self.tokenizer)

    @cached_property
    def end_ids(self) -> frozenset[int]:
        ends = self.model.generation_config.eos_token_id
        return frozenset({*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id} - {None})

    @property
    def embeddings(self) -> Tensor:
        return self.model.get_input_embeddings().weight

    @cached_property
    def mean_embedding(self) -> Tensor:
        return widened(self.embeddings).mean(dim=0)

    def unload(self) -> None:
        super().unload()
        vars(self).pop("mean_embedding", None)

    @property
    def embedding_size(self) -> int:
        """Also the size of the last layer's states."""
        config = self.config.get_text_config()
        return getattr(config, "word_embed_proj_dim", config.hidden_size)

    @property
    def bytes_per_token(self) -> int:
        """Of its key-value cache. It is too high for a model that compresses its cache, or has recurrent layers."""
        config = self.config.get_text_config()
        heads = getattr(config, "num_attention_heads", None) or 1
        size = getattr(config, "head_dim", None) or config.hidden_size // heads
        width = size * (getattr(config, "num_key_value_heads", None) or heads)
        return 2 * config.num_hidden_layers * width * self.placement.dtype.itemsize

    @cached_property
    def steady_positions(self) -> float:
        """Beyond so many tokens, LongRoPE rotates all of a pass's tokens otherwise, whichever text they belong to."""
        rope = getattr(self.config.get_text_config(), "rope_parameters", None) or {}
        return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf

    @cached_property
    def _own_rules(self) -> tuple[float, set[str]]:
        """The repetition penalty in its generation config, if that is its only rule. Otherwise, their names."""
        names = rule_names(self.model)
        if names == {"repetition_penalty"} and not self.config.is_encoder_decoder:  # the sampler's is faster
            return self.model.generation_config.repetition_penalty, set()
        return 1.0, names

    def repetition_penalty(self, settings: Settings) -> float:
        """For the sampler."""
        return settings.repetition_penalty or (self._own_rules[0] if settings.model_defaults else 1.0)

    def rules(self, prompt: Sequence[int], settings: Settings) -> Rules | None:
        """What its generation config asks for, and the sampler does not do."""
        if not (settings.model_defaults and self._own_rules[1]):
            return None
        replaced = {"repetition_penalty": 1.0} if settings.repetition_penalty else {}
        return rules_for(self.model, prompt, max_new_tokens=settings.max_new_tokens, **replaced)

    def need_causal(self, user: str) -> None:
        if self.config.is_encoder_decoder:
            raise UserError(f"{user} needs a causal model, and {self.name} is an encoder-decoder. Name a causal one.")
