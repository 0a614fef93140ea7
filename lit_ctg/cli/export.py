"""Save a checkpoint's tuned model as a stock Hugging Face folder, with any LoRA merged."""

import logging
from pathlib import Path

from lit_ctg.cli.options import Parser, import_plugins
from lit_ctg.errors import UserError


def main(command: str, argv: list[str]) -> None:
    import_plugins(argv)
    parser = Parser(command, __doc__)
    parser.add_argument("--ckpt_path", required=True, metavar="CKPT", help="A checkpoint of PPO or of a classifier.")
    parser.add_argument("--output", required=True, type=Path, metavar="FOLDER", help="A new or empty folder.")
    parser.add_plugin()
    args = parser.parse(argv)
    if args.output.is_file() or any(args.output.glob("*")):
        raise UserError(f"{args.output} is in use. Choose another --output folder.")

    from lit_ctg.models.pretrained import hide_loading_bars
    from lit_ctg.training.checkpoints import load_module

    hide_loading_bars()
    load_module(args.ckpt_path).export(args.output)
    logging.getLogger(__name__).info("The model is in %s", args.output)
