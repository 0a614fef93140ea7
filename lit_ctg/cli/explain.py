"""Show the words that a critic favours and avoids or, given --text, that text's value token by token."""

import json
from typing import Any

import lit_ctg
from lit_ctg.cli.libraries import load_libraries
from lit_ctg.cli.options import Parser, import_plugins, typed
from lit_ctg.errors import UserError
from lit_ctg.terminal import as_text, printable

BAR = 30


def main(command: str, argv: list[str]) -> None:
    import_plugins(argv)
    parser = Parser(command, __doc__)
    parser.add_argument("--ckpt_path", required=True, metavar="CKPT", help="A trained critic.")
    parser.add_argument("--control", metavar="TEXT", help="The topic, for a critic that takes one.")
    parser.add_argument("--text", help="A text to value.")
    parser.add_argument("--prompt", default="", metavar="TEXT", help="What that text continues, or replies to.")
    parser.add_argument("--top", type=int, default=20, metavar="N", help="Words on each side. Default: 20.")
    parser.add_argument("--json", action="store_true", help="Print JSON instead of a table.")
    parser.add_placement()
    parser.add_backbone()
    parser.add_plugin()
    args = parser.parse(argv)
    if args.top < 1:
        raise UserError("--top must be 1 or more.")

    load_libraries()

    critic: Any = lit_ctg.load(args.ckpt_path, device=args.device, dtype=args.dtype, **typed(args, ["backbone"]))
    if not (hasattr(critic, "words") and hasattr(critic, "values")):
        raise UserError(f"{args.ckpt_path} holds a {critic.method}, and only a critic can be explained.")
    if args.text is not None:
        found = {"tokens": critic.values(args.text, args.prompt, args.control)}
        rows = [[repr(token), f"{value:.2f}", f"{'#' * round(BAR * value):<{BAR}}"] for token, value in found["tokens"]]
        table = [["token", "value", ""], *rows]
    else:
        words = critic.words(args.control)
        count = min(args.top, len(words) // 2)
        found = {"favoured": words[:count], "avoided": words[::-1][:count]}
        pairs = zip(*found.values(), strict=True)
        rows = [[cell for word, boost in pair for cell in (word, f"{boost:+.1f}")] for pair in pairs]
        table = [["favoured", "nats", "avoided", "nats"], *rows]
    print(json.dumps(found) if args.json else printable(as_text(table)))
