"""Real offline W&B runs, read back from their files."""

import json
import struct
from pkgutil import resolve_name

import pytest
import yaml
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args

from lit_ctg.training.dashboards import workspace
from lit_ctg.training.recipe import read_yaml, shipped_configs
from tests.helpers import CrashError, cli, logged, ranks, refusal, tiny_recipe

BLOCK, HEADER, ENDS = 32768, 7, (1, 4)  # LevelDB's log format, in which a record is whole or ends at these kinds


def history(folder):
    """The logged rows of one offline run."""
    data, at, parts, rows = next(folder.glob("*.wandb")).read_bytes(), HEADER, b"", []
    while at + HEADER <= len(data):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + HEADER : at + HEADER + size], at + HEADER + size
        if kind in ENDS:
            items, parts = Record.FromString(parts).history.item, b""
            rows += [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}] * bool(items)
    return rows


@pytest.fixture(autouse=True)
def _default_mode(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")


@pytest.mark.parametrize(
    "config", ["critic/sentiment-published", "critic/ppo", "scope/sentiment", "gspt_cvae/arxiv", "lingconv/paraphrase"]
)
def test_every_panel_of_a_dashboard_shows_a_key_that_is_logged(config, models, reviews, tmp_path):
    cli(
        "fit",
        *tiny_recipe(config, models, reviews, tmp_path, **{"trainer.log_every_n_steps": 1, "trainer.max_epochs": 1}),
    )
    stage = yaml.safe_load((tmp_path / "config.yaml").read_text())["stages"][-1]
    (run,) = tmp_path.glob(f"wandb/offline-run-*-{(tmp_path / 'stages' / stage['name'] / 'wandb-id').read_text()}")
    rows = history(run)
    kind, evaluation = resolve_name(stage["model"]["class_path"]), stage["model"]["init_args"]["evaluation"]
    module = kind.load_from_checkpoint(tmp_path / "checkpoints/last.ckpt", evaluation=evaluation)
    dashboard = workspace(module, "team", "project")
    dashboard._to_model()  # what `save` would send
    curves, (samples, chart) = (
        [panel for section in dashboard.sections[:2] for panel in section.panels],
        dashboard.sections[2].panels,
    )
    keys = {key for panel in curves for key in (panel.x, *panel.y)} | {
        samples.table_name,
        chart.query["summaryTable"]["tableKey"],
    }
    assert len(keys) >= 8
    assert keys <= {key for row in rows for key in row}
    assert [row["val/dist_2"] for row in rows if "val/dist_2" in row] == pytest.approx(
        logged(tmp_path, "val/dist_2"), nan_ok=True
    )
    table = json.loads(next(run.glob("files/media/table/samples*")).read_bytes())
    assert table["columns"] == ["step", "prompt", "control", "text"]
    assert table["data"][0][1].startswith("The")


def test_a_resumed_run_goes_on_with_the_same_wandb_run(models, reviews, tmp_path, monkeypatch):
    options = {
        "trainer.callbacks": "tests.helpers.Crash",
        "checkpoint.every_n_train_steps": 1,
        "trainer.log_every_n_steps": 1,
    }
    args = ["fit", *tiny_recipe("baselines/fudge", models, reviews, tmp_path, **options), "--ckpt_path=last"]
    monkeypatch.setenv("CRASH_AT", "3")
    with pytest.raises(CrashError):
        cli(*args)
    monkeypatch.delenv("CRASH_AT")
    first = next(tmp_path.glob("wandb/offline-run-*"))
    first = first.rename(first.with_name(first.name.replace("run-", "run-0")))  # two may start within a second
    cli(*args)
    runs = sorted(tmp_path.glob("wandb/offline-run-*"))
    assert len(runs) == 2
    assert len({run.name.rpartition("-")[2] for run in runs}) == 1
    steps = [row["trainer/global_step"] for run in runs for row in history(run) if "train/loss" in row]
    assert steps == list(range(len(steps))) != []


def test_going_online_with_no_key_is_refused_before_any_work(models, reviews, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    args = tiny_recipe("critic/sentiment", models, reviews, tmp_path / "run", **{"tracking.mode": "online"})
    assert ranks(1, "fit", *args, WANDB_BASE_URL="http://127.0.0.1:9", NETRC=str(tmp_path / "none")) == 2
    assert not (tmp_path / "run").exists()


def test_a_dashboard_needs_an_entity(models):
    assert "--tracking.entity" in refusal("dashboard", "--config", "baselines/fudge", "--model.backbone", models.gpt2)


@pytest.mark.parametrize("name", [name for name in shipped_configs() if name.startswith("sweeps/wandb-")])
def test_the_command_of_a_wandb_sweep_runs(name, models, reviews, tmp_path, monkeypatch):
    sweep = read_yaml(name)
    values = {key: {"value": span["max"]} for key, span in sweep["parameters"].items()}
    monkeypatch.setenv("LIT_CTG_DATA", str(reviews))
    *command, macro = create_sweep_command(sweep["command"])
    assert [*command[:2], macro, sweep["program"]] == ["${env}", "${program}", "${args}", "lit-ctg"]
    for variable, value in {"WANDB_MODE": "disabled", "WANDB_SWEEP_ID": "s", "WANDB_RUN_ID": "r1"}.items():
        monkeypatch.setenv(variable, value)
    given = [*command[2:], *create_sweep_command_args({"args": values})["args"]]
    assert "-r1\n" in cli(*given, "--print_config")  # each trial has its own folder
    cli(*given, *tiny_recipe(command[4], models, reviews, tmp_path, **{"trainer.max_epochs": 1})[1:])
    assert logged(tmp_path, sweep["metric"]["name"])
