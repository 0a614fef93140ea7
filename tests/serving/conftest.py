import contextlib
import socket
import threading
import time

import pytest
import uvicorn

import lit_ctg
from lit_ctg.serving.app import build_app
from lit_ctg.serving.engine import Engine
from lit_ctg.serving.limits import Limits


def wait_for(condition, seconds=30):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


@contextlib.contextmanager
def serving(models, key=None, **limits):
    """The real application on a real port of loopback."""
    engine = Engine(models, Limits(**limits))
    server = uvicorn.Server(uvicorn.Config(build_app(engine, key), log_level="error", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        wait_for(lambda: server.started)
        try:
            yield engine, f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def load(trained):
    """In float64, where a text does not depend on its batch."""
    return lambda config: lit_ctg.load(trained(config), dtype="float64")
