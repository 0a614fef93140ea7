"""Write a blinded, shuffled CSV for people to rate. `evaluate --ratings` reads the filled copies."""

from pathlib import Path

from lit_ctg.cli.evaluate import systems_parser
from lit_ctg.cli.options import typed
from lit_ctg.data.source import Reading
from lit_ctg.errors import UserError
from lit_ctg.files import write_text
lazy from lit_ctg.evaluation.ratings import blinded_sheet
lazy from lit_ctg.evaluation.systems import read_systems


def main(command: str, argv: list[str]) -> None:
    parser = systems_parser(command, __doc__)
    parser.add_argument("--output", required=True, type=Path, metavar="SHEET.csv")
    parser.add_argument(
        "--questions", nargs="+", default=["attribute", "fluency"], help="A column for each, to take a number."
    )
    parser.add_argument("--prompts", type=int, default=50, metavar="N", help="How many prompts to draw. Default: 50.")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse(argv)
    if args.output.exists():
        raise UserError(f"{args.output} exists, and may hold ratings. Choose another --output.")
    if args.prompts < 1:
        raise UserError("--prompts must be 1 or more.")

    systems = read_systems(args.input, Reading.checked(**typed(args, Reading.model_fields)))
    write_text(args.output, blinded_sheet(systems, args.questions, args.prompts, args.seed))
    print(f"Give each rater a copy of {args.output}, then add --ratings COPIES to evaluate.")
