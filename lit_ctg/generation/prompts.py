"""What goes into generation, and what comes out."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lit_ctg.errors import UserError

Messages = list[dict[str, str]]
PromptLike = str | Messages | Mapping[str, Any]
RESULT_FIELDS = ("id", "sample", "strength", "prompt", "control", "text", "finish_reason", "error")


@dataclass
class Prompt:
    id: str | int
    content: str | Messages
    control: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)  # carried through to the output
    ids: Sequence[int] = ()  # where the caller has tokenised it


def as_prompts(inputs: Iterable[PromptLike | Prompt], control: str | None = None) -> list[Prompt]:
    """Texts, conversations or rows, as prompts. A row with no id takes its position, from 0."""
    prompts = [item if isinstance(item, Prompt) else _as_prompt(at, item, control) for at, item in enumerate(inputs)]
    if not all(is_prompt(prompt.content) for prompt in prompts):
        raise UserError("The conversation ends with the assistant's turn. End it with a user's turn.")
    for repeated, count in Counter(str(prompt.id) for prompt in prompts).most_common(1):
        if count > 1:
            raise UserError(f"{count} rows have the id {repeated}. Make the ids distinct, or rename that column.")
    return prompts


def _as_prompt(position: int, item: PromptLike, control: str | None) -> Prompt:
    columns: dict[str, Any] = dict(item) if isinstance(item, Mapping) else {"prompt": item}
    name = next((name for name in ("messages", "prompt", "source", "text") if columns.get(name) is not None), "")
    content = set_answer_aside(columns.pop(name, None), columns)
    if not (isinstance(content, str) or is_conversation(content)):
        raise UserError(f"Row {position + 1} needs a prompt: a text, or messages that each have a role and a content.")
    for name in ("target", "text"):  # what followed the prompt in the corpus
        if name in columns and "reference" not in columns:
            columns["reference"] = columns.pop(name)
    row_id, own_control = columns.pop("id", None), columns.pop("control", None)
    carried = {f"input_{name}" if name in RESULT_FIELDS else name: value for name, value in columns.items()}
    return Prompt(position if row_id in (None, "") else row_id, content, own_control or control, carried)


def set_answer_aside(content: Any, columns: dict[str, Any]) -> Any:
    """A conversation that ends with the assistant's turn stops at the last user's, and the answer becomes a column."""
    roles = (
        [turn.get("role") if isinstance(turn, dict) else None for turn in content] if isinstance(content, list) else []
    )
    if roles[-1:] != ["assistant"] or "user" not in roles or None in roles:
        return content
    end = len(roles) - roles[::-1].index("user")
    said = (turn.get("content") for turn in content[end:] if turn["role"] == "assistant")
    columns["answer" if columns.get("reference") else "reference"] = "\n\n".join(
        text for text in said if isinstance(text, str)
    )
    return content[:end]


def is_prompt(content: Any) -> bool:
    return isinstance(content, str) or (is_conversation(content) and content[-1]["role"] != "assistant")


def is_conversation(content: Any) -> bool:
    if not isinstance(content, list) or not content:
        return False
    return all(
        isinstance(turn, dict) and isinstance(turn.get("role"), str) and isinstance(turn.get("content"), str)
        for turn in content
    )


def check_unicode(content: str | Messages) -> None:
    try:
        json.dumps(content, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise UserError("the prompt is not valid Unicode. Save it as UTF-8.") from None


def as_turns(content: str | Messages) -> Messages:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def with_system(content: str | Messages, cue: str) -> Messages:
    """The conversation, with the cue at the end of its system turn."""
    turns = as_turns(content)
    has_system = turns[0]["role"] == "system"
    return [{"role": "system", "content": f"{turns[0]['content']} {cue}" if has_system else cue}, *turns[has_system:]]


@dataclass
class Result:
    """A finished text or, from `stream`, the newest piece of one."""

    id: str | int
    sample: int
    strength: float | None
    prompt: str | Messages
    control: str | None
    text: str
    finish_reason: str | None  # stop, length or error; None on a streamed piece that is not the last
    error: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    chat: bool = False  # whether a plain prompt was a user's turn
    separator: str = ""

    @property
    def context(self) -> str:
        """The prompt as text, which the new text continues."""
        return self.prompt if isinstance(self.prompt, str) else "".join(f"{turn['content']}\n" for turn in self.prompt)

    @property
    def before(self) -> str:
        """What a judge reads before the new text."""
        return self.context + ("\n" if self.chat and isinstance(self.prompt, str) else self.separator)

    @property
    def whole(self) -> str:
        return self.before + self.text

    @property
    def conversation(self) -> Messages | None:
        """With the reply as its last turn, where the text is one."""
        is_reply = self.chat or not isinstance(self.prompt, str)
        return [*as_turns(self.prompt), {"role": "assistant", "content": self.text}] if is_reply else None

    def as_dict(self) -> dict[str, Any]:
        return {**{name: getattr(self, name) for name in RESULT_FIELDS}, **self.columns}
