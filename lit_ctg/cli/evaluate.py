"""Score saved generations, ours or any other tool's, and write a report."""

import logging
from pathlib import Path

from lit_ctg.cli.options import Parser, import_plugins, typed
from lit_ctg.cli.terminal import printable
from lit_ctg.data.source import Reading
from lit_ctg.errors import UserError, require
from lit_ctg.evaluation.options import Evaluation

log = logging.getLogger(__name__)
HEADLINE = ["held_out_judge", "training_scorer", "perplexity", "dist_1", "dist_2", "dist_3", "length"]
REPORT_FILES = ("metrics.json", "report.html", "table.csv", "table.tex", "curve.svg")


def systems_parser(command: str, description: str | None) -> Parser:
    parser = Parser(command, description)
    meaning = "Generations. Each file, and each strength in it, is a system."
    parser.add_argument("--input", required=True, type=Path, nargs="+", action="extend", metavar="FILE", help=meaning)
    parser.add_options("How to read another tool's file", Reading)
    return parser


def check_report_folder(folder: Path) -> None:
    in_the_way = [name for name in REPORT_FILES if (folder / name).exists()]
    if folder.is_file() or (in_the_way and not (folder / "details.json").exists()):
        raise UserError(f"{folder} holds something other than a report. Choose another --output folder.")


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

    from lit_ctg.evaluation import tables
    from lit_ctg.evaluation.comparison import compare, metrics_for
    from lit_ctg.evaluation.ratings import rating_metrics
    from lit_ctg.evaluation.report import write_report
    from lit_ctg.evaluation.systems import attach_references, read_systems
    from lit_ctg.models.hardware import Placement
    from lit_ctg.models.pretrained import hide_loading_bars

    hide_loading_bars()
    systems = read_systems(args.input, reading)
    if options.references:
        attach_references(systems, options.references)
    metrics = metrics_for(systems, options, Placement.named(args.device, args.dtype)) | rating_metrics(
        args.ratings, systems
    )
    if "perplexity" in metrics and any(metric.is_control for metric in metrics.values()):
        require("matplotlib", "evaluate")
    comparison = compare(systems, metrics, args.baseline, args.group_by)
    write_report(comparison, args.output)
    print(printable(tables.as_text(tables.summary(comparison))))
    for system in systems:
        for metric, count in comparison.unscored.get(system.name, {}).items():
            log.warning("%s: %s could not score %s texts", system.name, metric, count)
    for omission in dict.fromkeys(omission for system in systems for omission in system.skipped):
        log.warning("Skipped %s", omission)
    log.info("The report is %s", args.output / "report.html")
