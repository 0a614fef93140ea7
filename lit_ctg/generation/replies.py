"""What an OpenAI-compatible endpoint answers, in the forms that providers give it."""

import re
from typing import Any, NamedTuple

REFUSED = "The endpoint's model refused this text."
OPENS, CLOSES = (rf"(?:<{slash}(?:think|thinking|thought)>|\[{slash}THINK\])" for slash in ("", "/"))


class Reply(NamedTuple):
    text: str  # with no thoughts, once it leaves the client
    finish_reason: str  # stop, length or error
    error: str | None = None
    has_thought: bool = False

    @property
    def is_starved(self) -> bool:
        """Whether reasoning may have taken the room that the answer needed."""
        if self.finish_reason == "length":
            return self.has_thought or not self.text
        return self.has_thought and not (self.error or self.text.strip())


def failure(reason: str) -> Reply:
    return Reply("", "error", reason)


def reply_in(choice: Any, is_chat: bool, has_unseen_tokens: bool) -> Reply:
    message = choice.get("message") or {} if is_chat else {"content": choice["text"]}
    finish = str(choice.get("finish_reason"))
    if finish.startswith(("content_filter", "refusal")) or message.get("refusal"):
        return failure(REFUSED)
    if finish in ("error", "abort"):
        return failure("The endpoint broke off its reply. Run again with --resume.")
    content = message.get("content") or ""
    parts = [{"text": content}] if isinstance(content, str) else content
    text = "".join(part["text"] for part in parts if part.get("type", "text") == "text")
    text = text.encode(errors="ignore").decode()
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    has_thought = bool(has_unseen_tokens or reasoning or any(part.get("type") == "thinking" for part in parts))
    if finish == "length":
        return Reply(text.rstrip("\ufffd"), "length", None, has_thought)  # it may be cut off inside a character
    return Reply(text, "stop", None, has_thought)


def without_thoughts(reply: Reply) -> tuple[Reply, bool]:
    """The reply alone, and whether a thought in it was closed without being opened."""
    text, spans = re.subn(rf"(?:\A\s*)?{OPENS}.*?(?:{CLOSES}\n*|\Z)", "", reply.text, flags=re.S)
    *unopened, text = re.split(rf"{CLOSES}\n*", text)
    return reply._replace(text=text, has_thought=bool(reply.has_thought or spans or unopened)), bool(unopened)


def error_message(error: Any) -> str:
    """A server's own words, without the echo of the request that some add. Gemini's come in a list."""
    if isinstance(error, list):
        return " ".join(map(error_message, error))
    if isinstance(error, dict):
        names = ("error", "message", "detail", "loc", "msg")
        return error_message([error[name] for name in names if error.get(name)])
    return str(error or "")
