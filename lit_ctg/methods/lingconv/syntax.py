"""Attributes 13 to 19: Lu's syntactic counts (2010), approximated from a dependency parse."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

FINITE = frozenset({"MD", "VBD", "VBP", "VBZ"})
AUXILIARIES = frozenset({"aux", "auxpass"})
SUBJECTS = frozenset({"nsubj", "nsubjpass", "csubj", "csubjpass", "expl"})
DEPENDENT = frozenset({"advcl", "ccomp", "csubj", "csubjpass", "relcl", "acl", "pcomp"})
MODIFIERS = frozenset({"amod", "poss", "prep", "relcl", "acl", "appos"})


class Word(NamedTuple):
    tag: str
    pos: str
    relation: str
    head: int  # its own position, for a root


def syntactic_counts(words: Sequence[Word]) -> Counter[str]:
    below: list[set[str]] = [set() for _ in words]  # the relations of each word's children
    is_finite = [word.tag in FINITE for word in words]
    for word in words:
        below[word.head].add(word.relation)
        is_finite[word.head] |= word.relation in AUXILIARIES and word.tag in FINITE

    def starts_unit(at: int) -> bool:
        word = words[at]
        while word.relation == "conj":
            word = words[word.head]
        return word.relation == "ROOT" and (words[at] is word or bool(below[at] & SUBJECTS))

    counts: Counter[str] = Counter()
    complex_units, sentences_with_clause = set(), set()
    for at, word in enumerate(words):
        is_bare_conjunct = word.relation == "conj" and not below[at] & SUBJECTS
        if word.relation in ("ROOT", "conj"):
            counts["sentences"] += word.relation == "ROOT"
            counts["t_units"] += starts_unit(at)
            counts["coordinate_phrases"] += is_bare_conjunct and "cc" in below[word.head]
        if word.pos in ("NOUN", "PROPN"):
            counts["complex_nominals"] += bool(below[at] & MODIFIERS)
        elif word.pos in ("VERB", "AUX") and word.relation not in (*AUXILIARIES, "amod") and not is_bare_conjunct:
            counts["verb_phrases"] += word.relation != "acl" or word.tag not in ("VBN", "VBG")  # these hang under no S
            counts["complex_nominals"] += word.relation in ("ccomp", "csubj", "csubjpass")
            if is_finite[at] or (word.relation == "ROOT" and word.tag == "VB"):  # or an imperative
                counts["clauses"] += 1
                path = _path_to_root(words, at)
                sentences_with_clause.add(path[-1])
                if word.relation in DEPENDENT:
                    counts["dependent_clauses"] += 1
                    complex_units.add(next(filter(starts_unit, path)))
    counts["clauses"] += counts["sentences"] - len(sentences_with_clause)
    counts["complex_t_units"] = len(complex_units)
    return counts


def _path_to_root(words: Sequence[Word], at: int) -> list[int]:
    path = [at]
    while words[path[-1]].relation != "ROOT":
        path.append(words[path[-1]].head)
    return path
