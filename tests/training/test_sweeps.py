import csv

import optuna
import pytest
import yaml

from lit_ctg.sweeps.results import best_trial
from lit_ctg.sweeps.space import Space
from lit_ctg.sweeps.trial import open_study
from lit_ctg.training.recipe import shipped_configs
from lit_ctg.training.stage import parse_stages
from tests.helpers import assert_same_weights, cli, logged, refusal, tiny_recipe

RATE, TOP_P = "model.learning_rate", "model.generation.top_p"


@pytest.fixture
def sweep(models, reviews, tmp_path):
    def arguments(config, search, objectives, changes=None, **space):
        (path := tmp_path / "space.yaml").write_text(
            yaml.safe_dump({"config": config, "search": search, "objectives": objectives, **space}, sort_keys=False)
        )
        return [
            "sweep",
            "--config",
            path,
            *tiny_recipe(config, models, reviews, tmp_path / "sweep", **changes or {})[1:],
        ]

    return arguments


def trials(tmp_path):
    return list(csv.DictReader((tmp_path / "sweep/trials.csv").open(encoding="utf-8-sig")))


def test_workers_share_rollouts_and_weights_and_the_best_config_repeats_its_trial(sweep, tmp_path):
    objectives = {"val/training_scorer": "maximize", "val/perplexity": "minimize"}
    args = sweep(
        "critic/sentiment-published",
        {"stages.critic.model.generation.exponent": {"low": 1.0, "high": 30.0}},
        objectives,
    )
    cli(*args, "--trials", 2, "--workers", 2)
    assert "best" in cli(*args, "--trials", 3)
    root, rows = tmp_path / "sweep", trials(tmp_path)
    assert [row["state"] for row in rows] == ["complete"] * 3
    assert len({path.resolve() for path in root.glob("trials/*/stages/*") if path.is_symlink()}) == 1
    assert not (root / "trials/2/checkpoints").exists()  # only its decoding differs, so it trained nothing
    assert (root / "trials.png").read_bytes().startswith(b"\x89PNG")
    cli("fit", "--config", root / "best.yaml")
    assert_same_weights(root / "best", root / "trials/0")
    best = next(row for row in rows if row["note"] == "best")
    assert logged(root / "best", "val/perplexity")[-1] == pytest.approx(float(best["val/perplexity"]))
    assert "other settings" in refusal(*args, "--seed_everything=1")


def test_a_failed_trial_and_a_pruned_one_do_not_end_the_study(sweep, tmp_path):
    args = sweep(
        "baselines/fudge",
        {RATE: [0.01, 1e30, 1e-9]},
        {"val/loss": "minimize"},
        {"trainer.max_epochs": 6},
        startup_trials=1,
        trials=3,
    )
    (tmp_path / "sweep").mkdir()
    study = open_study(tmp_path / "sweep", Space.read(str(args[2])))
    for rate in ("0.01", "1e+30", "1e-09"):
        study.enqueue_trial({RATE: rate})
    cli(*args)
    rows = trials(tmp_path)
    assert [row["state"] for row in rows] == ["complete", "fail", "pruned"]
    assert "not finite" in rows[1]["note"]
    assert len(logged(tmp_path / "sweep/trials/2", "val/loss")) < 6


def test_a_killed_sweep_goes_on_with_its_unfinished_ddp_trial(sweep, tmp_path, monkeypatch):
    changes = {"trainer.devices": 2, "trainer.callbacks": "tests.helpers.Signal"}
    args = sweep(
        "baselines/fudge", {RATE: {"low": 1e-3, "high": 1e-2, "log": True}}, {"val/loss": "minimize"}, changes, trials=1
    )
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL", "SIGTERM")
        patch.setenv("SIGNAL_IN", "fit")
        with pytest.raises(SystemExit):
            cli(*args)
    (running,) = open_study(tmp_path / "sweep", Space.read(str(args[2]))).trials  # as a SIGKILL leaves it
    assert running.state.name == "RUNNING"
    cli(*args)
    assert [(row["state"], float(row[RATE])) for row in trials(tmp_path)] == [("complete", running.params[RATE])]
    assert len(list(tmp_path.glob("sweep/trials/0/logs/train/version_*"))) == 2


@pytest.mark.parametrize(
    ("search", "objective", "message"),
    [
        ({"model.learning_rte": [1]}, "val/loss", "Did you mean --model.learning_rate?"),
        ({TOP_P: {"low": 0.5, "high": 2}}, "val/loss", "top_p"),
        ({TOP_P: [0.5]}, "val/perplexty", "Did you mean val/perplexity?"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(sweep, search, objective, message, tmp_path):
    assert message in refusal(*sweep("baselines/fudge", search, {objective: "minimize"}))
    assert not (tmp_path / "sweep").exists()


def test_the_best_of_two_objectives_is_the_knee():
    study = optuna.create_study(directions=["maximize", "minimize"])
    study.add_trials(
        optuna.trial.create_trial(values=values) for values in ([0.5, 30], [0.9, 35], [0.95, 90], [0.6, 60])
    )
    assert best_trial(study).values == [0.9, 35]


@pytest.mark.parametrize(
    "name", [name for name in shipped_configs() if name.startswith("sweeps/") and "wandb" not in name]
)
def test_a_shipped_search_space_fits_its_config(name):
    space = Space.read(name)
    last = parse_stages(space.recipe(space.ends()[-1]))[-1]
    metrics = [*last.config["model"]["init_args"]["evaluation"]["metrics"], "loss", "attribute_error"]
    assert set(space.objectives) <= {*last.module_class.watched, *(f"val/{metric}" for metric in metrics)}
