"""Pick the strongest setting within a perplexity budget, on validation prompts."""

from pathlib import Path

from lit_ctg.cli import generate
from lit_ctg.cli.libraries import load_libraries
from lit_ctg.cli.options import typed
from lit_ctg.errors import UserError
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.files import write_json
from lit_ctg.terminal import as_text
lazy from lit_ctg import checkpoints
lazy from lit_ctg.evaluation import tables, tuning
lazy from lit_ctg.evaluation.comparison import compare, metrics_for
lazy from lit_ctg.evaluation.systems import System, read_systems

STRENGTHS = [0.25, 0.5, 0.75, 1, 1.5, 2]


def main(command: str, argv: list[str]) -> None:
    parser = generate.generation_parser(
        command, f"{__doc__} --strength lists the candidates: by default {STRENGTHS}.", argv
    )
    parser.add_argument(
        "--output", required=True, type=Path, metavar="OUT.jsonl", help="The trial texts. A rerun goes on from them."
    )
    parser.add_argument(
        "--budget", type=float, default=1.25, help="The most perplexity, as a multiple of plain. Default: 1.25."
    )
    parser.add_argument("--objective", default="training_scorer", metavar="METRIC", help="The control to raise.")
    parser.add_argument("--save", type=Path, metavar="CKPT", help="Write a checkpoint whose strength 1 is the choice.")
    parser.add_options("Judges", Evaluation, hide=["metrics"])
    args = parser.parse(argv)
    options = generate.settings_of(args)
    options["strength"] = [0, *options.get("strength", STRENGTHS)]
    if args.split == "test" or args.objective.startswith("held_out"):
        raise UserError(
            "Tuning on the test split or the held-out judge would spoil them. Use validation and the training scorer."
        )
    if args.save and (args.save.exists() or len(args.ckpt_path or []) != 1):
        raise UserError("--save needs a new file's name, and one --ckpt_path to copy.")

    load_libraries()

    evaluation = Evaluation.checked(**typed(args, Evaluation.model_fields), metrics=[args.objective, *tuning.GUARDS])
    prompts = generate.prompts_of(args)
    controller = generate.controller_of(args)
    settings = controller.provenance(**options)
    metrics = metrics_for([System("", "", None, [], settings)], evaluation, controller.placement)
    controller.generate_to(args.output, prompts, resume=True, **options)
    del controller
    found = tuning.trials(compare(read_systems([args.output]), metrics), args.objective, args.budget)
    rows = [
        [
            f"{trial.strength:g}",
            tables.number(abs(trial.control)),
            *(f"{ratio:.2f}x" for ratio in trial.ratios.values()),
            "yes" if trial.is_allowed else "no",
        ]
        for trial in found
    ]
    print(as_text([["strength", args.objective, *tuning.GUARDS, "allowed"], *rows]))
    choice = tuning.strongest(found)
    unit = choice and choice.strength * float(settings["strength_unit"])
    record = {"budget": args.budget, "strength_unit": unit, "trials": rows}
    write_json(args.output.with_name(f"{args.output.name}.choice.json"), record)
    if choice is None:
        raise UserError(
            "No strength keeps perplexity within the budget, and Dist-2 and length at 0.9 of plain. Try lower ones."
        )
    print(f"Chosen: --strength {choice.strength:g}. To make that strength 1, set strength_unit to {unit:g}.")
    if args.save:
        checkpoint = checkpoints.relocated(args.ckpt_path[0])
        # With the decoding options that the choice was made under.
        kept = {name: settings[name] for name in options.keys() - {"strength", "seed", "num_samples", "batch_size"}}
        checkpoint["hyper_parameters"]["generation"] |= kept | {"strength_unit": unit}
        checkpoint["hyper_parameters"] |= typed(args, ["backbone"])
        checkpoints.write(checkpoint, args.save)
