"""A backbone behind an OpenAI-compatible API."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from lit_ctg.engine.scheduler import Pipeline
from lit_ctg.errors import UserError
from lit_ctg.files import digest
from lit_ctg.generation.drafts import Draft, DraftRequest
from lit_ctg.generation.endpoint import NO_ANSWER, Endpoint, Habits, Question, check_endpoint
from lit_ctg.generation.prompts import Messages, as_turns, with_system
from lit_ctg.generation.replies import Reply
from lit_ctg.generation.settings import ApiSettings
from lit_ctg.migrations import former_reply_key

CONTINUE = "You complete texts. Write what comes next in the given text, and nothing else. Write 128 tokens or more."
BEGIN = "Write a long text that begins: {}"
GO_ON = "Go on from exactly where your reply stopped, and repeat nothing."
ECHO_WORDS = 3  # a reply that opens with so many of the text's last words is repeating them


def check_api(settings: ApiSettings) -> None:
    check_endpoint(settings.api_url, settings.api_model, settings.api_key_variable, settings.api_extra, "api_")
    for name in (name for name in ("top_k", "min_p", "repetition_penalty") if getattr(settings, name)):
        raise UserError(f"OpenAI's API has no {name}. Turn it off, and give it in --api_extra if the server takes it.")
    if settings.chat and settings.api == "completions":
        raise UserError("--chat needs --api chat.")


def conversation(request: DraftRequest, settings: ApiSettings) -> Messages:
    """A plain prompt takes the ScoPE paper's form: a system turn that asks for more, and the text between markers."""
    content, text = request.row.prompt.content, request.text
    if isinstance(content, str) and not settings.chat:
        asked = BEGIN.format(content) if settings.prefill else f"[Text] {content}{text} [Continuation]"
        turns = with_system(asked, CONTINUE)
        text = content + text if settings.prefill else ""
    else:
        turns = as_turns(content)
    turns = with_system(turns, settings.instruction) if settings.instruction else turns
    if not text:
        return turns
    return [
        *turns,
        {"role": "assistant", "content": text},
        *[{"role": "user", "content": GO_ON}] * (not settings.prefill),
    ]


def joined(before: str, reply: str, is_prefilled: bool) -> str:
    """What a chat's reply adds to the text before it. Replies may repeat that text, and lose their leading space."""
    if is_prefilled:
        return reply.removeprefix(before) if reply.startswith(before) else reply.removeprefix(before.strip())
    reply = re.sub(r" ?\[(Text|Continuation)\]", "", reply).lstrip()
    words = list(re.finditer(r"\S+", before))
    for word in words[: max(1, len(words) - ECHO_WORDS + 1)]:
        if re.match(rf"{re.escape(before[word.start() :].rstrip())}(?!\w)", reply):
            rest = reply[len(before[word.start() :].rstrip()) :]
            return rest.lstrip() if before[-1].isspace() else rest
    needs_space = before and reply and not before[-1].isspace() and reply[0] not in ".,;:!?)"
    return f" {reply}" if needs_space else reply


class ApiDrafter:
    """A draft is cut to the tokens that were asked for, as `split` counts them, whatever the server returns."""

    def __init__(
        self, settings: ApiSettings, split: Callable[[str], list[str]], usage: Counter[str], habits: Habits
    ) -> None:
        self.settings, self.split = settings, split
        self.whole_words = settings.api == "chat" and not settings.prefill
        self.endpoint = Endpoint(
            str(settings.api_url),
            str(settings.api_model),
            settings.api_key_variable,
            prefix="api_",
            timeout=settings.api_timeout,
            retries=settings.api_retries,
            concurrency=settings.api_concurrency,
            thinking_tokens=settings.api_thinking_tokens,
            budget_requests=settings.budget_requests,
            budget_tokens=settings.budget_tokens,
            usage=usage,
            habits=habits,
        )

    def draft(self, requests: Sequence[DraftRequest]) -> Pipeline[list[Draft]]:
        yield ()  # nothing is sent before this task's turn, and what the others have finished is saved first
        replies = self.endpoint.ask(map(self._question, requests))
        return [self._draft(*pair) for pair in zip(requests, replies, strict=True)]

    def _question(self, request: DraftRequest) -> Question:
        settings, row = self.settings, request.row
        cue = f"{settings.instruction}\n\n" if settings.instruction else ""
        is_chat = settings.api == "chat"
        content = conversation(request, settings) if is_chat else f"{cue}{row.prompt.content}{request.text}"
        draw = row.settings.seed, str(row.prompt.id), row.sample, request.draw
        seed = int(digest(*draw), 16) % 2**31
        former = former_reply_key(settings, content, request.tokens, seed, draw)
        return Question(content, request.tokens, settings.sent(), {"seed": seed}, draw, former)

    def _draft(self, request: DraftRequest, reply: Reply) -> Draft:
        settings, content, text = self.settings, request.row.prompt.content, reply.text
        if reply.error == NO_ANSWER and request.text:
            return Draft("", "stop")  # it found nothing to add
        if reply.error:
            return Draft("", "error", reply.error)
        if settings.api == "chat":
            prompt = content if isinstance(content, str) and not settings.chat else ""
            text = joined(prompt + request.text, text, settings.prefill)
            if reply.text.strip() and not (text.strip() or request.text or settings.prefill):
                return Draft("", "length")  # it only repeated the prompt, which is a miss and not the end of a text
        pieces = self.split(text)
        return Draft("".join(pieces[: request.tokens]), "length" if pieces[request.tokens :] else reply.finish_reason)
