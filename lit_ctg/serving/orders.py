"""What a client asks for, and the server's limits on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lit_ctg.generation.generator import TextGenerator
from lit_ctg.generation.prompts import Prompt
from lit_ctg.generation.rows import Row
from lit_ctg.generation.settings import ApiSettings
from lit_ctg.serving.limits import Limits, RefusalError

STRONGEST = 10  # for some methods, strength counts drafts or rounds
# A request cannot name an address or a key, or lift a limit.
SERVERS_OWN = {"batch_size", "strength_unit", "max_thinking_tokens", *ApiSettings.own_fields()}


@dataclass
class Order:
    generator: TextGenerator[Any]
    prompts: Sequence[Prompt]
    options: dict[str, Any]
    is_open_ended: bool = False  # a chat reply with no token limit of its own

    def check(self, limits: Limits) -> None:
        """Quickly, with no model."""
        usual = self.generator.generation
        for name in self.options.keys() & {*SERVERS_OWN, *usual.costly}:
            raise RefusalError(f"A request cannot set {name}. Leave it out.", param=name)
        given = (part for prompt in self.prompts for part in (prompt.content, prompt.control, "." * len(prompt.ids)))
        limits.check_length(*given, *self.options.values())
        settings = usual.replace(**self._options(limits))
        if settings.max_new_tokens > limits.max_new_tokens:
            raise RefusalError(f"Ask for at most {limits.max_new_tokens} new tokens.", param="max_tokens")
        strongest = max(map(abs, settings.strength))
        if strongest > STRONGEST:
            raise RefusalError(f"Ask for a strength within {STRONGEST}.", param="strength")
        if any(abs(weight) * strongest > STRONGEST for weight in getattr(settings, "mix", ())):
            raise RefusalError(f"Ask for a mix that, times the strength, lies within {STRONGEST}.", param="mix")
        if not 0 < len(self.prompts) * settings.num_samples * len(settings.strength) <= limits.max_texts:
            raise RefusalError(f"Ask for 1 to {limits.max_texts} texts at once.", param="n")

    def rows(self, limits: Limits) -> list[Row]:
        generator, backbone, options = self.generator, self.generator.backbone, self._options(limits)
        prompts = list(map(self._spelled, self.prompts))
        if self.is_open_ended and not backbone.config.is_encoder_decoder:
            shortest = generator.rows(prompts, None, **options | {"max_new_tokens": 1})
            room = backbone.context - generator.reserved_tokens - max(len(row.prompt_ids) for row in shortest)
            room -= min(shortest[0].settings.max_thinking_tokens, room // 2) if backbone.thinking else 0
            least = options["max_new_tokens"] if shortest[0].settings.truncate else 1
            options["max_new_tokens"] = max(least, min(limits.max_new_tokens, room))
        return generator.rows(prompts, **options)

    def _options(self, limits: Limits) -> dict[str, Any]:
        tokens = min(self.generator.generation.max_new_tokens, limits.max_new_tokens)
        return {"max_new_tokens": tokens, "batch_size": limits.batch_size} | self.options

    def _spelled(self, prompt: Prompt) -> Prompt:
        if not prompt.ids:
            return prompt
        self.generator.backbone.check_ids(prompt.ids)
        return replace(prompt, content=self.generator.backbone.tokenizer.decode(prompt.ids))
