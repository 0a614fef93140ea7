"""Generate from clean, noisy, very short and out-of-domain prompts, and compare the four in a report."""

from dataclasses import replace
from pathlib import Path

from lit_ctg.cli import generate
from lit_ctg.cli.libraries import load_libraries
from lit_ctg.cli.options import typed
from lit_ctg.data.source import Reading
from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation, check_report_folder
from lit_ctg.evaluation.perturbations import noisy, short
from lit_ctg.terminal import as_text, printable
lazy from lit_ctg.data.prompts import read_prompts
lazy from lit_ctg.evaluation import tables
lazy from lit_ctg.evaluation.comparison import compare, metrics_for
lazy from lit_ctg.evaluation.report import write_report
lazy from lit_ctg.evaluation.systems import System, read_systems

METRICS = ["rouge_1", "rouge_2", "rouge_l", "bleu", "perplexity", "dist_2"]


def main(command: str, argv: list[str]) -> None:
    parser = generate.generation_parser(command, f"{__doc__} The default metrics are {', '.join(METRICS)}.", argv)
    parser.add_argument(
        "--other_domain", metavar="FILE", help="Prompts and texts of another kind than were trained on."
    )
    parser.add_argument("--other_prompt_column", metavar="X", help="That file's column of prompts.")
    parser.add_argument("--output", required=True, type=Path, metavar="FOLDER", help="A rerun goes on from its texts.")
    parser.add_options("Metrics and judges", Evaluation, hide_defaults=["metrics"])
    args = parser.parse(argv)
    options = generate.settings_of(args)
    evaluation = Evaluation.checked(**{"metrics": METRICS} | typed(args, Evaluation.model_fields))
    check_report_folder(args.output / "report")

    load_libraries()

    clean = generate.prompts_of(args)
    if not all(isinstance(prompt.content, str) and prompt.columns.get("reference") for prompt in clean):
        raise UserError("Each prompt needs the text that followed it. Give --input with the columns prompt and text.")
    tests = {
        "clean": clean,
        "noisy": [replace(prompt, content=noisy(str(prompt.content), str(prompt.id))) for prompt in clean],
        "short": [replace(prompt, content=short(str(prompt.content))) for prompt in clean],
    }
    if args.other_domain:
        reading = Reading(prompt_column=args.other_prompt_column)
        tests["other-domain"] = read_prompts(args.other_domain, reading, control=args.control)[: len(clean)]
    controller = generate.controller_of(args)
    settings = controller.provenance(**options)
    metrics = metrics_for([System("", "", None, [], settings)], evaluation, controller.placement)
    files = {args.output / f"{name}.jsonl": prompts for name, prompts in tests.items()}
    for prompts in files.values():
        controller.rows(prompts, **options)  # refuses a bad one before any work
    for path, prompts in files.items():
        controller.generate_to(path, prompts, resume=True, **options)
    comparison = compare(read_systems(list(files)), metrics)
    write_report(comparison, args.output / "report")
    print(printable(as_text(tables.summary(comparison))))
