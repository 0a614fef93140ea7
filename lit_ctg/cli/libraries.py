"""The slow imports, which a command makes once it has checked its arguments."""

import atexit
import gc
from functools import cache
from importlib import import_module

lazy from lit_ctg.models.cores import sharing
lazy from lit_ctg.models.pretrained import hide_loading_bars


@cache
def load_libraries(*modules: str) -> None:
    """They make a million objects that live for good. Searching those for garbage would cost seconds."""
    gc.disable()
    try:
        for module in modules:
            import_module(module)
        sharing.start()
        hide_loading_bars()
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton, which torch's CUDA build imports, lists its objects as leaks
