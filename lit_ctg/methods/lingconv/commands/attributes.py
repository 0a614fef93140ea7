"""Measure the 40 linguistic attributes of texts."""

import json
import logging
from pathlib import Path

from lit_ctg.cli.options import Parser, typed
from lit_ctg.data.source import Reading
from lit_ctg.errors import UserError
from lit_ctg.files import write_text
from lit_ctg.methods.lingconv.attributes import ATTRIBUTES, NAMES
from lit_ctg.methods.lingconv.options import Extraction
lazy from lit_ctg.data.reader import Reader
lazy from lit_ctg.methods.lingconv.extractor import Extractor


def main(command: str, argv: list[str]) -> None:
    parser = Parser(command, __doc__)
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("--text", action="append", help="A text. Repeat it for several.")
    given.add_argument("--input", metavar="FILE", help="A file or folder of texts.")
    given.add_argument("--list", action="store_true", help="Name the attributes.")
    parser.add_argument("--output", type=Path, metavar="OUT.jsonl", help="Save a row for each text.")
    parser.add_options("Word lists", Extraction)
    parser.add_options("How to read --input", Reading)
    args = parser.parse(argv)
    if args.list:
        print("\n".join(f"{attribute.name:<36}{attribute.label}" for attribute in ATTRIBUTES))
        return
    if args.output and args.output.exists():
        raise UserError(f"{args.output} exists. Choose another --output.")

    extractor, texts, ids = Extractor(Extraction.checked(**typed(args, Extraction.model_fields))), args.text, None
    if args.input:
        reader = Reader(args.input, Reading.checked(**typed(args, Reading.model_fields)))
        role, rows = reader.roles.need("text", "source", "prompt"), [record.values for record in reader]
        texts, ids = [row.get(role) or "" for row in rows], [row.get("id", at) for at, row in enumerate(rows)]
    measured = extractor(texts)
    lines = (
        json.dumps({"id": key, "text": text} | values) + "\n"
        for key, text, values in zip(ids or range(len(texts)), texts, measured, strict=True)
    )
    if args.output:
        write_text(args.output, "".join(lines))
    elif args.input:
        print(*lines, sep="", end="")
    else:
        print("\n".join(f"{name:<36}" + "".join(f"{values[name]:>10g}" for values in measured) for name in NAMES))
    logging.getLogger(__name__).info("Age of acquisition is by %s.", extractor.identity["age_of_acquisition"])
