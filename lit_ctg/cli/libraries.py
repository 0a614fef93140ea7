"""The slow imports, which a command makes once it has checked its arguments."""

import gc
from functools import cache


@cache
def load_libraries() -> None:
    """They make a million objects that live for good. Searching those for garbage would cost seconds."""
    gc.disable()
    try:
        from lit_ctg.models.cores import sharing
        from lit_ctg.training.stage import quieten

        sharing.start()
        quieten()
    finally:
        gc.freeze()
        gc.enable()
