"""What a paraphrase may not change, by rules that need no model."""

import re
from collections import Counter
from itertools import pairwise
from typing import Any

from lit_ctg.errors import require
from lit_ctg.methods.lingconv.extractor import pipeline

WORD = re.compile(r"\d+(?:[.,:/]\d+)*|[^\W\d_]+|[%$\u00a3\u20ac]")
NEGATION = re.compile(
    r"\b(?:not|no|never|none|nobody|nothing|nowhere|neither|nor|without|cannot)\b|n['\u2019]t\b", re.I
)
DETACHABLE = frozenset({"advcl", "advmod", "appos", "cc", "conj", "npadvmod", "parataxis", "prep", "punct", "relcl"})
SIGNS = {"percent": "%"}
QUOTATION = re.compile(r'(?<!\w)["\u201c](?:(?!\n\s*\n)[^"\u201c\u201d])*["\u201d]')  # within a paragraph
RAREST_ZIPF = 2  # a new word that is used less than once in ten million is likelier a slip than a synonym


def words_of(text: str) -> list[str]:
    return [SIGNS.get(word, word) for word in WORD.findall(text.lower())]


def numbers_in(words: list[str]) -> list[str]:
    """In order, since swapping two changes what is said. "One" is more often a pronoun."""
    vocabulary = pipeline().vocab
    return [word for word in words if not word.isalpha() or (word != "one" and vocabulary[word].like_num)]


def quotations(text: str) -> list[list[str]]:
    return list(map(words_of, QUOTATION.findall(text)))


def is_protected(token: Any) -> bool:
    is_name = token.pos_ == "PROPN" or (token.text[0].isupper() and not token.is_sent_start and not token.is_stop)
    return is_name or bool(numbers_in(words_of(token.text)) or NEGATION.search(token.text))


def _could_end(last: Any) -> bool:
    """Whether the sentence would still be whole without all that follows this token."""
    before, after = last.doc[: last.i + 1], last.doc[last.i + 1 :]
    is_waiting = last.dep_ in ("prep", "agent", "cc") or any(token.head.i > last.i for token in before)
    return not is_waiting and all(token.dep_ in DETACHABLE for token in after if token.head.i <= last.i)


class Facts:
    """Of one source sentence."""

    def __init__(self, doc: Any) -> None:
        self.text, self.words = doc.text, words_of(doc.text)
        protected = (token.text for token in doc if is_protected(token) and not NEGATION.search(token.text))
        self.names = {word for text in protected for word in words_of(text)} & set(self.words)
        # A model that runs out of length may simply stop, at a word that only leads on to others.
        self.leading = {token.lower_ for token in doc} - {token.lower_ for token in doc if _could_end(token)}

    def is_same(self, text: str) -> bool:
        return words_of(text) == self.words

    def objection(self, text: str) -> str | None:
        """Why this is no faithful paraphrase."""
        words, zipf = words_of(text), require("wordfreq", "lingconv").zipf_frequency
        capitalised = re.findall(r"(?<=[\w,;] )[A-Z][^\W\d_]+", text)
        broken = {
            "was empty": not words,
            "changed a number": numbers_in(words) != numbers_in(self.words),
            "lost a name": not self.names <= set(words),
            "added a name": not {name.lower() for name in capitalised} <= set(self.words),
            "changed a negation": len(NEGATION.findall(text)) != len(NEGATION.findall(self.text)),
            "changed a statement into a question, or back": ("?" in text) != ("?" in self.text),
            "broke off": bool(self.leading & set(words[-1:])) and self.words[-1] not in words,
            "repeated itself": repeats(text, self.text),
            "changed a quotation": quotations(text) != quotations(self.text),
            "made up a word": any(zipf(word, "en") < RAREST_ZIPF for word in {*words} - {*self.words}),
        }
        return next((reason for reason, is_broken in broken.items() if is_broken), None)


def repeats(text: str, source: str) -> bool:
    """Whether it says a pair of words, or any word but a stop word, twice and more often than the source does."""
    stop_words = pipeline().Defaults.stop_words

    def counts(words: list[str]) -> Counter[Any]:
        doubled = [(first, None) for first, second in pairwise(words) if first == second]
        return Counter(
            [*pairwise(words), *(word for word in words if word not in stop_words and len(word) > 1), *doubled * 2]
        )

    allowed = counts(words_of(source))
    return any(count > max(1, allowed[key]) for key, count in counts(words_of(text)).items())
