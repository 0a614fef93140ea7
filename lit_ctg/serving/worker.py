"""One thread owns the models. Every request goes to its scheduler, and joins the running batch at the next step."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lit_ctg.engine.runner import INTERACTIVE
from lit_ctg.engine.scheduler import Scheduler
from lit_ctg.errors import UserError
from lit_ctg.generation.generator import Pieces, TextGenerator
from lit_ctg.generation.prompts import Result
from lit_ctg.generation.rows import Row
from lit_ctg.models.memory import release_memory
from lit_ctg.serving.limits import Limits, RefusalError
from lit_ctg.serving.metrics import Metrics
from lit_ctg.serving.orders import Order

log = logging.getLogger(__name__)
SEND_EVERY = 0.25  # seconds between a text's pieces, whose sending takes time from the model
STOPPING = "The server is shutting down. Try again shortly."


class Piece(NamedTuple):
    number: int  # of the text, in the request
    result: Result  # with only what is new
    prompt_tokens: int
    tokens: int


@dataclass(eq=False)
class Job:
    order: Order
    name: str  # of its model
    send: Callable[[Piece | BaseException | None], Any]  # None says that it was accepted
    streams: bool
    since: float = field(default_factory=time.monotonic)
    rows: dict[Row, int] = field(default_factory=dict)  # with their numbers
    pieces: Pieces = field(default_factory=Pieces)
    due: dict[int, float] = field(default_factory=dict)  # when each text's next piece may be sent
    finished: set[int] = field(default_factory=set)


class Worker:
    def __init__(self, limits: Limits) -> None:
        self.limits, self.metrics = limits, Metrics()
        self.models: dict[str, TextGenerator[Any]] = {}
        self.under_way: set[Job] = set()  # the event loop's own
        self.metrics.under_way.set_function(lambda: len(self.under_way))
        self.is_draining = self.is_closed = False
        self.inbox: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self.shared = self._scheduler()
        self.jobs: dict[Job, Scheduler] = {}
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def submit[Value](self, function: Callable[[], Value]) -> Future[Value]:
        """Use a model, between two steps."""
        outcome: Future[Value] = Future()

        def run() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(function())
                except Exception as error:
                    outcome.set_exception(error)

        self.inbox.put(run)
        return outcome

    def close(self) -> None:
        self.is_closed = True
        self.inbox.put(lambda: None)
        self.thread.join()

    # On the server's event loop

    async def call[Value](self, function: Callable[[], Value]) -> Value:
        return await asyncio.wrap_future(self.submit(function))

    async def write(self, order: Order, streams: bool = True) -> AsyncGenerator[Piece | None]:
        """None once the order is accepted, and then its pieces. Closing it stops the work."""
        order.check(self.limits)
        if self.is_draining:
            raise RefusalError(STOPPING, 503)
        if len(self.under_way) >= self.limits.max_queue:
            raise RefusalError(f"{self.limits.max_queue} requests are under way. Try again shortly.", 429)
        loop, pieces = asyncio.get_running_loop(), asyncio.Queue[Piece | BaseException | None]()

        def send(piece: Piece | BaseException | None) -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        name = next((name for name, model in self.models.items() if model is order.generator), "several")
        job, finished, outcome = Job(order, name, send, streams), 0, "cancelled"
        self.under_way.add(job)
        self.inbox.put(lambda: self._start(job, self.shared))
        try:
            while not job.rows or finished < len(job.rows):
                if isinstance(piece := await pieces.get(), BaseException):
                    outcome = "error"
                    raise piece
                finished += bool(piece and piece.result.finish_reason)
                outcome = "error" if piece and piece.result.error else outcome
                yield piece
            outcome = outcome if outcome == "error" else "finished"
        finally:
            self.under_way.remove(job)
            self.inbox.put(lambda: self._cancel(job))
            self.metrics.requests.labels(name, outcome).inc()
            self.metrics.seconds.labels(name).observe(time.monotonic() - job.since)

    async def drain(self, is_hurried: Callable[[], bool]) -> None:
        """Take no more. What has not finished in time gets an error."""
        self.is_draining, end = True, time.monotonic() + self.limits.drain_seconds
        while self.under_way and time.monotonic() < end and not is_hurried():
            await asyncio.sleep(0.05)
        for job in self.under_way:
            job.send(RefusalError(STOPPING, 503))

    # On its own thread

    def _scheduler(self) -> Scheduler:
        return Scheduler(self.limits.batch_size, INTERACTIVE)

    def _run(self) -> None:
        while not self.is_closed:
            for _ in range(self.inbox.qsize() or not (self.jobs or self.shared.tasks)):
                self.inbox.get()()
            for scheduler in {self.shared, *self.jobs.values()}:
                if scheduler.tasks:
                    self._step(scheduler)
                    if not (self.jobs or self.under_way):
                        release_memory()

    def _start(self, job: Job, scheduler: Scheduler) -> None:
        try:
            before, rows = job.rows, job.order.rows(self.limits)
            job.rows, self.jobs[job] = {row: number for number, row in enumerate(rows)}, scheduler
            job.pieces.sent = {new: job.pieces.sent.get(old, (0, 0)) for old, new in zip(before, rows, strict=False)}
            for task in job.order.generator.tasks(rows):
                scheduler.start(task)
        except Exception as error:
            self._fail(job, error)
        else:
            if not before:
                job.send(None)

    def _step(self, scheduler: Scheduler) -> None:
        jobs = [job for job, own in self.jobs.items() if own is scheduler]
        try:
            owners = {row: job for job in jobs for row in job.rows}
            for row in scheduler.step():
                if row in owners:
                    self._report(owners[row], row)
        except Exception as error:
            # Nobody knows whose fault it was, so each starts again alone. A row's draws give it the same text.
            self.shared = self._scheduler() if scheduler is self.shared else self.shared
            for job in filter(self.jobs.__contains__, jobs):
                self._start(job, self._scheduler()) if len(jobs) > 1 else self._fail(job, error)

    def _report(self, job: Job, row: Row) -> None:
        number, now = job.rows[row], time.monotonic()
        if number in job.finished:
            return
        if not job.due:
            self.metrics.first_token.labels(job.name).observe(now - job.since)
        has_grown = len(row.text) > job.pieces.sent.get(row, (0, 0))[0]
        if row.finish_reason or (now >= job.due.setdefault(number, now) and job.streams and has_grown):
            job.due[number] = now + SEND_EVERY
            prompt_tokens = len(row.prompt_ids) - len(row.thoughts or ())
            tokens = len(row.tokens) + len(row.thoughts or ())
            if row.finish_reason:
                job.finished.add(number)
                self.metrics.tokens.labels(job.name, "prompt").inc(prompt_tokens * (row.sample == 0))
                self.metrics.tokens.labels(job.name, "generated").inc(tokens)
            job.send(Piece(number, job.pieces.next(row), prompt_tokens, tokens))
        if len(job.finished) == len(job.rows):
            del self.jobs[job]

    def _cancel(self, job: Job) -> None:
        self.jobs.pop(job, None)
        for row in job.rows:
            row.cancel()
        if not (self.jobs or self.shared.tasks):
            release_memory()

    def _fail(self, job: Job, error: Exception) -> None:
        self._cancel(job)
        if not isinstance(error, UserError):
            log.error("A request failed", exc_info=error)
            error = RefusalError("The model failed on this request. The server's log has the cause.", 500)
        job.send(error)
