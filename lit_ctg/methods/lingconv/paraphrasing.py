"""From rows to sentences and back: targets, quality control, and the report on each sentence."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_ctg.engine.scheduler import Pipeline
from lit_ctg.files import digest
from lit_ctg.generation.rows import Row
from lit_ctg.methods.lingconv.attributes import NAMES, index, named
from lit_ctg.methods.lingconv.decoding import Draft, Sentence
from lit_ctg.methods.lingconv.english import is_english, sentence_spans, tidy
from lit_ctg.methods.lingconv.extractor import MAX_CHARACTERS
from lit_ctg.methods.lingconv.faithfulness import QUOTATION, Facts
from lit_ctg.methods.lingconv.search import search
from lit_ctg.methods.lingconv.selection import select
from lit_ctg.methods.lingconv.sentences import LONGEST_SENTENCE, SentenceWriter
from lit_ctg.methods.lingconv.targets import target_for
from lit_ctg.terminal import as_text

SENTENCES_AT_ONCE = 64
IN_QUOTATION = "It is part of a longer quotation, whose words are kept unless you give --faithful false."


def _split(module: SentenceWriter, row: Row) -> list[Sentence]:
    content: Any = row.prompt.content
    if len(content) > MAX_CHARACTERS:
        row.error = f"The text has {len(content):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it."
        return []
    settings = module.settings_of(row)
    quoted = [found.span() for found in QUOTATION.finditer(content)] if settings.faithful else []
    sentences = []
    for start, end in sentence_spans(content, settings.by_sentence):
        source = tidy(content[start:end], module.spellings)
        ids = module.backbone.plain_ids([source])[0]
        is_inside = any(opens < edge < closes for opens, closes in quoted for edge in (start, end))
        obstacle = IN_QUOTATION if is_inside else _obstacle(module, content[start:end], ids)
        sentences.append(Sentence(row, (start, end), source, ids, obstacle))
    if all(sentence.unchanged for sentence in sentences):
        row.error = sentences[0].unchanged if sentences else "The text is empty. Give a sentence."
    return sentences


def _obstacle(module: SentenceWriter, text: str, ids: list[int]) -> str | None:
    if not any(map(str.isalpha, text)):
        return "It has no words."
    if not is_english(text):
        return "It does not look like English, which is all that the model knows."
    if len(ids) > LONGEST_SENTENCE:
        return f"It has {len(ids)} tokens, and the limit for a sentence is {LONGEST_SENTENCE}. Split it."
    return "It has a character that the model cannot write." if module.backbone.tokenizer.unk_token_id in ids else None


def paraphrase(module: SentenceWriter, group: Sequence[Row]) -> Pipeline[None]:
    rows = {row: _split(module, row) for row in group}
    usable = [sentence for sentences in rows.values() for sentence in sentences if not sentence.unchanged]
    taken: dict[Any, list[str]] = {}
    for at in range(0, len(usable), SENTENCES_AT_ONCE):
        sentences = [sentence for sentence in usable[at : at + SENTENCES_AT_ONCE] if not sentence.row.finish_reason]
        for sentence in sentences:
            sentence.taken = taken.setdefault((id(sentence.row.prompt), sentence.row.strength, sentence.span), [])
        if sentences:
            _aim(module, sentences)
            yield from _write(module, sentences)
    for row, sentences in rows.items():
        row.finish_reason = row.finish_reason or ("error" if row.error else "stop")
        if row.finish_reason == "stop":
            _report(module, row, sentences)


def _aim(module: SentenceWriter, sentences: list[Sentence]) -> None:
    extractor, sources = module.extractor, list(dict.fromkeys(sentence.source for sentence in sentences))
    parsed = {
        source: (extractor.measure(doc), Facts(doc))
        for source, doc in zip(sources, extractor.parse(sources), strict=True)
    }
    controls = list({sentence.row.prompt.control or "" for sentence in sentences} - {""})
    references = dict(
        zip(controls, extractor.vectors([tidy(text, module.spellings) for text in controls]), strict=True)
    )
    for sentence in sentences:
        row, (sentence.own, sentence.facts) = sentence.row, parsed[sentence.source]
        # A prompt's samples take neighbours in the bank, which are distinct.
        first = int(digest(row.settings.seed, str(row.prompt.id), sentence.span), 16)
        drawn = (first + row.sample) % len(module.scale.bank)
        reference = references.get(row.prompt.control or "")
        target, sentence.corrections = target_for(sentence.own, reference, sentence.settings, module.scale, drawn)
        sentence.target = module.at_strength(sentence.own, target, row.power)


def _write(module: SentenceWriter, sentences: list[Sentence]) -> Pipeline[None]:
    way = sentences[0].settings.quality_control
    ranked: list[list[Draft]]
    if way == "none":
        ranked = [[draft] for draft in (yield from module.decode([module.draft(each) for each in sentences]))]
    else:
        ranked = yield from {"select": select, "search": search}[way](module, sentences)
    for sentence, drafts in zip(sentences, ranked, strict=True):
        reasons = [entry["refused"] for entry in sentence.trace if entry.get("refused")]
        for draft in drafts:
            if not (reason := module.objection(draft) or _unfit(module, sentence, draft.text)):
                sentence.text = draft.text
                sentence.taken.append(draft.text)
                sentence.row.tokens += draft.tokens
                break
            reasons.append(reason)
        else:
            sentence.unchanged = (
                f"No faithful paraphrase was found: what the model wrote {Counter(reasons).most_common(1)[0][0]}."
            )


def _unfit(module: SentenceWriter, sentence: Sentence, text: str) -> str | None:
    """Why a faithful paraphrase is still not what was asked for."""
    if not sentence.settings.faithful:
        return None
    if text in sentence.taken:
        return "was an earlier sample's"
    if sentence.settings.level and sentence.row.power:
        moves = np.stack([module.extractor.vectors([text])[0], sentence.target]) - sentence.own
        return None if moves[:, index("readability")].prod() > 0 else "did not move the reading level that way"
    return None


def _report(module: SentenceWriter, row: Row, sentences: list[Sentence]) -> None:
    content: Any = row.prompt.content
    measured = {sentence: sentence.text or sentence.source for sentence in sentences if hasattr(sentence, "target")}
    achieved = dict(zip(measured, module.extractor.vectors(list(measured.values())), strict=True))
    pieces, reports, end = [], [], 0
    for sentence in sentences:
        source = content[slice(*sentence.span)]
        pieces += [content[end : sentence.span[0]], sentence.text or source]
        end = sentence.span[1]
        reports.append({"source": source, "text": sentence.text or source, "unchanged": sentence.unchanged})
        if sentence in achieved:
            reports[-1] |= {
                "attribute_error": float(module.scale.error(achieved[sentence], sentence.target)),
                "target": named(sentence.target),
                "achieved": named(achieved[sentence]),
                "errors": named(module.scale.errors(achieved[sentence], sentence.target)),
                "corrections": sentence.corrections,
                "trace": [entry | {"returned": entry["text"] == sentence.text} for entry in sentence.trace],
            }
    row.settle("".join(pieces) + content[end:])
    row.notes |= {
        "attribute_error": float(np.mean([report["attribute_error"] for report in reports if "target" in report])),
        "unchanged": sum(bool(sentence.unchanged) for sentence in sentences),
        "sentences": reports,
    }


def shown(row: Row) -> str:
    """A finished row, for the terminal."""
    if row.error:
        return f"[Id {row.prompt.id}: {row.error}]"
    lines = [row.text]
    for report in row.notes["sentences"]:
        lines += [f"  [corrected] {correction}" for correction in report.get("corrections", [])]
        lines += [f"  [unchanged] {report['source'][:40]}... {report['unchanged']}"] * bool(report["unchanged"])
        if row.settings.show_attributes and "target" in report:  # type: ignore[attr-defined]
            columns = ("target", "achieved", "errors")
            table = [[name, *(f"{report[column][name]:g}" for column in columns)] for name in NAMES]
            lines.append(as_text([["attribute", "target", "achieved", "error in deviations"], *table]))
    return "\n".join([*lines, f"  [attribute error {row.notes['attribute_error']:.2f}]"])
