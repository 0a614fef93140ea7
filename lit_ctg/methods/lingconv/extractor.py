"""Measuring the 40 attributes of English texts with spaCy. It works alone: `Extractor()(["The cat sat."])`."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_ctg.data.reader import Reader
from lit_ctg.data.source import Reading
from lit_ctg.data.text_files import lines
from lit_ctg.errors import UserError, require
from lit_ctg.files import cache_entry, digest, write_json
from lit_ctg.methods.lingconv.attributes import COUNT, NAMES, from_lengths, named
from lit_ctg.methods.lingconv.lexical import lexical_measures
from lit_ctg.methods.lingconv.options import Extraction
from lit_ctg.methods.lingconv.syntax import Word, syntactic_counts

DEFINITIONS = 1  # raise it when an attribute changes for the same text
PIPELINE, COMMON_LEMMAS = "en_core_web_sm", 2000
MAX_CHARACTERS, REMEMBERED_TEXTS = 100_000, 100_000
ENTITIES = ("NORP", "GPE", "LAW", "MONEY", "ORDINAL")
PARTS_OF_SPEECH = ("CCONJ", "NOUN", "NUM", "PROPN", "SCONJ")
Vectors = NDArray[np.float64]


@cache
def pipeline() -> Any:
    spacy = require("spacy", "lingconv")
    try:
        return spacy.load(PIPELINE)
    except OSError:
        raise UserError(f"This needs spaCy's English model. Run: python -m spacy download {PIPELINE}") from None


@cache
def common_lemmas() -> frozenset[str]:
    """Of the commonest words in wordfreq, which takes the place of Lu's corpus list."""
    words = [word for word in require("wordfreq", "lingconv").top_n_list("en", 2 * COMMON_LEMMAS) if word.isalpha()]
    with cache_entry(f"{digest(DEFINITIONS, words, version('spacy'), pipeline().meta['version'])}.json") as path:
        if not path.exists():
            lemmas = (doc[0].lemma_.lower() for doc in pipeline().pipe(words, disable=["parser", "ner"]))
            write_json(path, list(dict.fromkeys(lemmas)))
        return frozenset(json.loads(path.read_bytes())[:COMMON_LEMMAS])


@lru_cache(REMEMBERED_TEXTS)
def age_stand_in(lemma: str) -> float:
    """No rated list may be redistributed. This line through word frequency gives "the" 3 years and the rarest 17."""
    return 17 - 1.8 * require("wordfreq", "lingconv").zipf_frequency(lemma, "en") if lemma.isalpha() else 0


@lru_cache(REMEMBERED_TEXTS)
def vowel_runs(word: str) -> int:
    return len(re.findall("[aeiouy]+", word.lower())) - word.lower().endswith("e")


class Extractor:
    def __init__(self, options: Extraction | None = None, lists: Mapping[str, Any] | None = None) -> None:
        """`lists` are a checkpoint's copies of the user's files."""
        self.options, self.remembered = options or Extraction(), dict[str, Vectors]()
        self.lists = dict(lists) if lists is not None else _read_lists(self.options)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that the values depend on."""
        model, ages, common = pipeline().meta["version"], self.lists.get("ages"), self.lists.get("common_words")
        frequencies = f"wordfreq {require('wordfreq', 'lingconv') and version('wordfreq')}"
        return {
            "definitions": DEFINITIONS,
            "parser": f"{PIPELINE} {model}",
            "common_words": f"own list {digest(common)[:12]}" if common else frequencies,
            "age_of_acquisition": f"own list {digest(ages)[:12]}" if ages else f"a stand-in from {frequencies}",
            "dependent_clauses": self.options.slot_18,
        }

    @cached_property
    def common(self) -> frozenset[str]:
        return frozenset(self.lists.get("common_words") or common_lemmas())

    @cached_property
    def adjectives(self) -> frozenset[str]:
        return frozenset(pipeline().get_pipe("lemmatizer").lookups.get_table("lemma_index")["adj"])

    def __call__(self, texts: str | Iterable[str]) -> list[dict[str, float]]:
        return [named(vector) for vector in self.vectors([texts] if isinstance(texts, str) else list(texts))]

    def vectors(self, texts: Sequence[str]) -> Vectors:
        """[texts, 40]. A text that was measured lately is not parsed again."""
        if len(self.remembered) > REMEMBERED_TEXTS:
            self.remembered.clear()
        new = list(dict.fromkeys(text for text in texts if text not in self.remembered))
        self.remembered.update(zip(new, map(self.measure, self.parse(new)), strict=True))
        return np.array([self.remembered[text] for text in texts]).reshape(len(texts), COUNT)

    def parse(self, texts: Sequence[str]) -> Iterator[Any]:
        longest = max(map(len, texts), default=1)
        if longest > MAX_CHARACTERS:
            raise UserError(f"A text has {longest:,} characters, and the limit is {MAX_CHARACTERS:,}. Split it.")
        # Runs of white space would become tokens of their own.
        return pipeline().pipe(
            (" ".join(text.split()) for text in texts), batch_size=min(256, MAX_CHARACTERS // max(1, longest))
        )

    def measure(self, doc: Any) -> Vectors:
        if not len(doc):
            return np.zeros(COUNT)
        words = [Word(token.tag_, token.pos_, token.dep_, token.head.i) for token in doc]
        lemmas, ages, syntax = [token.lemma_ for token in doc], self.lists.get("ages"), syntactic_counts(words)
        sentences, characters, syllables = syntax["sentences"], sum(map(len, doc)), 0
        for token in doc:
            syllables = syllables if token.is_punct else max(1, syllables + vowel_runs(token.text))
        kinds = Counter([*(word.pos for word in words), *(span.label_ for span in doc.ents)])
        tagged = zip(lemmas, (word.tag for word in words), strict=True)
        values = dict(zip(NAMES, lexical_measures(tagged, self.common, self.adjectives), strict=False))
        values |= {name: syntax[name] for name in NAMES[14:20]} | from_lengths(sentences, characters, len(doc))
        values |= zip(NAMES[28:38], (kinds[kind] / sentences for kind in (*ENTITIES, *PARTS_OF_SPEECH)), strict=True)
        values |= {
            "parsed_sentences": sentences,
            "dependent_clauses": syntax[self.options.slot_18],
            "stop_words": sum(token.is_stop for token in doc),
            "sentences": sentences,
            "characters": characters,
            "words_per_sentence": len(doc) / sentences,
            "syllables_per_sentence": syllables / sentences,
            "age_of_acquisition": sum(ages.get(lemma, 0) if ages else age_stand_in(lemma) for lemma in lemmas),
        }
        return np.array([values[name] for name in NAMES]).round(3)


def _read_lists(options: Extraction) -> dict[str, Any]:
    lists: dict[str, Any] = {}
    if options.common_words:
        listed = (line.split()[0].lower() for line in lines(Path(options.common_words), None) if line.strip())
        lists["common_words"] = list(dict.fromkeys(listed))[:COMMON_LEMMAS]
    if options.ages:
        senses: dict[str, list[float]] = defaultdict(list)
        for record in Reader(options.ages, Reading(header=True)):
            cells = {name.lower(): value for name, value in record.values.items()}
            try:
                senses[str(cells["word"]).strip()] += [] if cells["age"] in (None, "") else [float(cells["age"])]
            except KeyError, ValueError:
                raise UserError(
                    f"{record.place}: a list of ages needs the columns `word` and `age`, a number."
                ) from None
        lists["ages"] = {
            word: float(np.mean(found)) for word, found in senses.items() if found and np.isfinite(found).all()
        }
    for name in (name for name, found in lists.items() if not found):
        raise UserError(f"{getattr(options, name)} lists no word. Give a list, or leave out {name}.")
    return lists
