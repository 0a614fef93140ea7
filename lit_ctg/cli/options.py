"""Flags from option groups. Nothing here imports torch, so help and mistakes answer at once."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Collection, Iterable
from typing import Any, Literal, NoReturn, get_args, get_origin

from lit_ctg import plugins
from lit_ctg.errors import UserError, unknown
from lit_ctg.options import DTYPES, Options

CHECKPOINT = "A checkpoint, a run, an export, or an export's name on Hugging Face."


class Parser(ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"lit-ctg {command}", f"lit-ctg {command} [options]", description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    @property
    def flags(self) -> list[str]:
        return list(self._option_string_actions)

    def parse(self, args: list[str]) -> Namespace:
        # Looked for first: a mistyped flag would otherwise show up as a missing one.
        for flag in (arg.partition("=")[0] for arg in args if arg.startswith("--") and " " not in arg):
            if flag not in self.flags:
                raise unknown("option", flag, self.flags)
        return self.parse_args(args)

    def add_options(
        self, title: str, options: type[Options], hide: Collection[str] = (), hide_defaults: Collection[str] = ()
    ) -> None:
        """Only what the user typed reaches the namespace. A flag that is there already is left alone."""
        group = self.add_argument_group(title)
        for name, field in options.model_fields.items():
            if f"--{name}" in self.flags or name in hide:
                continue
            kinds = [field.annotation, *get_args(field.annotation)]
            choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
            shape: dict[str, Any] = {"metavar": "|".join(map(str, choices)) or "X"}
            if any(get_origin(kind) is list for kind in kinds):
                shape |= {"nargs": "+", "action": "extend"}
            elif bool in kinds:
                shape = {"nargs": "?", "const": True, "metavar": "true|false"}
            default = (
                f" Default: {field.default}."
                if name not in hide_defaults and field.default not in (None, [], False)
                else ""
            )
            text = f"{field.description or ''}{default}".replace("%", "%%")
            group.add_argument(f"--{name}", default=SUPPRESS, help=text, **shape)

    def add_placement(self) -> None:
        self.add_argument(
            "--device", default="auto", help="cpu, cuda, cuda:1 and so on. Default: a GPU if there is one."
        )
        self.add_argument("--dtype", default="float32", choices=DTYPES, help="Of the frozen models. Default: float32.")

    def add_backbone(self) -> None:
        meaning = "Where the checkpoint's model folder is now, or another model for a method that serves any."
        self.add_argument("--backbone", default=SUPPRESS, metavar="MODEL", help=meaning)

    def add_plugin(self) -> None:
        self.add_argument("--plugin", action="append", metavar="MODULE", help="Import your own module first.")


def typed(args: Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if hasattr(args, name)}


def import_plugins(args: list[str]) -> None:
    """Before the real parse, as a plugin may add options."""
    plugins.import_installed()
    parser = Parser("", None)
    parser.add_plugin()
    for name in parser.parse_known_args([arg for arg in args if arg not in ("-h", "--help")])[0].plugin or []:
        plugins.import_own(name)
        plugins.named.add(name)
