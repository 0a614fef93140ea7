"""ScoPE's loop: the backbone drafts a block, the editor changes it, and the backbone goes on from the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lit_ctg.engine.scheduler import Pipeline
from lit_ctg.files import digest
from lit_ctg.generation.drafts import Draft, Drafter, DraftRequest
from lit_ctg.generation.rows import Row
from lit_ctg.methods.scope.editing import Block
from lit_ctg.methods.scope.settings import ScopeSettings
from lit_ctg.scoring.masked import MaskedModel

TRIES = 3  # for a draft that holds no whole token, each with twice the room
CHARACTERS_A_TOKEN = 16  # more than enough, so that a long text is not tokenised again for every block
EMPTY = "The replies held no new text. Try --api completions, --prefill, --chat, or a larger --block_size or model."


@dataclass
class _Progress:
    row: Row
    text: str = ""  # the row's own text may be held back at a stop string
    blocks: int = 0
    misses: int = 0


def write_blocks(
    rows: Sequence[Row],
    drafter: Drafter,
    reader: MaskedModel,
    edit: Callable[[list[Block]], None],
    merits: Callable[[list[Block], list[str]], list[float]],
) -> Pipeline[None]:
    """`merits` scores edited blocks, each after the new text so far. `row.tokens` counts in the editor's tokens."""
    settings = rows[0].settings
    assert isinstance(settings, ScopeSettings)
    going = [_Progress(row) for row in rows]
    while going := [progress for progress in going if not progress.row.finish_reason]:
        requests = [_request(progress, number, settings) for progress in going for number in range(settings.drafts)]
        drafts = yield from drafter.draft(requests)
        blocks = [_block(*pair, reader, settings, drafter.whole_words) for pair in zip(requests, drafts, strict=True)]
        usable = {at: block for at, block in enumerate(blocks) if block.texts}
        edit(list(usable.values()))
        merit = dict.fromkeys(usable, 0.0)
        if settings.drafts > 1 and usable:
            merit = dict(zip(usable, merits(list(usable.values()), [requests[at].text for at in usable]), strict=True))
        for index, progress in enumerate(going):
            own = range(index * settings.drafts, (index + 1) * settings.drafts)
            # A failed draft fails its row, so that a rerun gives the text that an unbroken run would.
            best = max(own, key=lambda at: (bool(drafts[at].error), merit.get(at, -np.inf)))
            _commit(progress, drafts[best], blocks[best], settings)


def _request(progress: _Progress, number: int, settings: ScopeSettings) -> DraftRequest:
    written = len(progress.row.tokens)
    tokens = (min(settings.block_size, settings.max_new_tokens - written) + 1) * 2**progress.misses
    draw = int(digest(progress.blocks, progress.misses, number)[:15], 16)
    return DraftRequest(progress.row, progress.text, tokens, draw, max(0, settings.min_new_tokens - written))


def _block(
    request: DraftRequest, draft: Draft, reader: MaskedModel, settings: ScopeSettings, whole_words: bool
) -> Block:
    """The draft's last token is only looked at, and is then dropped: it may be half a word."""
    row = request.row
    ids, texts = reader.split(draft.text)
    room = min(settings.max_new_tokens - len(row.tokens), reader.window - 3)
    count = max(0, min(len(ids) - (draft.finish_reason != "stop"), room))
    if settings.api_url:  # a second try has more room, which a server may fill. One character may exceed a block
        first_whole = next((at for at, text in enumerate(texts, start=1) if text), 0)
        count = min(count, max(settings.block_size, first_whole))
    while 0 < count < len(ids) and not texts[count - 1]:  # inside a character
        count -= 1
    if whole_words and count < len(ids):
        count = next((at for at in range(count, 0, -1) if texts[at][:1].isspace()), count)
    wanted = min(settings.editor_context, reader.window - 3 - count)
    before = row.result().context + request.text
    context = reader.split(before[-CHARACTERS_A_TOKEN * (wanted + 1) :]).ids[-wanted:] if wanted else []
    random = np.random.default_rng(int(digest(settings.seed, str(row.prompt.id), row.sample, request.draw), 16))
    following = "".join(texts[count:])
    return Block(row, reader.wrap(context + ids[: count + 1]), 1 + len(context), texts[:count], following, random)


def _commit(progress: _Progress, draft: Draft, block: Block, settings: ScopeSettings) -> None:
    row = progress.row
    if row.finish_reason:  # cancelled
        return
    progress.text += "".join(block.texts)
    row.tokens += block.own_ids
    progress.blocks += bool(block.texts)
    progress.misses = 0 if block.texts else progress.misses + 1
    if settings.show_edits and block.texts:
        row.notes.setdefault("blocks", []).append({"drafted": block.drafted, "edited": block.texts})
    has_ended = draft.finish_reason == "stop" and not block.following
    # The next character may take more tokens than are left.
    is_full = settings.max_new_tokens - len(row.tokens) < (1 if block.texts or not block.following else 4)
    if draft.error or (progress.misses == TRIES and not (has_ended or is_full)):
        row.finish_reason, row.error = "error", draft.error or EMPTY
    elif has_ended and (len(row.tokens) >= settings.min_new_tokens or progress.misses == TRIES):
        row.finish_reason = "stop"
    elif is_full:
        row.finish_reason = "length"
    row.settle(progress.text)


def marked(row: Row) -> str:
    """For a terminal: blocks between bars, with each edit as [old -> new]."""

    def piece(old: str, new: str) -> str:
        return new if old == new else f"{' ' * new.startswith(' ')}[{old.strip()} -> {new.strip()}]"

    blocks = (
        " |" + "".join(map(piece, block["drafted"], block["edited"], strict=True))
        for block in row.notes.get("blocks", ())
    )
    return " ".join((row.result().before + ("".join(blocks) or row.text)).split())
