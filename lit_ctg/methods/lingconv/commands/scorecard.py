"""Compare paraphrases as LingConv's paper does, beside copying the source."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lit_ctg.cli.evaluate import systems_parser
from lit_ctg.cli.libraries import load_libraries
from lit_ctg.cli.options import typed
from lit_ctg.data.source import Reading
from lit_ctg.evaluation.options import Evaluation, check_report_folder
from lit_ctg.terminal import as_text, printable
lazy from lit_ctg.checkpoints import load_as
lazy from lit_ctg.evaluation import tables
lazy from lit_ctg.evaluation.comparison import compare
lazy from lit_ctg.evaluation.report import write_report
lazy from lit_ctg.evaluation.systems import System, read_systems
lazy from lit_ctg.files import write_json
lazy from lit_ctg.methods.lingconv import metrics
lazy from lit_ctg.methods.lingconv.english import tidy
lazy from lit_ctg.methods.lingconv.generator import Paraphraser
lazy from lit_ctg.scoring.encoder import TextEncoder

MEANING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BERTSCORE = ("bertscore_model", "bertscore_layer")


def main(command: str, argv: list[str]) -> None:
    parser = systems_parser(command, f"{__doc__} A row's target is its `control`, or else its `reference`.")
    parser.add_argument("--ckpt_path", required=True, metavar="CKPT", help="Whose extractor and scale to measure with.")
    parser.add_argument("--output", required=True, type=Path, metavar="FOLDER", help="For the report.")
    parser.add_argument("--embedding_model", default=MEANING_MODEL, help="The sentence encoder that judges meaning.")
    parser.add_options("BERTScore", Evaluation, hide=Evaluation.model_fields.keys() - set(BERTSCORE))
    parser.add_backbone()
    parser.add_placement()
    args = parser.parse(argv)
    options = Evaluation.checked(**typed(args, BERTSCORE))

    load_libraries()

    check_report_folder(args.output)
    systems = read_systems(args.input, Reading.checked(**typed(args, Reading.model_fields)))
    module = load_as(Paraphraser, args.ckpt_path, args.device, args.dtype, **typed(args, ["backbone"]))
    for result in (result for system in systems for result in system.results):
        result.prompt = tidy(result.context, module.spellings)
    rows = systems[0].results
    fixed: dict[str, list[Any]] = {
        "copy": [row.context for row in rows],
        "reference": [row.columns.get("reference") for row in rows],
    }
    for name, texts in reversed(fixed.items()):
        if all(isinstance(text, str) for text in texts) and name not in {system.name for system in systems}:
            results = [
                replace(row, text=tidy(str(text), module.spellings), error=None)
                for row, text in zip(rows, texts, strict=True)
            ]
            systems.insert(0, System(name, name, None, results))
    measures = {
        "bertscore": metrics.SourceBertScore(
            module.helper(TextEncoder, options.bertscore_model), options.bertscore_layer
        ),
        "target_error": metrics.AttributeGap(module),
        "source_distance": metrics.AttributeGap(module, to_source=True),
        "changed_cosine": metrics.ChangedCosine(module.helper(TextEncoder, args.embedding_model)),
        "unchanged": metrics.Unchanged(),
        "padded": metrics.Padded(),
    }
    comparison = compare(systems, measures)
    write_report(comparison, args.output)
    columns = ([comparison.values[system.name][name].value or 0 for system in systems] for name in list(measures)[:3])
    overall = metrics.overall(*columns).tolist()
    write_json(
        args.output / "overall.json", {system.name: score for system, score in zip(systems, overall, strict=True)}
    )
    header, *lines = tables.summary(comparison)
    scored = [[line[0], f"{score:.2f}", *line[1:]] for line, score in zip(lines, overall, strict=True)]
    print(printable(as_text([[header[0], "overall", *header[1:]], *scored])))
