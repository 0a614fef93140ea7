"""The slow imports, which a command makes once it has checked its arguments."""

import atexit
import gc
import os
from functools import cache
from importlib import import_module

lazy from lit_ctg.models.cores import sharing
lazy from lit_ctg.models.pretrained import hide_loading_bars


@cache
def load_libraries(*modules: str) -> None:
    """They make a million objects that live for good. Searching those for garbage would cost seconds."""
    atexit.register(_end_quietly)  # before the libraries' own handlers, so that it runs after them
    gc.disable()
    try:
        for module in modules:
            import_module(module)
        sharing.start()
        hide_loading_bars()
    finally:
        gc.freeze()
        gc.enable()


def _end_quietly() -> None:
    """Triton, which torch's CUDA build imports, would list its frozen objects as leaks. Freeing them takes a second."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
