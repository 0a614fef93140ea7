"""One thread owns the models. It batches the requests that wait together, and takes turns among its batches."""

import asyncio
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from lit_ctg.errors import UserError
from lit_ctg.generation.rows import Prompt, Result, Row
from lit_ctg.generation.settings import ApiSettings
from lit_ctg.models.hardware import release_memory
from lit_ctg.serving.limits import Limits, RefusalError
from lit_ctg.training.controller import Controller

log = logging.getLogger(__name__)
Value = TypeVar("Value")
# A batch starts once no request has come for LULL seconds. While others run, requests wait PATIENCE for company.
LULL, PATIENCE, TURN, MOST_BATCHES = 0.04, 0.4, 0.05, 4
SEND_EVERY = 0.25  # seconds between a text's pieces, whose sending takes time from the model
STRONGEST = 10
# A request cannot name an address or a key, or lift a limit.
SERVERS_OWN = {"batch_size", "strength_unit", "max_thinking_tokens", *ApiSettings.own_fields()}


@dataclass
class Piece:
    index: int  # of the text, in the request
    result: Result  # with only the new text
    prompt_tokens: int
    tokens: int


@dataclass(eq=False)
class Job:
    controller: Controller
    make_rows: Callable[[], list[Row]]
    send: Callable[[Piece | BaseException | None], Any]  # None says that the request was accepted
    streams: bool
    rows: list[Row] = field(default_factory=list)
    sent: dict[int, int] = field(default_factory=dict)  # characters of each text; -1 once it is finished
    due: dict[int, float] = field(default_factory=dict)  # when each text's next piece may be sent
    since: float = field(default_factory=time.monotonic)
    is_alone: bool = False
    is_gone: bool = False

    def cancel(self) -> None:
        self.is_gone = True
        for row in self.rows:
            row.cancel()

    def report(self, row: Row) -> None:
        index = self.rows.index(row)
        start = self.sent.get(index, 0)
        is_due = self.streams and len(row.text) > start and time.monotonic() >= self.due.get(index, 0)
        if start >= 0 and not self.is_gone and (row.finish_reason or is_due):
            self.due[index] = time.monotonic() + SEND_EVERY
            self.sent[index] = -1 if row.finish_reason else len(row.text)
            self.send(Piece(index, replace(row.result(), text=row.text[start:]), len(row.prompt_ids), len(row.tokens)))


class Engine:
    def __init__(self, models: dict[str, Controller], limits: Limits) -> None:
        self.models, self.limits, self.under_way = models, limits, 0
        self.is_ready, self.is_closed = threading.Event(), False
        self.inbox: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self.waiting: list[Job] = []
        self.batches: deque[tuple[Iterator[Row], dict[Row, Job]]] = deque()
        self.thread = threading.Thread(target=self._run, daemon=True)

    # On the server's event loop

    async def call(self, function: Callable[[], Value]) -> Value:
        """Use a model for something other than writing."""
        outcome: Future[Value] = Future()

        def run() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(function())
                except Exception as error:
                    outcome.set_exception(error)

        self.inbox.put(run)
        return await asyncio.wrap_future(outcome)

    def check_length(self, *texts: Any) -> None:
        if (count := sum(len(str(text or "")) for text in texts)) > self.limits.max_prompt_characters:
            raise RefusalError(
                f"The texts have {count:,} characters, and the limit is {self.limits.max_prompt_characters:,}."
            )

    def _check(self, controller: Controller, prompts: Sequence[Prompt], options: dict[str, Any]) -> dict[str, Any]:
        for name in options.keys() & {*SERVERS_OWN, *controller.generation.costly}:
            raise RefusalError(f"A request cannot set {name}. Leave it out.", param=name)
        self.check_length(*(part for prompt in prompts for part in (prompt.content, prompt.control)), *options.values())
        limits, usual = self.limits, controller.generation
        options = {
            "max_new_tokens": min(usual.max_new_tokens, limits.max_new_tokens),
            "batch_size": limits.batch_size,
        } | options
        settings = usual.replace(**options)
        if settings.max_new_tokens > limits.max_new_tokens:
            raise RefusalError(f"Ask for at most {limits.max_new_tokens} new tokens.", param="max_tokens")
        if max(map(abs, settings.strength)) > STRONGEST:  # for some methods it counts drafts or rounds
            raise RefusalError(f"Ask for a strength within {STRONGEST}.", param="strength")
        if not 0 < len(prompts) * settings.num_samples * len(settings.strength) <= limits.max_texts:
            raise RefusalError(f"Ask for 1 to {limits.max_texts} texts at once.", param="n")
        if self.under_way >= limits.max_queue:
            raise RefusalError(f"{limits.max_queue} requests are under way. Try again shortly.", 429)
        return options

    async def write(
        self, controller: Controller, prompts: Sequence[Prompt], options: dict[str, Any], streams: bool = True
    ) -> AsyncIterator[Piece | None]:
        """None once the request is accepted, and then its pieces. Closing it stops the work."""
        options, loop = self._check(controller, prompts, options), asyncio.get_running_loop()
        pieces: asyncio.Queue[Any] = asyncio.Queue()

        def send(piece: Any) -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        job, finished = Job(controller, lambda: controller.rows(prompts, **options), send, streams), 0
        self.under_way += 1
        self.inbox.put(lambda: self._admit(job))
        try:
            while not job.rows or finished < len(job.rows):
                if isinstance(piece := await pieces.get(), BaseException):
                    raise piece
                finished += bool(piece and piece.result.finish_reason)
                yield piece
        finally:
            self.under_way -= 1
            job.cancel()

    def close(self) -> None:
        self.is_closed = True
        self.inbox.put(lambda: None)
        self.thread.join()

    # On the engine's thread

    def warm_up(self) -> None:
        for controller in self.models.values():
            controller.warm_up()
        self.is_ready.set()

    def _run(self) -> None:
        while not self.is_closed:
            with suppress(queue.Empty):
                self.inbox.get(timeout=0 if self.batches else LULL if self.waiting else None)()
                for _ in range(self.inbox.qsize()):
                    self.inbox.get()()
            self._start_batch()
            if self.batches:
                self._take_turn()
                if not (self.batches or self.waiting):
                    release_memory()

    def _admit(self, job: Job) -> None:
        try:
            job.rows = job.make_rows()
        except Exception as error:
            return self._fail(job, error)
        self.waiting.append(job)
        if not job.is_alone:
            job.send(None)
        return None

    def _start_batch(self) -> None:
        self.waiting, now = [job for job in self.waiting if not job.is_gone], time.monotonic()
        if not self.waiting or len(self.batches) >= MOST_BATCHES:
            return
        first = self.waiting[0]
        if now - first.since < PATIENCE and (self.batches or now - self.waiting[-1].since < LULL):
            return
        jobs, key = [first], first.controller.batch_key(first.rows[0].settings)
        for job in [] if first.is_alone else self.waiting[1:]:
            fits = sum(len(each.rows) for each in (*jobs, job)) <= self.limits.batch_size
            if (
                fits
                and not job.is_alone
                and job.controller is first.controller
                and job.controller.batch_key(job.rows[0].settings) == key
            ):
                jobs.append(job)
        self.waiting = [job for job in self.waiting if job not in jobs]
        owners = {row: job for job in jobs for row in job.rows}
        self.batches.appendleft((_written(first.controller, list(owners)), owners))

    def _take_turn(self) -> None:
        (rows, owners), end = self.batches.popleft(), time.monotonic() + TURN
        jobs = set(owners.values())
        try:
            for row in rows:
                owners[row].report(row)
                if all(job.is_gone for job in jobs):
                    return
                if time.monotonic() > end:
                    self.batches.append((rows, owners))
                    return
        except Exception as error:
            # Nobody knows whose fault it was, so each starts again alone. A row's draws give it the same text.
            for job in jobs:
                job.is_alone = True
                self._admit(job) if len(jobs) > 1 else self._fail(job, error)

    def _fail(self, job: Job, error: Exception) -> None:
        if not isinstance(error, UserError):
            log.error("A request failed", exc_info=error)
            error = RefusalError("The model failed on this request. The server's log has the cause.", 500)
        job.send(error)


def _written(controller: Controller, rows: list[Row]) -> Iterator[Row]:
    """As a generator, so that an error comes up when it is read."""
    yield from controller.write(rows, streaming=True)
