"""A prompt with the text that should follow it."""

from typing import Any, NamedTuple

MARKERS = 3  # the most special tokens that a pair is wrapped in


class Pair(NamedTuple):
    prompt: Any  # token ids, with no special ones
    text: Any
    is_whole: bool = True  # a text that was cut does not teach the model to stop
    number: int = 0  # its row in the corpus


def cut(prompt: Any, text: Any, max_tokens: int, number: int = 0) -> Pair:
    room = max_tokens - MARKERS
    prompt = prompt[: max(room // 2, room - len(text))]
    return Pair(prompt, text[: room - len(prompt)], len(prompt) + len(text) <= room, number)
