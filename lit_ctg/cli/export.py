"""Save a checkpoint as a folder of safetensors and JSON, with no training state, to keep or to share.

Where it tunes a whole model, as PPO does, that folder is also a stock Hugging Face model, with any LoRA merged.
"""

import logging

import lit_ctg
from lit_ctg.cli.libraries import load_libraries
from lit_ctg.cli.options import CHECKPOINT, Parser, import_plugins, typed


def main(command: str, argv: list[str]) -> None:
    import_plugins(argv)
    parser = Parser(command, __doc__)
    parser.add_argument("--ckpt_path", required=True, metavar="CKPT", help=CHECKPOINT)
    parser.add_argument("--output", required=True, metavar="FOLDER", help="A new or empty folder.")
    parser.add_backbone()
    parser.add_plugin()
    args = parser.parse(argv)
    load_libraries()
    lit_ctg.export(args.ckpt_path, args.output, **typed(args, ["backbone"]))
    logging.getLogger(__name__).info("The export is %s", args.output)
