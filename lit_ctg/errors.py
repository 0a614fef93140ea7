"""Errors that the user can mend. The command line prints them without a traceback."""

import shlex
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class TooLongError(UserError):
    """A prompt and its new tokens exceed the model's context."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that does not exist, with the nearest one that does."""
    known = sorted(known)
    nearest = get_close_matches(name, known, n=1)
    remedy = f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."
    return UserError(f"Unknown {kind} {name}. {remedy}")


def first_line(error: BaseException) -> str:
    """The gist of a library's error."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def require(package: str, extra: str) -> ModuleType:
    """Import a package that comes with one of the project's extras."""
    try:
        return import_module(package)
    except ImportError as error:
        # By this interpreter, where lit-ctg is installed already, so pip adds the extra and looks for no other lit-ctg.
        remedy = f'{shlex.quote(sys.executable)} -m pip install "lit-ctg[{extra}]"'
        raise UserError(f"This needs {package}. Run: {remedy}") from error
