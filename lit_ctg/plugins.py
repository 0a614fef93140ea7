"""The user's own code. A command line or a config may name it; a checkpoint or an output file may not."""

import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from lit_ctg.errors import UserError, first_line

STORED = {"stored": True}  # the validation context of options that were read from a checkpoint or an output file
named: set[str] = set()  # the modules given to --plugin


def import_own(name: str) -> Any:
    """A module or something in one, also from the working folder, as under `python -m`."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import {name}: {first_line(error)}. Check the name, or install it first.") from None
