"""A text from its tokens, one at a time."""

from typing import Any

from tokenizers.decoders import DecodeStream


class Detokenizer:
    """A character that is still short of bytes is left out."""

    def __init__(self, tokenizer: Any, prompt_ids: list[int]) -> None:
        self.tokenizer, self.text = tokenizer.backend_tokenizer, ""
        # It follows the prompt, since some tokenizers drop a leading space.
        self.stream, self.held = DecodeStream(self._ending(prompt_ids), skip_special_tokens=True), list[int]()

    def add(self, token: int) -> None:
        self.held.append(token)
        try:
            piece = self.stream.step(self.tokenizer, token)
        except Exception:  # its only kind. SentencePiece's stray byte spoils the characters before it, already shown
            self.stream = DecodeStream(skip_special_tokens=True)
            piece = self.stream.step(self.tokenizer, self.held)
        if piece is not None:
            self.text, self.held = self.text + piece, []

    def _ending(self, ids: list[int]) -> list[int]:
        """A prompt's last few tokens, from a whole character on."""
        for start in range(len(ids) - 4, max(0, len(ids) - 12), -1):
            if (text := self.tokenizer.decode(ids[start:])) and "\ufffd" not in text:
                return ids[start:]
        return ids
