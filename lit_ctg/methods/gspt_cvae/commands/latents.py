"""Export texts' latents under a GSPT-CVAE, and plot them by label."""

import json
import logging
from pathlib import Path
from typing import Any

from lit_ctg.cli.libraries import load_libraries
from lit_ctg.cli.options import Parser, import_plugins, typed
from lit_ctg.data.source import Reading
from lit_ctg.errors import UserError, require
lazy from lit_ctg.checkpoints import load_as
lazy from lit_ctg.data.reader import Reader
lazy from lit_ctg.evaluation.figures import check_picture, drawing
lazy from lit_ctg.files import write_text
lazy from lit_ctg.methods.gspt_cvae.generator import LatentGenerator
lazy from lit_ctg.methods.gspt_cvae.pictures import draw_latents

PLOTTED = 5000


def main(command: str, argv: list[str]) -> None:
    import_plugins(argv)
    parser = Parser(command, __doc__)
    parser.add_argument("--ckpt_path", required=True, metavar="CKPT")
    parser.add_argument("--input", required=True, metavar="FILE", help="Texts, with their prompts if they have any.")
    parser.add_argument("--output", type=Path, metavar="OUT.jsonl", help="Each text's `mean` and `log_variance`.")
    parser.add_argument("--plot", type=Path, metavar="OUT.png", help=f"t-SNE of the first {PLOTTED:,} texts.")
    parser.add_backbone()
    parser.add_placement()
    parser.add_plugin()
    parser.add_options("How to read --input", Reading)
    args = parser.parse(argv)
    if not (args.output or args.plot) or (args.output and args.output.exists()):
        raise UserError("Name a new file for --output, for --plot, or for both.")

    load_libraries()

    reader = Reader(args.input, Reading.checked(**typed(args, Reading.model_fields)))
    role = reader.roles.need("text", "target")
    rows: list[dict[str, Any]] = [
        {"id": at} | record.values for at, record in enumerate(reader) if record.values.get(role)
    ]
    if len(rows) < (4 if args.plot else 1):
        raise UserError(f"{args.input} has {len(rows)} texts. Give more: a plot needs four.")
    if args.plot:
        check_picture(args.plot)
        require("sklearn", "evaluate")
    module = load_as(LatentGenerator, args.ckpt_path, args.device, args.dtype, **typed(args, ["backbone"]))
    found = module.posterior(
        [row[role] for row in rows], [row.get("prompt") or row.get("source") or row.get("title") or "" for row in rows]
    )
    if args.output:
        latents = zip(rows, found.mean.tolist(), found.log_variance.tolist(), strict=True)
        lines = (
            {"id": row["id"], "label": row.get("label"), "mean": mean, "log_variance": spread}
            for row, mean, spread in latents
        )
        write_text(args.output, "".join(json.dumps(line) + "\n" for line in lines))
    if args.plot:
        with drawing(args.plot, (8, 6)) as figure:
            draw_latents(figure, found.mean[:PLOTTED].cpu(), [str(row.get("label", "texts")) for row in rows[:PLOTTED]])
    logging.getLogger(__name__).info("Wrote %s", " and ".join(map(str, filter(None, (args.output, args.plot)))))
