"""Attributes 0 to 12: Lu's lexical measures (2012), from lemmas and Penn tags."""

from collections.abc import Container, Iterable

MARKS = frozenset({".", ",", ":", "``", "''", "-LRB-", "-RRB-", "#", "$", "SYM", "HYPH", "NFP", "_SP"})


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def lexical_measures(
    tagged: Iterable[tuple[str, str]], common: Container[str], adjectives: Container[str]
) -> list[float]:
    words = [(lemma.lower(), tag) for lemma, tag in tagged if tag not in MARKS]
    rare = [lemma for lemma, tag in words if lemma not in common and tag != "CD"]
    nouns = [lemma for lemma, tag in words if tag.startswith("NN")]
    qualities = [lemma for lemma, tag in words if tag.startswith("JJ")]
    verbs = [lemma for lemma, tag in words if tag.startswith("VB") and lemma not in ("be", "have")]
    adverbs = [
        lemma
        for lemma, tag in words
        if tag.startswith("RB") and (lemma in adjectives or lemma.removesuffix("ly") in adjectives)
    ]
    lexical = nouns + qualities + verbs + adverbs
    rare_lexical, types = [lemma for lemma in lexical if lemma not in common], len({lemma for lemma, _ in words})
    return [
        len(set(rare)),
        len(set(lexical)),
        len(set(rare_lexical)),
        len(words),
        len(rare),
        len(lexical),
        len(rare_lexical),
        ratio(len(set(rare)), types),
        ratio(len({lemma for lemma in verbs if lemma not in common}), len(verbs)),
        ratio(types, len(words)),
        ratio(len(set(verbs)), len(verbs)),
        ratio(len(set(qualities)), len(lexical)),
        ratio(len(set(adverbs)), len(lexical)),
    ]
