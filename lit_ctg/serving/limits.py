"""What a server refuses."""

from pydantic import Field

from lit_ctg.errors import UserError
from lit_ctg.options import Options


class RefusalError(UserError):
    """With its HTTP status, and the parameter at fault."""

    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param


class Limits(Options):
    max_body_bytes: int = Field(1_000_000, ge=1)
    """Of a request."""
    max_prompt_characters: int = Field(20_000, ge=1)
    """Of a request's prompts and other texts together. A prompt must also fit the model's context."""
    max_new_tokens: int = Field(1024, ge=1)
    """For each text."""
    max_texts: int = Field(16, ge=1)
    """In one request: its prompts times its samples times its strengths."""
    max_queue: int = Field(128, ge=1)
    """Requests that are waiting or being written."""
    batch_size: int = Field(64, ge=1)
    """The most texts to write together."""
    drain_seconds: float = Field(25, ge=0)
    """How long requests under way may go on after SIGTERM or Ctrl-C."""

    def check_length(self, *texts: object) -> None:
        if (count := sum(len(str(text or "")) for text in texts)) > self.max_prompt_characters:
            raise RefusalError(f"The texts have {count:,} characters, and the limit is {self.max_prompt_characters:,}.")
