"""Serve checkpoints: a page for people, and an OpenAI-compatible API under /v1."""

import logging
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import lit_ctg
from lit_ctg.cli.libraries import load_libraries
from lit_ctg.cli.options import Parser, import_plugins, typed
from lit_ctg.errors import UserError, require
from lit_ctg.serving.limits import Limits
lazy from lit_ctg.serving.app import build_app
lazy from lit_ctg.serving.guard import is_loopback
lazy from lit_ctg.serving.server import Server, loading
lazy from lit_ctg.serving.worker import Worker

log = logging.getLogger(__name__)
KEY_VARIABLE, SHORTEST_KEY = "LIT_CTG_KEY", 16


def model_names(paths: Sequence[str]) -> list[str]:
    """A run's name for its last.ckpt, and otherwise the file's."""
    names = []
    for path in (Path(path).absolute() for path in paths):
        run = path.parents[1].name if path.parent.name == "checkpoints" else ""
        names.append(run if run and path.stem == "last" else "-".join(filter(None, (run, path.stem))))
    return names


def main(command: str, argv: list[str]) -> None:
    import_plugins(argv)
    parser = Parser(command, __doc__)
    parser.add_argument("--ckpt_path", required=True, metavar="CKPT", nargs="+", action="extend")
    parser.add_argument("--name", nargs="+", action="extend", help="Each one's model name. Default: its run's name.")
    parser.add_argument("--host", default="127.0.0.1", help=f"Any but loopback needs a key in ${KEY_VARIABLE}.")
    parser.add_argument("--port", type=int, default=8000, help="Default: 8000. With 0, any free one.")
    parser.add_placement()
    parser.add_backbone()
    parser.add_plugin()
    parser.add_options("Limits", Limits)
    args = parser.parse(argv)
    limits, key = Limits.checked(**typed(args, Limits.model_fields)), os.environ.get(KEY_VARIABLE)
    require("fastapi", "serve"), require("uvicorn", "serve")

    if (key or not is_loopback(args.host)) and len(key or "") < SHORTEST_KEY:
        raise UserError(
            f"Put a secret of {SHORTEST_KEY} or more characters in {KEY_VARIABLE}. Only loopback needs none."
        )
    try:
        family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
        listener = socket.create_server((args.host, args.port), family=family, backlog=1024)
        # asyncio leaves it off for such a socket, and each reply would then wait 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {args.host}, port {args.port}: {error}. Choose another --port.") from None
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # parts of Gradio read only this
    names = args.name or model_names(args.ckpt_path)
    with listener:
        if not len(set(names)) == len(names) == len(args.ckpt_path):
            raise UserError(f"Each checkpoint needs a name of its own, and these are {', '.join(names)}. Give --name.")
        with loading(listener):
            require("gradio", "serve"), require("prometheus_client", "serve")
            load_libraries("lit_ctg.serving.app")

            def load() -> None:
                for name, path in zip(names, args.ckpt_path, strict=True):
                    options = typed(args, ["backbone"])
                    worker.models[name] = lit_ctg.load(path, device=args.device, dtype=args.dtype, **options)
                    worker.models[name].warm_up()

            # On the worker's thread: another thread's idle OpenMP workers would make its own sleep between layers.
            (worker := Worker(limits)).submit(load).result()
            server = Server(build_app(worker, key), worker.drain)
        address = f"http://{f'[{args.host}]' if ':' in args.host else args.host}:{listener.getsockname()[1]}"
        log.info("The page is %s and the API is %s/v1, with the models: %s", address, address, ", ".join(names))
        server.run([listener])
        worker.close()
