"""Sentences as people write them: finding them in a layout, telling English, and undoing a corpus's tokenising."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from math import log10

from lit_ctg.errors import require
from lit_ctg.methods.lingconv.extractor import pipeline

OTHER_LANGUAGES = ("de", "es", "fr", "it", "nl", "pt", "sv", "pl", "tr", "id")
ASKING = re.compile(
    r"(?:^\W*|, )(?:wh(?:at|y|ich|o|om|ose|ere|en)|how|is|are|am|was|were|do|does|did|has|have|can|will|"
    r"(?:c|sh|w)ould)(?:n't)?\b",
    re.IGNORECASE,
)
# A line goes on into the next where that starts in lower case, or where it is long and ends in mid-sentence.
BLOCK = re.compile(
    r"^[ \t]*(?:(?:[-*+>\u2022]|#+|\d{1,3}[.)])[ \t]+)*"
    r"(\S(?:[^\n]|\n(?=[ \t]*[a-z])|(?<=[^\n]{50}[\w,])\r?\n(?=[ \t]*[A-Z\"]))*)",
    re.MULTILINE,
)
SPACING = (
    (r"`` ?| ?''", '"'),
    (r"(?i)-l[rs]b-", "("),
    (r"(?i)-r[rs]b-", ")"),
    (r"\b(ca|wo) n't", r"\1n't"),
    (r" (n't|'(?:s|m|re|ve|ll|d))\b", r"\1"),
    (r" ([,.;:?!%)\]])(?=\s|$|[\"),.])", r"\1"),
    (r"([(\[$]) ", r"\1"),
)


def sentence_spans(text: str, by_sentence: bool = True) -> Iterator[tuple[int, int]]:
    """Where each sentence starts and ends. All between them, bullets and headings' marks included, is layout."""
    if not by_sentence:
        yield from (found.span() for found in re.finditer(r"\S(.*\S)?", text, re.DOTALL))
        return
    for block in BLOCK.finditer(text):
        body, starts = block[1].rstrip(), [0]
        if re.search(r"[.!?]\W*\s", body):  # the parser is asked only where there may be two sentences
            doc = pipeline()(re.sub(r"\s", " ", body), disable=["ner", "lemmatizer"])
            firsts = (re.compile(r"(?<=\s)\S").search(body, span.start_char) for span in list(doc.sents)[1:])
            starts += [
                first.start()
                for first in firsts
                if first and re.search(r"[.!?]\W*\s$", body[max(0, first.start() - 9) : first.start()])
            ]
        starts = sorted(set(starts))
        for start, end in zip(starts, [*starts[1:], len(body)], strict=True):
            yield block.start(1) + start, block.start(1) + start + len(body[start:end].rstrip())


@cache
def _frequencies(language: str) -> Mapping[str, float]:
    return require("wordfreq", "lingconv").get_frequency_dict(language, "small")


def is_english(text: str) -> bool:
    """Unless it is in another script, or its words are together a thousand times likelier in another language."""
    letters = re.findall(r"[^\W\d_]", text)
    if sum(letter > "\u024f" for letter in letters) > len(letters) / 2:
        return False
    words = [word.lower() for at, word in enumerate(re.findall(r"[^\W\d_]+", text)) if at == 0 or word.islower()]

    def zipf(language: str) -> float:
        return sum(log10(_frequencies(language).get(word, 1e-7)) for word in words)

    english = zipf("en")
    return all(zipf(language) < english + 3 for language in OTHER_LANGUAGES)


def untokenised(text: str) -> str:
    text = " ".join(text.split())
    for pattern, replacement in SPACING:
        text = re.sub(pattern, replacement, text)
    return text


def tidy(text: str, spellings: Mapping[str, str]) -> str:
    """Ordinary spacing, capitals and end marks for tokenised or lower-cased text. `spellings` has the usual names."""
    text = untokenised(text)
    if not text.islower():
        return text
    text = re.sub(r"[a-z]+", lambda word: spellings.get(word[0], word[0]), re.sub(r'"[" ]*"', '"', text))
    text = re.sub(r"(^\W*|[.?!] )([a-z])", lambda found: found[1] + found[2].upper(), text)
    if not re.search(r"[.?!]\W*$", text):
        text += "?" if ASKING.search(re.split(r"[.?!] ", text)[-1]) else "."
    return text


def usual_spellings(vocabulary: Mapping[str, int]) -> dict[str, str]:
    """The words that a SentencePiece vocabulary, whose ids go by frequency, has more often with capitals."""
    commonest: dict[str, str] = {}
    for piece in sorted(vocabulary, key=vocabulary.__getitem__):
        if re.fullmatch("\u2581[A-Za-z]{3,}", piece):
            commonest.setdefault(piece[1:].lower(), piece[1:])
    is_stop = pipeline().Defaults.stop_words.__contains__
    return {word: usual for word, usual in commonest.items() if usual != word and not is_stop(word)} | {"i": "I"}
