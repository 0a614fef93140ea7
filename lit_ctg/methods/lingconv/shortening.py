"""Shorter versions of a sentence, by rule. Paraphrase corpora have too few to learn from."""

import re
from typing import Any

import numpy as np

from lit_ctg.files import digest
from lit_ctg.methods.lingconv.faithfulness import is_protected
from lit_ctg.methods.lingconv.syntax import SUBJECTS

OPTIONAL = frozenset({"advmod", "amod", "prep", "advcl", "relcl", "acl", "appos", "parataxis", "npadvmod", "intj"})
# Without one of these, a sentence would claim something else.
QUALIFYING = re.compile(r"\b(?:former|alleged|reportedly|possibl|almost|nearly|only|about|if\b|unless|fake)", re.I)
FEWEST_TOKENS = 14


def shortened(doc: Any) -> str:
    """Split at a clause's "and", and without some modifiers that hold no name, number or negation. Empty if neither."""
    if len(doc) < FEWEST_TOKENS:
        return ""
    pieces, random = [token.text_with_ws for token in doc], np.random.default_rng(int(digest(doc.text), 16))
    for token in doc:
        span = doc[token.left_edge.i : token.right_edge.i + 1]
        if (
            token.dep_ == "conj"
            and token.head.dep_ == "ROOT"
            and any(child.dep_ in SUBJECTS for child in token.children)
        ):
            _split(doc, span.start, pieces)
        elif _is_optional(token, span) and random.random() < 0.6:
            is_fenced = span.start and doc[span.start - 1].text == "," and doc[min(span.end, len(doc) - 1)].text in ",."
            start, end = (
                span.start - bool(is_fenced),
                span.end + (span.end < len(doc) and doc[span.end].text == "," and (is_fenced or not span.start)),
            )
            pieces[start:end] = [""] * (end - start - 1) + [doc[end - 1].whitespace_]
    text = " ".join("".join(pieces).split()).replace(" ,", ",").replace(" .", ".").replace(" ?", "?")
    return text[0].upper() + text[1:] if len(text) > len(doc.text) / 2 and text != doc.text else ""


def _is_optional(token: Any, span: Any) -> bool:
    is_bound = token.dep_ == "prep" and (
        token.lower_ in ("of", "to", "as", "than") or (token.i == token.head.i + 1 and token.head.pos_ != "NOUN")
    )
    is_bound |= bool(QUALIFYING.search(span.text)) or (
        span.start > 0 and token.doc[span.start - 1].lower_ in ("a", "an", "(")
    )
    is_joined = any(edge.tag_ == "HYPH" for edge in token.doc[max(0, span.start - 1) : span.end + 1])
    has_weight = any(is_protected(part) or part.is_quote or part.is_bracket for part in span) or token.tag_ == "WRB"
    return token.dep_ in OPTIONAL and not (is_bound or is_joined or has_weight)


def _split(doc: Any, start: int, pieces: list[str]) -> None:
    if start > 4 and doc[start - 1].lower_ in ("and", "but") and "?" not in doc.text and pieces[start]:
        pieces[start - 2] = "" if doc[start - 2].text == "," else pieces[start - 2]
        pieces[start - 1] = ". But " if doc[start - 1].lower_ == "but" else ". "
        if pieces[start - 1] == ". ":
            pieces[start] = pieces[start][0].upper() + pieces[start][1:]
