"""The entry point."""

import io
import logging
import os
import sys
from importlib import import_module

from lit_ctg import plugins
from lit_ctg.errors import UserError, unknown
from lit_ctg.terminal import PrintableFormatter, printable
lazy from lit_ctg.files import explained

# Each command's module, which is imported only when it runs.
COMMANDS = {
    "fit": ("train", "Train from a config."),
    "validate": ("train", "Score a checkpoint on the validation split."),
    "test": ("train", "Score a checkpoint on the test split."),
    "predict": ("train", "Generate for a data set, over several processes."),
    "sweep": ("sweep", "Search over a config's values."),
    "fetch": ("train", "Download every model that a config needs."),
    "dashboard": ("train", "Save a W&B workspace for a config's method."),
    "generate": ("generate", "Write text with a checkpoint."),
    "serve": ("serve", "Serve a page and an OpenAI-compatible API."),
    "explain": ("explain", "Show the words that a critic favours, or a text's value."),
    "export": ("export", "Save a checkpoint as a folder of safetensors, to share."),
    "evaluate": ("evaluate", "Score saved generations, and write a report."),
    "robustness": ("robustness", "Score a checkpoint on noisy, very short and out-of-domain prompts."),
    "tune": ("tune", "Pick the strongest setting within a perplexity budget."),
    "ratings": ("ratings", "Write a blinded sheet for people to rate."),
    "preview": ("preview", "Show how a file or folder is read."),
}


def commands() -> dict[str, tuple[str, str]]:
    """Each command's module and summary."""
    shared = {name: (f"lit_ctg.cli.{module}", summary) for name, (module, summary) in COMMANDS.items()}
    own = plugins.COMMANDS.items()
    return shared | {name: (f"lit_ctg.methods.{method}.commands.{name}", summary) for name, (method, summary) in own}


def usage() -> str:
    listed = "\n".join(f"  {name:<12}{summary}" for name, (_, summary) in commands().items())
    return f"usage: lit-ctg COMMAND [options]\n\n{listed}\n\nlit-ctg COMMAND --help lists a command's options."


def main(args: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if args is None else args) or ["--help"]
    if command in ("-h", "--help"):
        print(usage())
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a character still shows the text
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # on Linux, torch then keeps large tensors in huge pages
    log = logging.getLogger("lit_ctg")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.handlers[0].setFormatter(PrintableFormatter())
    log.setLevel(logging.INFO)
    try:
        if command not in (known := commands()):
            raise unknown("command", command, known)
        import_module(known[command][0]).main(command, rest)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except (UserError, OSError) as error:
        cause = f"{error.filename or 'A file'}: {explained(error)}" if isinstance(error, OSError) else str(error)
        print(f"error: {printable(cause)}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
