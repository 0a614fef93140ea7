"""Write text with a trained checkpoint, or with a baseline that needs no training."""

import logging
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import lit_ctg
from lit_ctg import plugins
from lit_ctg.cli.libraries import load_libraries
from lit_ctg.cli.options import CHECKPOINT, Parser, import_plugins, typed
from lit_ctg.data.source import Reading
from lit_ctg.errors import UserError
from lit_ctg.generation.settings import ApiSettings, MixSettings, Settings
from lit_ctg.terminal import printable
lazy from lit_ctg.data.prompts import read_prompts
lazy from lit_ctg.generation.generator import TextGenerator
lazy from lit_ctg.generation.outputs import refuse_existing
lazy from lit_ctg.generation.prompts import Prompt, as_prompts
lazy from lit_ctg.generation.rows import Row
lazy from lit_ctg.training.recipe import Recipe
lazy from lit_ctg.training.run import final_stage

log = logging.getLogger(__name__)


def _family(settings: type[Settings]) -> Iterator[type[Settings]]:
    yield settings
    for child in settings.__subclasses__():
        yield from _family(child)


def all_settings() -> dict[str, type[Settings]]:
    """The shared options, each method's, and those of any plugin, by their headings."""
    found = {"How to generate": Settings, "With several checkpoints": MixSettings, "With an API": ApiSettings}
    found |= {heading: resolve_name(name) for heading, name in plugins.SETTINGS.items()}
    return found | {kind.__name__: kind for kind in _family(Settings) if kind not in found.values()}


def generation_parser(command: str, description: str | None, args: list[str]) -> Parser:
    """The options that say which controller writes from which prompts."""
    import_plugins(args)
    parser = Parser(command, description)
    controller = parser.add_mutually_exclusive_group(required=True)
    controller.add_argument(
        "--ckpt_path", metavar="CKPT", nargs="+", action="extend", help=f"{CHECKPOINT} Several are mixed."
    )
    controller.add_argument("--config", action="append", help="The config of a baseline that needs no training.")
    parser.add_backbone()
    prompts = parser.add_mutually_exclusive_group(required=True)
    prompts.add_argument("--prompt", action="append", metavar="TEXT", help="A prompt. Repeat it for several.")
    prompts.add_argument("--input", metavar="FILE", help="A file or folder of prompts.")
    parser.add_argument("--split", choices=["train", "validation", "test"], help="Use only this part of --input.")
    parser.add_argument("--limit", type=int, metavar="N", help="Use only the first N prompts.")
    parser.add_argument("--control", metavar="TEXT", help="What to steer to, for a method that takes a text.")
    parser.add_placement()
    parser.add_plugin()
    for heading, settings in all_settings().items():
        parser.add_options(heading, settings, hide_defaults=settings.model_fields)
    parser.add_options("How to read --input", Reading)
    return parser


def settings_of(args: Namespace) -> dict[str, Any]:
    options = typed(args, {name for settings in all_settings().values() for name in settings.model_fields})
    if "strength" in options:
        options["strength"] = [part for value in options["strength"] for part in value.strip("[]").split(",") if part]
    Settings.checked(**{name: value for name, value in options.items() if name in Settings.model_fields})
    return options


def prompts_of(args: Namespace) -> list[Prompt]:
    reading = Reading.checked(**typed(args, Reading.model_fields))
    if args.limit is not None and args.limit < 1:
        raise UserError("--limit must be 1 or more.")

    if args.input is None:
        return as_prompts(args.prompt, args.control)[: args.limit]

    return read_prompts(args.input, reading, args.split, args.control)[: args.limit]


def controller_of(args: Namespace) -> TextGenerator[Any]:
    load_libraries("lit_ctg.checkpoints" if args.ckpt_path else "lit_ctg.training.stage")
    if args.ckpt_path:
        return lit_ctg.load(args.ckpt_path, device=args.device, dtype=args.dtype, **typed(args, ["backbone"]))

    given = {f"model.{name}": value for name, value in typed(args, ["backbone"]).items()}
    stage = final_stage(Recipe.read(args.config, given), None)
    return stage.module.eval().place(args.device, args.dtype)


def main(command: str, argv: list[str]) -> None:
    parser = generation_parser(command, f"{__doc__} The defaults are the checkpoint's.", argv)
    parser.add_argument("--output", type=Path, metavar="OUT.jsonl", help="Save the texts. Otherwise they are printed.")
    parser.add_argument("--resume", action="store_true", help="Go on from the finished rows of --output.")
    args = parser.parse(argv)
    options = settings_of(args)
    if args.resume and not args.output:
        raise UserError("--resume needs the --output to go on from.")
    if args.output:
        refuse_existing(args.output, args.resume)
    prompts = prompts_of(args)
    controller = controller_of(args)
    if args.output:
        results = controller.generate_to(args.output, prompts, resume=args.resume, **options)
    else:
        _show(controller, rows := controller.rows(prompts, **options))
        results = [row.result() for row in rows]
    if controller.usage:
        log.info(
            "API: %s", ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in controller.usage.items())
        )
    if failed := [result for result in results if result.error]:
        raise UserError(f"{len(failed):,} of {len(results):,} texts failed. Id {failed[0].id}: {failed[0].error}")


def _whole(row: Row) -> str:
    whole = row.result().whole
    return whole if row.separator or row.settings.chat else " ".join(whole.split())


def _show(controller: TextGenerator[Any], rows: list[Row]) -> None:
    display = controller.display(rows[0].settings) if rows else None
    if len(rows) == 1 and not display:
        print(printable(rows[0].result().before), end="")
        shown = 0
        for row in controller.write(rows, streaming=True):
            print(printable(row.text[shown:]), end="", flush=True)
            shown = len(row.text)
        print()
        return
    for _ in controller.write(rows):
        pass
    for row, following in zip(rows, [*rows[1:], None], strict=True):
        label = f"strength {row.strength:g} | " if len(row.settings.strength) > 1 else ""
        ends_group = following is None or following.prompt is not row.prompt
        print(label + printable((display or _whole)(row)), end="\n\n" if ends_group else "\n")
