import contextlib
import socket
import threading
import time
from unittest import mock

import pytest

import lit_ctg
from lit_ctg.engine.local import Engine
from lit_ctg.serving.app import build_app
from lit_ctg.serving.limits import Limits
from lit_ctg.serving.server import Server
from lit_ctg.serving.worker import Worker


def wait_for(condition, seconds=30):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


@contextlib.contextmanager
def serving(models, key=None, port=0, **limits):
    """The real application on a real port of loopback."""
    worker = Worker(Limits(**{"drain_seconds": 0} | limits))
    worker.models = models
    server = Server(build_app(worker, key), worker.drain)
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        wait_for(lambda: server.started)
        try:
            yield worker, f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
            worker.close()


@contextlib.contextmanager
def stepwise():
    """Yield the requests of each step of the engines, and a semaphore that each step waits for."""
    steps, allowed, step = [], threading.Semaphore(0), Engine.step

    def held(engine):
        assert allowed.acquire(timeout=60)
        steps.append(step(engine))

    with mock.patch.object(Engine, "step", held):
        try:
            yield steps, allowed
        finally:
            allowed.release(10**4)


@pytest.fixture(scope="module")
def load(trained):
    """In float64, where a text does not depend on its batch."""
    return lambda config: lit_ctg.load(trained(config), dtype="float64")
