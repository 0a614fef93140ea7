"""A run's folder: no sequence of commands gives weights under the wrong label, or loses finished ones."""

import os
import random
import shutil
import stat

import pytest
import torch
import yaml

import lit_ctg
from lit_ctg.files import digest
from lit_ctg.sweeps.workers import own_gpus
from lit_ctg.training.recipe import Recipe
from lit_ctg.training.stage import parse_stages
from tests.helpers import VOWELS, assert_same_weights, cli, flags, logged, ranks, refusal, tiny_recipe, weights

CHOICES = {"model.reward.label": ["positive", "negative"], "model.fitting.lam": [0.7, 0.2]}
SMALL = {"data.prompts": 8, "data.shard_size": 4, "trainer.max_epochs": 1, "trainer.limit_val_batches": 0}


def fingerprint(path):
    return digest({name: weight.tolist() for name, weight in torch.load(path)["state_dict"].items()})


@pytest.fixture(scope="module")
def fit(models, reviews):
    return lambda run, **options: ["fit", *tiny_recipe("quickstart", models, reviews, run, **SMALL | options)]


@pytest.fixture(scope="module")
def fresh(fit, tmp_path_factory):
    """The folder of an unbroken run with these options."""
    runs = {}

    def run(options):
        if (key := digest(options)) not in runs:
            runs[key] = tmp_path_factory.mktemp("fresh")
            cli(*fit(runs[key], **options))
        return runs[key]

    return run


@pytest.fixture
def run(fresh, tmp_path):
    return shutil.copytree(fresh({name: values[0] for name, values in CHOICES.items()}), tmp_path / "run")


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_ends_as_a_fresh_run_would_and_keeps_every_finished_checkpoint(seed, fit, fresh, run, tmp_path):
    draw, options = random.Random(seed), {name: values[0] for name, values in CHOICES.items()}
    finished, left = {fingerprint(run / "checkpoints/last.ckpt")}, {}
    for step in range(3):
        for action in draw.sample(["change", "copy", "move", "delete"], 2):
            if action == "change":
                name = draw.choice(list(CHOICES))
                options = options | {name: next(value for value in CHOICES[name] if value != options[name])}
            elif action == "delete":
                draw.choice(sorted(run.glob("stages/*/*.safetensors"))).unlink()
            else:
                if action == "copy":
                    left[run] = fingerprint(run / "checkpoints/last.ckpt")
                run = (shutil.copytree if action == "copy" else shutil.move)(run, tmp_path / f"{action}-{step}")
        cli(*fit(run, **options), "--ckpt_path", draw.choice(["last", "best", run, run / "checkpoints/last.ckpt"]))
        assert_same_weights(run, fresh(options))
        assert lit_ctg.load(run).reward.label == options["model.reward.label"]
        finished.add(fingerprint(run / "checkpoints/last.ckpt"))
        assert finished <= set(map(fingerprint, run.rglob("last.ckpt")))
    assert left == {original: fingerprint(original / "checkpoints/last.ckpt") for original in left}


@pytest.mark.parametrize("name", ["checkpoints/last.ckpt", "", "best"])
def test_resuming_by_path_with_another_label_trains_again(fit, fresh, run, name):
    before, options = weights(run), {"model.reward.label": "negative", "model.fitting.lam": 0.7}
    cli(*fit(run, **options), "--ckpt_path", name if name == "best" else run / name)
    assert_same_weights(run, fresh(options))
    torch.testing.assert_close(weights(run / "replaced/critic-1"), before)


def test_anothers_checkpoint_is_not_resumed_under_other_options(fit, run, tmp_path):
    message = refusal(*fit(tmp_path / "new", **{"model.reward.label": "negative"}), "--ckpt_path", run)
    assert "trained with model.reward.label positive" in message


def second_fit(trainer, module):
    """As a callback of the first."""
    args = yaml.safe_load(os.environ["SECOND_FIT"])
    assert "Another fit is using" in refusal(*args)
    os.kill(os.getpid(), 9)


def test_a_second_fit_is_refused_and_a_killed_one_leaves_no_lock(fit, fresh, tmp_path):
    command = [*fit(tmp_path), "--ckpt_path=last"]
    hook = "{class_path: lightning.pytorch.callbacks.LambdaCallback, init_args: {on_train_start: %s.second_fit}}"
    assert ranks(1, *command, f"--trainer.callbacks=[{hook % __name__}]", SECOND_FIT=yaml.safe_dump(command)) == -9
    cli(*command)
    assert_same_weights(tmp_path, fresh({name: values[0] for name, values in CHOICES.items()}))


def test_with_every_shard_deleted_they_are_sampled_again(fit, fresh, run):
    for shard in run.glob("stages/*/*.safetensors"):
        shard.unlink()
    options = {"model.reward.label": "positive", "model.fitting.lam": 0.2}
    cli(*fit(run, **options), "--ckpt_path=last")
    assert_same_weights(run, fresh(options))


def test_a_copys_own_config_trains_the_copy(run, tmp_path):
    copy, before = shutil.copytree(run, tmp_path / "copy"), fingerprint(run / "checkpoints/last.ckpt")
    cli("fit", "--config", copy / "config.yaml", "--ckpt_path=last", "--stages.critic.trainer.max_epochs=2")
    assert fingerprint(run / "checkpoints/last.ckpt") == before != fingerprint(copy / "checkpoints/last.ckpt")


def test_a_tuned_model_is_kept_for_the_critic_that_was_trained_on_it(fit, models, reviews, tmp_path):
    ppo = ["fit", *tiny_recipe("critic/ppo", models, reviews, tmp_path / "ppo", **VOWELS, **{"data.prompts": 8})]
    cli(*ppo, "--trainer.max_epochs=1")
    cli(*fit(tmp_path / "critic", **{"model.backbone": tmp_path / "ppo/model"}))
    before = lit_ctg.load(tmp_path / "critic").generate("The")
    cli(*ppo, "--trainer.max_epochs=1", "--ckpt_path=last", "--model.fitting.learning_rate=0.1")
    assert lit_ctg.load(tmp_path / "critic").generate("The") == before
    cli("export", "--ckpt_path", tmp_path / "ppo/replaced/train-1", "--output", tmp_path / "export")
    assert (tmp_path / "export/config.json").exists()


def test_a_moved_run_finds_its_own_reward_and_a_moved_backbone_is_named(trained, fit, models, tmp_path):
    moved = shutil.copytree(trained("critic/examples").parents[1], tmp_path / "moved")
    hidden = trained("critic/examples").parents[1].rename(tmp_path / "hidden")
    try:
        assert lit_ctg.load(moved).reward.classifier == str(moved / "stages/scorer/model")
    finally:
        hidden.rename(trained("critic/examples").parents[1])
    cli(*fit(tmp_path / "run", **{"model.backbone": shutil.copytree(models.gpt2, tmp_path / "here")}))
    there, export = (tmp_path / "here").rename(tmp_path / "there"), ["export", "--ckpt_path", tmp_path / "run"]
    assert "--backbone" in refusal(*export, "--output", tmp_path / "export")
    cli(*export, "--output", tmp_path / "export", "--backbone", there)
    assert lit_ctg.load(tmp_path / "export").backbone.name == str(there)


def test_early_stopping_and_a_validation_interval_serve_every_stage(fit, tmp_path):
    stopping = (
        "--trainer.callbacks=[{class_path: EarlyStopping, init_args: {monitor: val/%s, min_delta: 99, patience: 1}}]"
    )
    command = fit(tmp_path / "run", **{"trainer.max_epochs": 5, "data.prompts": 12})
    command = [flag for flag in command if "limit_val" not in flag]
    assert "Did you mean val/loss?" in refusal(*command, stopping % "los")
    assert not (tmp_path / "run").exists()
    cli(*command, stopping % "loss", "--trainer.val_check_interval=500")
    assert len(logged(tmp_path / "run", "val/loss")) == 2


def test_an_exports_files_follow_the_umask(run, tmp_path):
    before = os.umask(0o022)
    try:
        lit_ctg.export(run, tmp_path / "export")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "export").iterdir()} == {0o644}


def test_progress_is_logged_where_no_bar_can_be_shown(fit, tmp_path, capsys):
    cli(*fit(tmp_path, **{"trainer.enable_progress_bar": "true"}))
    assert {"  batch 1 of 2", "  step 1 of 2"} <= set(capsys.readouterr().err.splitlines())


def test_a_rare_penalty_does_not_stop_the_run(fit, tmp_path, capsys):
    cli(*fit(tmp_path, **{"data.shard_size": 8}), *flags({"model.reward.plus": "[{words: [zebra], weight: -1}]"}))
    assert "same reward from the word list" in capsys.readouterr().err


def test_each_worker_of_a_sweep_has_its_own_gpus(monkeypatch):
    stage = parse_stages(Recipe.read(["quickstart"], {"trainer.accelerator": "cuda"}))[-1]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in own_gpus(stage, 2)] == ["4,5", "6,7"]
    with pytest.raises(lit_ctg.UserError, match="5 workers cannot share 4 GPUs"):
        own_gpus(stage, 5)


def test_fit_and_generate_choose_the_same_device_on_apple_silicon(monkeypatch):
    monkeypatch.setattr("lightning.pytorch.accelerators.MPSAccelerator.is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert parse_stages(Recipe.read(["quickstart"]))[-1].processes == 1
    assert parse_stages(Recipe.read(["quickstart"]))[-1].accelerator == "cpu"
