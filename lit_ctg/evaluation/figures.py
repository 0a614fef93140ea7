"""Drawing with matplotlib, with no window and no global state."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lit_ctg.errors import UserError, require
from lit_ctg.files import atomic

# Names stay text: no $ starts mathematics.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "font.size": 10}


@contextmanager
def drawing(path: Path | None = None, size: tuple[float, float] = (9, 5)) -> Iterator[Any]:
    """Yield a figure, and then save it to `path`."""
    with require("matplotlib", "evaluate").rc_context(STYLE):
        figure = require("matplotlib.figure", "evaluate").Figure(figsize=size, layout="constrained")
        yield figure
        if path:
            with atomic(path) as draft:
                figure.savefig(draft, format=path.suffix[1:], dpi=130)


def check_picture(path: Path) -> None:
    require("matplotlib", "evaluate")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or path.exists():
        raise UserError(f"Cannot draw to {path}. Name a new file that ends in .png, .svg or .pdf.")
