"""OpenAI's requests, as prompts and options of `generate`."""

import uuid
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from lit_ctg.generation.rows import Prompt, is_conversation
from lit_ctg.options import explain
from lit_ctg.serving.limits import RefusalError
from lit_ctg.training.controller import Controller

RENAMED = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens", "n": "num_samples"}
# Clients send these values by default, and they ask for nothing.
NO_EFFECT = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "echo": False,
    "best_of": 1,
    "store": False,
    "response_format": {"type": "text"},
}


class StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    include_usage: bool = False


class Request(BaseModel):
    """Any further field is an option of `generate`."""

    model_config = ConfigDict(extra="allow", strict=True)
    model: str
    prompt: str | list[str] | None = None
    messages: list[dict[str, Any]] | None = None
    control: str | None = None
    strength: float | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None  # names the caller, and asks for nothing

    @classmethod
    def read(cls, body: bytes) -> "Request":
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            place = error.errors()[0]["loc"]
            raise RefusalError(explain(error), param=str(place[0]) if place else None) from None

    def options(self, controller: Controller) -> dict[str, Any]:
        given = {name: value for name, value in (self.model_extra or {}).items() if value is not None}
        options = {} if self.strength is None else {"strength": self.strength}
        for name, value in given.items():
            if (name in NO_EFFECT and value == NO_EFFECT[name]) or (name == "logprobs" and value is False):
                continue
            if (
                RENAMED.get(name, name) not in type(controller.generation).model_fields
                or RENAMED.get(name, name) in options
            ):
                raise RefusalError(f"This model cannot honour {name}. Leave it out.", param=name)
            options[RENAMED.get(name, name)] = value
        return {"strength": controller.generation.strength[-1]} | options

    def prompts(self, controller: Controller, is_chat: bool) -> list[Prompt]:
        given, other = ("messages", "prompt") if is_chat else ("prompt", "messages")
        if getattr(self, given) is None or getattr(self, other) is not None:
            raise RefusalError(f"This endpoint takes {given}, and no {other}.", param=given)
        contents: list[Any] = [self.prompt] if isinstance(self.prompt, str) else self.prompt or []
        if is_chat:
            turns = list(map(_turn, self.messages or []))
            if not is_conversation(turns):
                raise RefusalError("Each message needs a role and a content that is text.", param="messages")
            # A model with no chat template can still answer a single turn, as its prompt.
            is_plain = [turn["role"] for turn in turns] == ["user"] and not controller.takes_messages
            contents = [turns[0]["content"] if is_plain else turns]
        # With a seed the text is that of `generate`. With none, each request gets draws of its own.
        salt = "" if (self.model_extra or {}).get("seed") is not None else uuid.uuid4().hex
        return [Prompt(f"{salt}{at}", content, self.control or None) for at, content in enumerate(contents)]


def _turn(message: dict[str, Any]) -> dict[str, Any]:
    role, content = message.get("role"), message.get("content")
    for name in (name for name, value in message.items() if value and name not in ("role", "content")):
        raise RefusalError(f"This model cannot honour a message's {name}. Leave it out.", param="messages")
    if role not in ("system", "developer", "user", "assistant"):
        raise RefusalError("A message's role must be system, developer, user or assistant.", param="messages")
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    return {"role": "system" if role == "developer" else role, "content": content}
