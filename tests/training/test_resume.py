"""What every trainable config must do. A new one joins by being shipped."""

import pytest
import torch
from safetensors.torch import load_file

import lit_ctg
from lit_ctg.training.recipe import Recipe, shipped_configs
from tests.helpers import CrashError, assert_same_weights, cli, shell, tiny_recipe, weights

SHIPPED = [name for name in shipped_configs() if "trainer" in Recipe.read([name]).stages[-1]]
# These differ from another only in the values of options that training does not branch on.
SAME_TRAINING = {
    "quickstart",
    "baselines/gedi",
    *(f"scope/{name}" for name in ("domain", "domain-published", "adapt")),
    *(f"critic/{name}" for name in ("detox", "chat", "after-ppo", "topic-published")),
}
TRAINABLE = [name for name in SHIPPED if name not in SAME_TRAINING]
# Killing takes three starts of two processes, so it is done for one config of each kind of training state.
KILLED = ("critic/sentiment", "critic/ppo", "scope/sentiment-published", "baselines/dexperts", "judges/grammar")
CRASHING = {"trainer.callbacks": "tests.helpers.Crash", "checkpoint.every_n_train_steps": 1}


@pytest.mark.parametrize("config", sorted(SAME_TRAINING - {"scope/adapt"}))  # which needs an endpoint: see test_api
def test_a_variant_trains_and_generates(config, trained):
    controller = lit_ctg.load(trained(config))
    assert controller.generate("The", "space" if controller.takes_control else None)[0].finish_reason in (
        "stop",
        "length",
    )


@pytest.mark.parametrize("config", TRAINABLE)
@pytest.mark.parametrize("moment", ["between stages", "mid-epoch", "after an epoch's last batch", "in the last epoch"])
def test_a_resumed_run_equals_an_unbroken_one(config, moment, trained, models, reviews, tmp_path, monkeypatch):
    unbroken = trained(config)
    epoch = torch.load(unbroken)["global_step"] // 2
    step = {"between stages": 0, "mid-epoch": 1, "after an epoch's last batch": epoch, "in the last epoch": epoch + 1}[
        moment
    ]
    args = ["fit", *tiny_recipe(config, models, reviews, tmp_path, **CRASHING), "--ckpt_path", "last"]
    monkeypatch.setenv("CRASH_AT", str(step))
    with pytest.raises(CrashError):
        cli(*args)
    monkeypatch.delenv("CRASH_AT")
    cli(*args)
    assert_same_weights(tmp_path, unbroken.parents[1])


@pytest.mark.parametrize("config", TRAINABLE)
def test_two_processes_train_and_resume_after_sigkill(config, models, reviews, tmp_path):
    def fit(run, **environment):
        two = {"trainer.devices": 2, "trainer.precision": "bf16-mixed", "data.batch_size": 4}
        args = tiny_recipe(config, models, reviews, tmp_path / run, **CRASHING, **two)
        return shell("fit", *args, "--ckpt_path", "last", check=not environment, **environment)

    fit("unbroken")
    if config not in KILLED:
        assert all(weight.isfinite().all() for weight in weights(tmp_path / "unbroken").values())
        return
    assert fit("killed", CRASH_AT="2", CRASH_HARD="1").returncode == -9
    assert torch.load(tmp_path / "killed" / "checkpoints" / "last.ckpt")["global_step"] == 2
    fit("killed")
    assert_same_weights(tmp_path / "killed", tmp_path / "unbroken")


def test_two_processes_sample_and_predict_what_one_does(checkpoint, models, reviews, tmp_path):
    two = tiny_recipe("critic/sentiment", models, reviews, tmp_path, **{"trainer.devices": 2})
    shell("fit", *two)
    shards = sorted(checkpoint.parents[1].glob("stages/plain-rollouts/*.safetensors"))
    assert len(shards) == 3  # which two processes cannot share equally
    for shard in shards:
        torch.testing.assert_close(load_file(tmp_path / shard.relative_to(checkpoint.parents[1])), load_file(shard))

    prompts = tmp_path / "prompts.txt"
    prompts.write_text("The film\nThe hotel number\nA\n")
    shell("predict", *two, "--ckpt_path", checkpoint, "--data.path", prompts)
    cli("generate", "--ckpt_path", checkpoint, "--input", prompts, "--output", tmp_path / "alone.jsonl")
    assert (tmp_path / "predictions.jsonl").read_bytes() == (tmp_path / "alone.jsonl").read_bytes()


def test_accumulated_gradients_and_a_raised_step_limit_resume_exactly(models, reviews, tmp_path):
    def fit(run, *more):
        options = {"trainer.accumulate_grad_batches": 3, "trainer.max_epochs": 4}
        cli(
            "fit",
            *tiny_recipe("critic/sentiment", models, reviews, tmp_path / run, **options),
            "--ckpt_path=last",
            *more,
        )

    fit("unbroken")
    fit("stopped", "--stages.critic.trainer.max_steps=5")
    fit("stopped")
    assert_same_weights(tmp_path / "stopped", tmp_path / "unbroken")
    assert lit_ctg.load(tmp_path / "stopped" / "checkpoints" / "best.ckpt").generate("The")[0].finish_reason


def test_sigterm_saves_and_stops_both_sampling_and_training(checkpoint, models, reviews, tmp_path):
    args = ["fit", *tiny_recipe("critic/sentiment", models, reviews, tmp_path), "--ckpt_path=last"]

    def terminated(loop):
        return shell(*args, "--trainer.callbacks=tests.helpers.Terminate", check=False, TERMINATE_IN=loop).returncode

    assert terminated("predict") == 143
    assert len(list(tmp_path.glob("stages/*/*.safetensors"))) == 2
    assert terminated("fit") == 143
    assert torch.load(tmp_path / "stages/first-critic/checkpoints/last.ckpt")["global_step"] == 2
    cli(*args)
    assert_same_weights(tmp_path, checkpoint.parents[1])
