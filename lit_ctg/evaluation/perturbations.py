"""Harder versions of a prompt, for the robustness tests."""

import random

NOISY_SHARE, SHORT_WORDS = 0.3, 4


def noisy(prompt: str, seed: str) -> str:
    """About three words in ten are misspelt, given a stray symbol, or left out."""
    draw = random.Random(seed)

    def spoilt(word: str) -> str:
        at = draw.randrange(len(word))
        swapped = word[:at] + word[at : at + 2][::-1] + word[at + 2 :]
        return draw.choice([swapped, word[:at] + word[at + 1 :], word[:at] + draw.choice("#@%*&") + word[at:], ""])

    return " ".join(filter(None, (spoilt(word) if draw.random() < NOISY_SHARE else word for word in prompt.split())))


def short(prompt: str) -> str:
    return " ".join(prompt.split()[:SHORT_WORDS])
