"""Paraphrase a text file with LingConv, sentence by sentence, and keep its layout."""

import logging
from pathlib import Path

from lit_ctg.cli.libraries import load_libraries
from lit_ctg.cli.options import Parser, import_plugins, typed
from lit_ctg.data.text_files import open_text
from lit_ctg.errors import UserError
from lit_ctg.files import write_json, write_text
from lit_ctg.methods.lingconv.settings import ParaphraseSettings
from lit_ctg.terminal import printable
lazy from lit_ctg.checkpoints import load_as
lazy from lit_ctg.methods.lingconv.extractor import MAX_CHARACTERS
lazy from lit_ctg.methods.lingconv.generator import Paraphraser

log = logging.getLogger(__name__)
SEVERAL_TEXTS = ("num_samples", "chat", "truncate", "stop", "show_attributes")


def main(command: str, argv: list[str]) -> None:
    import_plugins(argv)
    parser = Parser(command, __doc__)
    parser.add_argument("--ckpt_path", required=True, metavar="CKPT")
    parser.add_argument("--input", required=True, type=Path, metavar="FILE", help="Plain text.")
    parser.add_argument(
        "--output", required=True, type=Path, metavar="FILE", help="In UTF-8, with FILE.sentences.json."
    )
    parser.add_argument("--control", metavar="TEXT", help="A sentence whose complexity to match.")
    parser.add_argument("--encoding", help="The input's, where it is not UTF-8, UTF-16 or Windows-1252.")
    parser.add_backbone()
    parser.add_placement()
    parser.add_plugin()
    parser.add_options("The aim", ParaphraseSettings, SEVERAL_TEXTS, hide_defaults=ParaphraseSettings.model_fields)
    args = parser.parse(argv)
    options = typed(args, ParaphraseSettings.model_fields)
    settings = ParaphraseSettings.checked(**options)
    if not (settings.aims or args.control) or len(settings.strength) > 1:
        raise UserError("Give one aim: --level simpler, --level harder, --targets, --epsilon or --control.")
    if args.output.exists():
        raise UserError(f"{args.output} exists. Choose another --output.")

    load_libraries()

    with open_text(args.input, args.encoding) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{args.input} has over {MAX_CHARACTERS:,} characters. Split it into chapters.")

    (result,) = load_as(Paraphraser, args.ckpt_path, args.device, args.dtype, **typed(args, ["backbone"])).generate(
        text, args.control, **options | {"num_samples": 1}
    )
    if result.error:
        raise UserError(f"{args.input}: {result.error}")
    sentences = result.columns["sentences"]
    write_json(args.output.with_name(f"{args.output.name}.sentences.json"), sentences)
    write_text(args.output, result.text)
    for sentence in filter(lambda sentence: sentence["unchanged"], sentences):
        log.info(printable(f"Unchanged: {sentence['source'][:50]}... {sentence['unchanged']}"))
    for correction in dict.fromkeys(note for sentence in sentences for note in sentence.get("corrections", [])):
        log.info("Corrected %s", correction)
    log.info(
        "Wrote %s, with %s of %s sentences changed",
        args.output,
        len(sentences) - result.columns["unchanged"],
        len(sentences),
    )
