"""The one scheduler. It passes pipelines' requests to their models' engines, so that they share batches."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

from lit_ctg.engine.local import Engine
from lit_ctg.engine.requests import Request
from lit_ctg.engine.runner import BULK, Pace
from lit_ctg.models.hardware import inference

# It yields requests, and goes on once they have all finished. To yield none only lets other work have a turn.
type Pipeline[Value] = Generator[Sequence[Request], None, Value]


class Task[Text: Request]:
    """A pipeline, and the rows that it fills in. A row is done once it has a finish reason."""

    def __init__(self, rows: Sequence[Text], pipeline: Pipeline[Any]) -> None:
        self.pipeline = pipeline
        self.shown = dict.fromkeys(rows, 0)  # characters that have been reported, of the rows not yet reported done
        self.awaited: Sequence[Request] | None = None  # None before its start
        self.has_ended = False

    @property
    def size(self) -> int:
        return max(len(self.awaited or ()), len(self.shown))

    def advance(self) -> None:
        with inference():
            self.awaited = next(self.pipeline, None)
        self.has_ended = self.awaited is None
        for row in self.shown if self.has_ended else ():
            row.finish_reason = row.finish_reason or "stop"

    def news(self) -> list[Text]:
        """The rows that have grown or finished since the last call."""
        rows = [row for row, shown in self.shown.items() if row.finish_reason or len(row.text) > shown]
        for row in rows:
            self.shown[row] = len(row.text)
            if row.finish_reason:
                del self.shown[row]
        return rows


class Scheduler:
    def __init__(self, batch_size: int, pace: Pace = BULK) -> None:
        self.batch_size, self.pace = batch_size, pace
        self.tasks: list[Task[Any]] = []
        self.engines: dict[Any, Engine] = {}

    def start(self, task: Task[Any]) -> None:
        self.tasks.append(task)
        if task.awaited is None and not task.has_ended:
            task.advance()
        self._submit(task)

    def step(self) -> list[Any]:
        """One step of each engine. Returns the rows that have grown or finished."""
        for task in self.tasks:
            if all(row.finish_reason == "cancelled" for row in task.shown) and task.shown:
                task.pipeline.close()
                task.has_ended = True
                for request in task.awaited or ():
                    self._engine(request).abort(request)
        for engine in self.engines.values():
            if engine.running or engine.waiting:
                engine.step()
        for task in self.tasks:
            if not task.has_ended and all(request.finish_reason for request in task.awaited or ()):
                task.advance()
                self._submit(task)
        news = [row for task in self.tasks for row in task.news()]
        self.tasks = [task for task in self.tasks if not task.has_ended]
        return news

    def _submit(self, task: Task[Any]) -> None:
        for request in task.awaited or ():
            self._engine(request).submit(request)

    def _engine(self, request: Request) -> Engine:
        is_alone = request.longest > request.model.steady_positions
        if (key := (request.model, request.batch, is_alone)) not in self.engines:
            self.engines[key] = Engine(request.model, self.batch_size, self.pace, request.batch, is_alone)
        return self.engines[key]


def run[Text: Request](tasks: Iterable[Task[Text]], batch_size: int) -> Iterator[Text]:
    """Yield each row whenever it grows or finishes. A task starts when the batch has room for it."""
    scheduler, load = Scheduler(batch_size), 0
    for task in tasks:
        task.advance()
        while scheduler.tasks and load + task.size > batch_size:
            yield from scheduler.step()
            load = sum(running.size for running in scheduler.tasks)
        scheduler.start(task)
        load += task.size
    while scheduler.tasks:
        yield from scheduler.step()


def complete[Value](pipeline: Pipeline[Value], batch_size: int) -> Value:
    """Run one pipeline to its end, and return what it returns."""
    outcome: list[Value] = []

    def noted() -> Pipeline[None]:
        outcome.append((yield from pipeline))

    for _ in run([Task([], noted())], batch_size):
        pass
    return outcome[0]
