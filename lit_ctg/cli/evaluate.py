"""Score saved generations, ours or any other tool's, and write a report."""

import logging
from pathlib import Path

from lit_ctg.cli.libraries import load_libraries
from lit_ctg.cli.options import Parser, import_plugins, typed
from lit_ctg.data.source import Reading
from lit_ctg.evaluation.options import HEADLINE, Evaluation, check_report_folder
from lit_ctg.terminal import as_text, printable
lazy from lit_ctg.evaluation import tables
lazy from lit_ctg.evaluation.run import evaluate
lazy from lit_ctg.models.hardware import Placement

log = logging.getLogger(__name__)


def systems_parser(command: str, description: str | None) -> Parser:
    parser = Parser(command, description)
    meaning = "Generations. Each file, and each strength in it, is a system."
    parser.add_argument("--input", required=True, type=Path, nargs="+", action="extend", metavar="FILE", help=meaning)
    parser.add_options("How to read another tool's file", Reading)
    return parser


def main(command: str, argv: list[str]) -> None:
    parser = systems_parser(command, f"{__doc__} The default metrics are {', '.join(HEADLINE)}.")
    parser.add_argument(
        "--output", required=True, type=Path, metavar="FOLDER", help="An earlier report there is replaced."
    )
    parser.add_argument(
        "--baseline", metavar="SYSTEM", help="What differences are from. Default: strength 0, or the first."
    )
    parser.add_argument(
        "--group_by", nargs="+", action="extend", default=[], metavar="COLUMN", help="Also report by its values."
    )
    parser.add_argument(
        "--ratings", nargs="+", action="extend", default=[], type=Path, metavar="SHEET", help="Filled `ratings` sheets."
    )
    parser.add_placement()
    parser.add_plugin()
    import_plugins(argv)
    parser.add_options("Metrics and judges", Evaluation, hide_defaults=["metrics"])
    args = parser.parse(argv)
    options = Evaluation.checked(**{"metrics": HEADLINE} | typed(args, Evaluation.model_fields))
    reading = Reading.checked(**typed(args, Reading.model_fields))
    check_report_folder(args.output)

    load_libraries()

    placement = Placement.named(args.device, args.dtype)
    found = evaluate(args.input, args.output, options, reading, placement, args.baseline, args.group_by, args.ratings)
    print(printable(as_text(tables.summary(found))))
    log.info("The report is %s", args.output / "report.html")
