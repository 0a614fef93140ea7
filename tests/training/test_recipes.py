import shutil

import pytest
import torch
import yaml

import lit_ctg
from tests.helpers import assert_same_weights, cli, refusal, tiny_recipe, weights

STAGES = ["plain-rollouts", "first-critic", "steered-rollouts", "second-critic", "more-rollouts", "critic"]


@pytest.fixture
def run(checkpoint, tmp_path):
    """A copy of a finished run."""
    return shutil.copytree(checkpoint.parents[1], tmp_path / "run")


@pytest.fixture
def fit(run, models, reviews):
    return ["fit", *tiny_recipe("critic/sentiment", models, reviews, run), "--ckpt_path", "last"]


def replaced(run):
    return sorted(path.name.removesuffix("-1") for path in run.glob("replaced/*"))


def test_an_occupied_run_is_refused(fit):
    assert "--ckpt_path last" in refusal(*fit[:-2])


def test_unchanged_stages_are_skipped_even_where_the_data_has_moved(fit, run, reviews, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in run.rglob("[!.]*")}
    cli(*fit, "--data.path", shutil.copy(reviews, tmp_path))
    assert {path: path.stat().st_mtime_ns for path in run.rglob("[!.]*")} == before


@pytest.mark.parametrize(
    ("change", "redone"),
    [
        ("--stages.critic.model.fitting.lam=0.1", STAGES[5:]),
        ("--model.fitting.lam=0.1", STAGES[1:]),
        ("--model.reward.label=negative", STAGES),
        ("--seed_everything=1", STAGES),
    ],
)
def test_a_change_redoes_its_stage_and_the_later_ones_and_loses_nothing(fit, run, checkpoint, change, redone, tmp_path):
    cli(*fit, change)
    assert replaced(run) == sorted(redone)
    assert_same_weights(run / "replaced" / "critic-1", checkpoint.parents[1])
    cli(*fit, change, "--trainer.default_root_dir", tmp_path / "fresh")
    assert_same_weights(run, tmp_path / "fresh")


def test_new_decoding_defaults_reach_a_finished_checkpoint_without_training(fit, run, checkpoint):
    cli(*fit, "--stages.critic.model.generation.top_p=0.5")
    assert lit_ctg.load(run / "checkpoints" / "last.ckpt").generation.top_p == 0.5
    assert_same_weights(run, checkpoint.parents[1])


def test_interrupted_sampling_does_only_the_missing_shards(fit, run, checkpoint):
    first, lost, _ = sorted(run.glob("stages/plain-rollouts/*.safetensors"))
    content, written = lost.read_bytes(), first.stat().st_mtime_ns
    lost.unlink()
    record = lost.with_name("stage.json")
    record.write_text(record.read_text().replace('"done": true', '"done": false'))
    cli(*fit)
    assert (lost.read_bytes(), first.stat().st_mtime_ns) == (content, written)
    assert_same_weights(run, checkpoint.parents[1])


def test_other_data_or_another_backbone_is_refused(fit, run, reviews, models, tmp_path):
    edited = tmp_path / "edited.jsonl"
    edited.write_text(reviews.read_text().replace("good", "nice"))
    assert "--init_from" in refusal(*fit, "--data.path", edited)
    assert "another model" in refusal(*fit, "--model.backbone", models.other_gpt2)
    assert replaced(run) == []


def test_the_saved_config_repeats_the_run(run, tmp_path):
    cli("fit", "--config", run / "config.yaml", "--trainer.default_root_dir", tmp_path / "again")
    assert_same_weights(run, tmp_path / "again")


def test_a_config_with_no_stages_is_an_ordinary_lightning_config_and_takes_init_from(run, checkpoint, tmp_path):
    config = yaml.safe_load((run / "config.yaml").read_text())["stages"][-1]
    config["data"]["init_args"]["stored"] = [str(run / "stages" / "plain-rollouts")]
    (tmp_path / "one.yaml").write_text(yaml.safe_dump({key: config[key] for key in ("model", "data", "trainer")}))
    new = tmp_path / "new"
    tiny_step = ["--trainer.max_steps=1", "--model.fitting.learning_rate=1e-5"]
    cli("fit", "-c", tmp_path / "one.yaml", "--trainer.default_root_dir", new, "--init_from", checkpoint, *tiny_step)
    assert torch.load(new / "checkpoints" / "last.ckpt")["global_step"] == 1
    for name in weights(run).keys() - {"reward_bar", "reward_spread"}:  # these two come from the new run's rollouts
        torch.testing.assert_close(weights(new)[name], weights(run)[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("--model.bakbone=gpt2", "Did you mean --model.backbone?"),
        ("--trainer.max_step=3", "Did you mean --trainer.max_steps?"),
        ("--stages.critc.trainer.max_steps=3", "Did you mean critic?"),
        ("--model.generation.top_p=2", "top_p"),
        ("--model.width=wide", "width"),
        ("--model.reward.label=happy", "NEGATIVE, POSITIVE"),
        ("--model.backbone=./no/such/model", "Cannot load the model"),
        ("--model.generation.max_new_tokens=500", "context"),
        ("--model.evaluation.metrics=[perplexty]", "Did you mean perplexity?"),
        ("--data.path=missing.jsonl", "There is no file"),
        ("--data.text_column=review", "The columns are: text, label"),
        ("--trainer.accelerator=abacus", "abacus"),
        ("--config=critic/sentimant", "Did you mean critic/sentiment?"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(mistake, message, models, reviews, tmp_path):
    assert message in refusal("fit", *tiny_recipe("critic/sentiment", models, reviews, tmp_path / "run"), mistake)
    assert not (tmp_path / "run").exists()


def test_help_lists_the_modules_options():
    printed = cli("fit", "--config", "quickstart", "--model.help")
    assert "--model.reward.label" in printed
    assert "Annotated" not in printed
    assert "--data.text_column" in cli("fit", "--config", "quickstart", "--data.help")
    assert "max_boost" in cli("fit", "--config", "quickstart", "--print_config")


def test_an_option_of_a_group_can_be_unset():
    config = yaml.safe_load(
        cli("fit", "-c", "gspt_cvae/arxiv-published", "--model.fitting.cycle_steps=null", "--print_config")
    )
    fitting = config["stages"][0]["model"]["init_args"]["fitting"]
    assert (fitting["cycle_steps"], fitting["frozen_steps"]) == (None, 10000)
