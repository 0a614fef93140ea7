"""The commands that take a config: fit, validate, test, predict, fetch and dashboard."""

from lit_ctg.cli.libraries import load_libraries
from lit_ctg.cli.main import COMMANDS
from lit_ctg.cli.options import Parser, import_plugins
from lit_ctg.errors import UserError
from lit_ctg.training.recipe import SECTIONS, Recipe
lazy from lit_ctg.training import dashboards, fetching, run, stage

OVERRIDES = """Any value of the config can be set too: --data.path FILE, --model.backbone NAME,
--trainer.default_root_dir RUN, --trainer.devices 2, --checkpoint.every_n_train_steps N, --seed_everything N.
It applies to every stage that has it; --stages.NAME.trainer.max_epochs N sets one stage's. List them all with
--config CONFIG --print_config, or --config CONFIG --model.help (also --data.help and --trainer.help)."""


def split_overrides(args: list[str]) -> tuple[list[str], dict[str, str]]:
    """The command's own arguments, and the dotted ones that set values of the config."""
    own, overrides = [], {}
    remaining = iter(args)
    for arg in remaining:
        key, has_value, value = arg.removeprefix("--").partition("=")
        if not (arg.startswith("--") and key.partition(".")[0] in (*SECTIONS, "stages")):
            own.append(arg)
        elif has_value or key.endswith(".help"):
            overrides[key] = value
        elif (value := next(remaining, "--")).startswith("--"):
            raise UserError(f"{arg} needs a value.")
        else:
            overrides[key] = value
    return own, overrides


def main(command: str, args: list[str]) -> None:
    parser = Parser(command, COMMANDS[command][1])
    parser.epilog = OVERRIDES
    parser.add_argument("-c", "--config", action="append", default=[], help="A YAML file, or a shipped config's name.")
    if command not in ("fetch", "dashboard"):
        parser.add_argument("--ckpt_path", help="A checkpoint, or `last` or `best` for the run's own.")
    if command == "fit":
        parser.add_argument("--init_from", metavar="CKPT", help="Start a new run from trained weights.")
    if command == "predict":
        parser.add_argument("--output", help="A JSON Lines file to write. Default: RUN/predictions.jsonl.")
    parser.add_argument("--print_config", action="store_true", help="Show every option's value, and stop.")
    parser.add_plugin()
    own, overrides = split_overrides(args)
    options = parser.parse(own)
    asks_help = next((key.rpartition(".")[0] for key in overrides if key.endswith(".help")), None)
    recipe = Recipe.read(options.config, {key: value for key, value in overrides.items() if not key.endswith(".help")})
    import_plugins(own)

    load_libraries("lit_ctg.training.stage")

    if asks_help:
        stage.print_help(recipe, asks_help)
    elif options.print_config:
        print(run.dump(stage.parse_stages(recipe)))
    elif command == "fetch":
        print(*fetching.fetch(stage.parse_stages(recipe)), sep="\n")
    elif command == "dashboard":
        print(dashboards.save(stage.parse_stages(recipe)))
    elif command == "fit":
        run.fit(recipe, options.ckpt_path, options.init_from)
    else:
        run.evaluate(command, recipe, options.ckpt_path, getattr(options, "output", None))
