"""The entry point."""

import io
import logging
import sys
from importlib import import_module

from lit_ctg.errors import UserError, unknown

# Each command's module, which is imported only when it runs.
COMMANDS = {
    "fit": ("train", "Train from a config."),
    "validate": ("train", "Score a checkpoint on the validation split."),
    "test": ("train", "Score a checkpoint on the test split."),
    "predict": ("train", "Generate for a data set, over several processes."),
    "generate": ("generate", "Write text with a checkpoint."),
    "explain": ("explain", "Show the words that a critic favours, or a text's value."),
    "export": ("export", "Save a tuned model as a stock Hugging Face folder."),
    "evaluate": ("evaluate", "Score saved generations, and write a report."),
    "tune": ("tune", "Pick the strongest setting within a perplexity budget."),
    "ratings": ("ratings", "Write a blinded sheet for people to rate."),
    "preview": ("preview", "Show how a file or folder is read."),
}


def usage() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items())
    return f"usage: lit-ctg COMMAND [options]\n\n{commands}\n\nlit-ctg COMMAND --help lists a command's options."


def main(args: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if args is None else args) or ["--help"]
    if command in ("-h", "--help"):
        print(usage())
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a character still shows the text
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("lit_ctg")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    try:
        if command not in COMMANDS:
            raise unknown("command", command, COMMANDS)
        import_module(f"lit_ctg.cli.{COMMANDS[command][0]}").main(command, rest)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
