"""A thinking model's thoughts are written first, with no control. They then belong to the prompt."""

from collections.abc import Sequence

from lit_ctg.engine.scheduler import Pipeline
from lit_ctg.generation.rows import Row
from lit_ctg.models.language import LanguageModel

OPENING_TOKENS = 8  # at the end of a prompt, where a template opens or closes the thoughts
THOUGHTS_DRAW = 1 << 64


def think(backbone: LanguageModel, rows: Sequence[Row]) -> Pipeline[None]:
    """Rows that have thought already, and those that are no chat, are left as they are."""
    rows = [row for row in rows if row.is_reply and row.thoughts is None and row.prompt_ids]
    if not rows or not (span := backbone.thinking):
        return
    drafts: dict[Row, Row] = {}
    for row in rows:
        ending = row.prompt_ids[-OPENING_TOKENS:]
        row.thoughts, row.banned = [], [*row.banned, [span.opens]]
        if span.end_in(ending) is None:
            drafts[row] = _draft(backbone, row, span.opens in ending)
    yield list(drafts.values())
    for row, draft in drafts.items():
        thoughts = [token for token in draft.tokens if token not in backbone.end_ids]
        if span.opens not in [*row.prompt_ids[-OPENING_TOKENS:], *thoughts[:1]]:
            continue
        end = span.end_in(thoughts)
        row.notes["reasoning"] = backbone.tokenizer.decode(
            [token for token in thoughts[: end and end - len(span.closes)] if token != span.opens], True
        ).strip()
        has_begun_reply = end is not None and _is_visible(backbone, thoughts[end:])
        row.thoughts = thoughts + span.interrupts if end is None else thoughts[: len(thoughts) - has_begun_reply]
        row.prompt_ids = row.prompt_ids + row.thoughts


def _draft(backbone: LanguageModel, row: Row, is_open: bool) -> Row:
    """It runs to the reply's first visible token, which the reply then draws again."""
    span, settings = backbone.thinking, row.settings
    assert span is not None

    def has_ended(tokens: list[int]) -> bool:
        end = span.end_in(ending := tokens[-OPENING_TOKENS:])
        return not (is_open or tokens[0] == span.opens) or (end is not None and _is_visible(backbone, ending[end:]))

    room = backbone.context - len(row.prompt_ids) - settings.max_new_tokens - len(span.interrupts)
    own = {"max_new_tokens": max(1, min(settings.max_thinking_tokens, room)), "min_new_tokens": 0, "stop": []}
    draw = row.draw + THOUGHTS_DRAW
    return row.draft(settings=settings.model_copy(update=own), draw=draw, banned=(), until=has_ended)


def _is_visible(backbone: LanguageModel, tokens: list[int]) -> bool:
    return bool(backbone.tokenizer.decode(tokens).strip())
