"""The default quality control: write several candidates, and let the extractor find the nearest. Not in the paper."""

from collections.abc import Sequence
from itertools import cycle, islice

from lit_ctg.engine.scheduler import Pipeline
from lit_ctg.methods.lingconv.decoding import Draft, Sentence
from lit_ctg.methods.lingconv.sentences import SentenceWriter

# How far each candidate aims from the source to the target. Where that is out of reach, a nearer one may be faithful.
REACHES = (1.0, 0.7, 0.4, 1.0, 0.85, 1.15)
SECOND_REACHES = (0.5, 0.25, 0.1, 0.35)  # for a sentence that none of those gave a paraphrase
GREEDY = 3


def select(module: SentenceWriter, sentences: Sequence[Sentence]) -> Pipeline[list[list[Draft]]]:
    """Each sentence's different candidates that may be returned, nearest first."""
    ranked = yield from _round(module, sentences, REACHES, 0)
    if lacking := [sentence for sentence in sentences if not ranked[sentence]]:
        ranked |= yield from _round(module, lacking, SECOND_REACHES, sentences[0].settings.candidates)
    return list(ranked.values())


def _round(
    module: SentenceWriter, sentences: Sequence[Sentence], reaches: Sequence[float], first: int
) -> Pipeline[dict[Sentence, list[Draft]]]:
    settings = sentences[0].settings
    sampled = settings.replace(temperature=settings.candidate_temperature)
    drafts = [
        module.draft(sentence, reach, number, sampled if number >= GREEDY else None)
        for sentence in sentences
        for number, reach in enumerate(islice(cycle(reaches), settings.candidates), start=first)
    ]
    decoded = yield from module.decode(drafts)
    different = list({(draft.sentence, draft.text): draft for draft in decoded}.values())
    refusals = {draft: module.objection(draft) for draft in different}
    allowed = [draft for draft in different if not refusals[draft]]
    meanings = dict(zip(allowed, module.same_meaning(allowed), strict=True))
    refusals |= {draft: "changed the meaning" for draft, meaning in meanings.items() if meaning < settings.same_meaning}
    allowed = [draft for draft in allowed if not refusals[draft]]
    achieved = module.extractor.vectors([draft.text for draft in allowed])
    errors = {
        draft: float(module.scale.error(vector, draft.sentence.target))
        for draft, vector in zip(allowed, achieved, strict=True)
    }
    ranked = {sentence: list[Draft]() for sentence in sentences}
    for draft in sorted(different, key=lambda draft: errors.get(draft, float("inf"))):
        entry = {
            "text": draft.text,
            "error": errors.get(draft),
            "same_meaning": meanings.get(draft),
            "refused": refusals[draft],
        }
        draft.sentence.trace.append(entry)
        ranked[draft.sentence] += [draft] * (draft in errors)
    return ranked
