"""OpenAI's requests, as prompts and options of `generate`."""

import uuid
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from lit_ctg.generation.generator import TextGenerator
from lit_ctg.generation.prompts import Prompt, is_conversation
from lit_ctg.options import explain
from lit_ctg.serving.limits import RefusalError
from lit_ctg.serving.orders import Order

RENAMED = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens", "n": "num_samples"}
# Clients send these values by default, and they ask for nothing.
NO_EFFECT: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "store": (False,),
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "modalities": (["text"],),
    "suffix": ("",),
}
# These are for a provider's own books, or for tools, whatever their value.
IGNORED = ("user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")


class StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class Request(BaseModel):
    """Any further field is an option of `generate`."""

    model_config = ConfigDict(extra="allow", strict=True)
    model: str
    prompt: str | list[str] | list[int] | list[list[int]] | None = None
    messages: list[dict[str, Any]] | None = None
    control: str | None = None
    strength: float | None = None
    echo: bool | None = None
    logprobs: bool | int | None = None  # a chat's says whether, and a completion's how many
    top_logprobs: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @classmethod
    def read(cls, body: bytes) -> Request:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            place = error.errors()[0]["loc"]
            raise RefusalError(explain(error), param=str(place[0]) if place else None) from None

    @property
    def only_echoes(self) -> bool:
        """As a program does that scores a text."""
        return bool(self.echo) and (self.model_extra or {}).get("max_tokens") == 0

    def order(self, generator: TextGenerator[Any], is_chat: bool) -> Order:
        if is_chat and self.echo:
            raise RefusalError("Only /v1/completions can echo its prompt. Leave it out.", param="echo")
        options = self._options(generator)
        return Order(generator, self._prompts(generator, is_chat), options, is_chat and "max_new_tokens" not in options)

    def _options(self, generator: TextGenerator[Any]) -> dict[str, Any]:
        options: dict[str, Any] = {}
        for name, value in (self.model_extra or {}).items():
            if value is None or name in IGNORED or value in NO_EFFECT.get(name, ()):
                continue
            own = RENAMED.get(name, name)
            if own not in type(generator.generation).model_fields or options.setdefault(own, value) != value:
                raise RefusalError(f"This model cannot honour {name}. Leave it out.", param=name)
        if self.top_logprobs and self.logprobs is not True:
            raise RefusalError("top_logprobs needs logprobs: true.", param="top_logprobs")
        if self.logprobs is not None and self.logprobs is not False:
            options["logprobs"] = self.top_logprobs or 0 if self.logprobs is True else self.logprobs
            options |= {"prompt_logprobs": True} if self.echo else {}
        options |= {"max_new_tokens": 1} if self.only_echoes else {}
        return options | {"strength": generator.generation.strength[-1] if self.strength is None else self.strength}

    def _prompts(self, generator: TextGenerator[Any], is_chat: bool) -> list[Prompt]:
        given, other = ("messages", "prompt") if is_chat else ("prompt", "messages")
        if getattr(self, given) is None or getattr(self, other) is not None:
            raise RefusalError(f"This endpoint takes {given}, and no {other}.", param=given)
        contents: Any = self.prompt or []
        contents = (
            [self.prompt] if isinstance(self.prompt, str) or isinstance(next(iter(contents), ""), int) else contents
        )
        if [] in contents:
            raise RefusalError("A prompt has no token ids. Give one or more.", param="prompt")
        if is_chat:
            turns = list(map(_turn, self.messages or []))
            if not is_conversation(turns):
                raise RefusalError("Each message needs a role and a content that is text.", param="messages")
            # A model with no chat template can still answer a single turn, as its prompt.
            takes_messages = not generator.separator and generator.backbone.tokenizer.chat_template
            is_plain = [turn["role"] for turn in turns] == ["user"] and not takes_messages
            contents = [turns[0]["content"] if is_plain else turns]
        # With a seed the text is that of `generate`. With none, each request gets draws of its own.
        salt = "" if (self.model_extra or {}).get("seed") is not None else uuid.uuid4().hex
        return [
            Prompt(f"{salt}{at}", content, self.control or None)
            if is_chat or isinstance(content, str)
            else Prompt(f"{salt}{at}", "", self.control or None, ids=content)
            for at, content in enumerate(contents)
        ]


def _turn(message: dict[str, Any]) -> dict[str, Any]:
    role, content = message.get("role"), message.get("content")
    for name in (name for name, value in message.items() if value and name not in ("role", "content", "name")):
        raise RefusalError(f"This model cannot honour a message's {name}. Leave it out.", param="messages")
    if role not in ("system", "developer", "user", "assistant"):
        raise RefusalError("A message's role must be system, developer, user or assistant.", param="messages")
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    return {"role": "system" if role == "developer" else role, "content": content}
