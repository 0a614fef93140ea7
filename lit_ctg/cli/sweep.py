"""Search over a config's values with Optuna. Run it again to go on, or elsewhere at once to add workers."""

import logging
from pathlib import Path

from lit_ctg.cli.libraries import load_libraries
from lit_ctg.cli.options import Parser
from lit_ctg.cli.train import split_overrides
from lit_ctg.errors import UserError, require
from lit_ctg.sweeps.space import Space
from lit_ctg.terminal import printable
lazy from lit_ctg.sweeps.results import write_results
lazy from lit_ctg.sweeps.workers import Sweep


def main(command: str, argv: list[str]) -> None:
    parser = Parser(command, __doc__)
    parser.epilog = "Any option of fit, such as --data.path FILE or --trainer.devices 2, applies to every trial."
    parser.add_argument("-c", "--config", required=True, help="A search space: a YAML file, or a shipped one's name.")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="Default: runs/sweep-NAME.")
    parser.add_argument("--trials", type=int, metavar="N", help="In all, with those of earlier runs.")
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="Trials at once. Default: 1.")
    own, overrides = split_overrides(argv)
    args = parser.parse(own)
    space = Space.read(args.config)
    if args.workers < 1:
        raise UserError("--workers must be 1 or more.")
    for package in ("optuna", "matplotlib"):
        require(package, "sweep")

    load_libraries()

    root = args.output or overrides.pop("trainer.default_root_dir", None) or f"runs/sweep-{Path(args.config).stem}"
    sweep = Sweep(
        space if args.trials is None else space.replace(trials=args.trials), overrides, Path(root).expanduser()
    )
    print(printable(write_results(sweep, sweep.run(args.workers))))
    logging.getLogger(__name__).info("Train the best with: lit-ctg fit --config %s", Path(root, "best.yaml"))
