"""What every trainable config must do. A new one joins by being shipped."""

import math
import resource
import signal
import subprocess
import sys

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from safetensors.torch import load_file

import lit_ctg
from lit_ctg import checkpoints
from lit_ctg.training.recipe import Recipe, shipped_configs
from tests.helpers import (
    ROOT,
    CrashError,
    assert_same_weights,
    cli,
    logged,
    ranks,
    refusal,
    shell,
    tiny_recipe,
    weights,
)

SHIPPED = [
    name for name in shipped_configs() if not name.startswith("sweeps/") and "trainer" in Recipe.read([name]).stages[-1]
]
# These differ from another only in the values of options that training does not branch on.
SAME_TRAINING = {
    "quickstart",
    "baselines/gedi",
    *(f"scope/{name}" for name in ("domain", "domain-published", "adapt")),
    *(f"critic/{name}" for name in ("detox", "chat", "after-ppo", "topic-published")),
    *(f"gspt_cvae/{name}" for name in ("writingprompts", "movie-plots", "rocstories")),
}
TRAINABLE = [name for name in SHIPPED if name not in SAME_TRAINING]
MOMENTS = ["between stages", "mid-epoch", "after an epoch's last batch", "in the last epoch"]
EVERY_MOMENT = ("critic/sentiment-published", "critic/ppo")  # the base module, and the one that steps by itself
KILLED = ("critic/sentiment", "scope/sentiment-published", "gspt_cvae/arxiv", "lingconv/paraphrase", "judges/grammar")
CRASHING = {"trainer.callbacks": "tests.helpers.Crash", "checkpoint.every_n_train_steps": 1}
TWO = {"trainer.devices": 2, "trainer.precision": "bf16-mixed", "data.batch_size": 4}


def step_at(moment, checkpoint):
    epoch = torch.load(checkpoint)["global_step"] // 2
    return str(dict(zip(MOMENTS, (0, 1, epoch, epoch + 1), strict=True)).get(moment, 1))


@pytest.fixture
def fit(models, reviews, tmp_path):
    def arguments(config, run="run", **changes):
        return ["fit", *tiny_recipe(config, models, reviews, tmp_path / run, **changes), "--ckpt_path=last"]

    return arguments


@pytest.mark.parametrize("config", sorted(SAME_TRAINING - {"scope/adapt"}))  # which needs an endpoint: see test_api
def test_a_variant_trains_and_generates(config, trained):
    controller = lit_ctg.load(trained(config))
    assert controller.generate("The", "space" if controller.takes_control else None)[0].finish_reason in (
        "stop",
        "length",
    )


@pytest.mark.parametrize("config", TRAINABLE)
def test_a_run_that_is_broken_at_every_kind_of_moment_equals_an_unbroken_one(
    config, trained, fit, tmp_path, monkeypatch
):
    unbroken = trained(config)
    for moment in MOMENTS if config in (*EVERY_MOMENT, *KILLED) else MOMENTS[-1:]:
        monkeypatch.setenv("CRASH_AT", step_at(moment, unbroken))
        with pytest.raises(CrashError):
            cli(*fit(config, **CRASHING))
    monkeypatch.delenv("CRASH_AT")
    cli(*fit(config, **CRASHING))
    assert_same_weights(tmp_path / "run", unbroken.parents[1])


@pytest.mark.parametrize("config", [name for name in TRAINABLE if name not in EVERY_MOMENT])
def test_two_processes_train_in_mixed_precision_and_resume_after_sigkill(config, fit, tmp_path):
    assert ranks(2, *fit(config, **CRASHING, **TWO)) == 0
    assert all(weight.isfinite().all() for weight in weights(tmp_path / "run").values())
    if config in KILLED:
        assert ranks(2, *fit(config, "killed", **CRASHING, **TWO), CRASH_AT="2", CRASH_HARD="1") == -9
        assert torch.load(tmp_path / "killed/checkpoints/last.ckpt")["global_step"] == 2
        assert ranks(2, *fit(config, "killed", **CRASHING, **TWO)) == 0
        assert_same_weights(tmp_path / "killed", tmp_path / "run")


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("config", EVERY_MOMENT)
def test_sigkill_at_any_moment_changes_no_bit(config, count, fit, tmp_path):
    options = CRASHING | TWO | {"trainer.devices": count, "data.batch_size": 8 // count}
    assert ranks(count, *fit(config, **options)) == 0
    for moment in (*MOMENTS[:2], "while writing", *MOMENTS[2:]):
        step = step_at(moment, tmp_path / "run/checkpoints/last.ckpt")
        assert ranks(count, *fit(config, "killed", **options), CRASH_AT=step, CRASH_HARD=moment) != 0
        assert bool(list(tmp_path.glob("killed/checkpoints/.*.draft"))) == (moment == "while writing")
    assert ranks(count, *fit(config, "killed", **options)) == 0
    assert_same_weights(tmp_path / "killed", tmp_path / "run")


def test_two_processes_sample_and_predict_what_one_does(checkpoint, fit, tmp_path):
    _, *two, _ = fit("critic/sentiment", **{"trainer.devices": 2})
    shell("fit", *two)  # Lightning starts the second process itself
    shards = sorted(checkpoint.parents[1].glob("stages/plain-rollouts/*.safetensors"))
    assert len(shards) == 3  # which two processes cannot share equally
    for shard in shards:
        torch.testing.assert_close(
            load_file(tmp_path / "run" / shard.relative_to(checkpoint.parents[1])), load_file(shard)
        )

    prompts = tmp_path / "prompts.txt"
    prompts.write_text("The film\nThe hotel number\nA\n")
    assert ranks(2, "predict", *two, "--ckpt_path", checkpoint, "--data.path", prompts) == 0
    cli("generate", "--ckpt_path", checkpoint, "--input", prompts, "--output", tmp_path / "alone.jsonl")
    assert (tmp_path / "run/predictions.jsonl").read_bytes() == (tmp_path / "alone.jsonl").read_bytes()


def test_two_nodes_under_torchrun_train_as_two_processes_do(fit, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    command = [
        f"--master-port={find_free_network_port()}",
        "-m",
        "lit_ctg",
        *fit("critic/sentiment-published", "nodes", **{"trainer.num_nodes": 2}),
    ]
    nodes = [subprocess.Popen([*torchrun, f"--node-rank={rank}", *command], cwd=ROOT) for rank in range(2)]
    assert [node.wait(200) for node in nodes] == [0, 0]
    assert ranks(2, *fit("critic/sentiment-published", **{"trainer.devices": 2})) == 0
    assert_same_weights(tmp_path / "nodes", tmp_path / "run")


def test_two_processes_score_each_text_once(fit, tmp_path):
    """Three held-out texts do not divide by two, and the rate is too small to move a weight."""
    options = {"data.eval_texts": 3, "data.batch_size": 1, "trainer.max_epochs": 1, "trainer.limit_train_batches": 1}
    options |= {"model.tuning.learning_rate": 1e-30, "data.eval_prompts": 3, "model.evaluation.metrics": "[length]"}
    cli(*fit("baselines/fine-tuned", "one", **options))
    assert ranks(2, *fit("baselines/fine-tuned", "two", **options, **{"trainer.devices": 2})) == 0
    for key in ("val/loss", "val/length"):
        assert logged(tmp_path / "two", key) == pytest.approx(logged(tmp_path / "one", key))
        assert len(logged(tmp_path / "two", key)) == 1


def test_accumulated_gradients_and_a_raised_step_limit_resume_exactly(fit, tmp_path):
    options = {"trainer.accumulate_grad_batches": 3, "trainer.max_epochs": 4}
    cli(*fit("critic/sentiment", **options))
    cli(*fit("critic/sentiment", "stopped", **options), "--stages.critic.trainer.max_steps=5")
    cli(*fit("critic/sentiment", "stopped", **options))
    assert_same_weights(tmp_path / "stopped", tmp_path / "run")
    assert lit_ctg.load(tmp_path / "stopped/checkpoints/best.ckpt").generate("The")[0].finish_reason


def test_a_signal_saves_and_stops_both_sampling_and_training(checkpoint, fit, tmp_path):
    args = fit("critic/sentiment", **{"trainer.callbacks": "tests.helpers.Signal"})
    assert ranks(1, *args, SIGNAL="SIGTERM", SIGNAL_IN="predict") == 143
    assert len(list(tmp_path.glob("run/stages/*/*.safetensors"))) == 2
    assert ranks(1, *args, SIGNAL="SIGINT", SIGNAL_IN="fit") == 130
    assert torch.load(tmp_path / "run/stages/first-critic/checkpoints/last.ckpt")["global_step"] == 2
    cli(*args)
    assert_same_weights(tmp_path / "run", checkpoint.parents[1])


def test_sigusr1_saves_under_slurm_and_another_number_of_processes_is_refused(fit, tmp_path):
    args = fit("baselines/fudge", **{"trainer.callbacks": "tests.helpers.Signal"})
    assert ranks(2, *args, "--trainer.devices=2", SIGNAL="SIGUSR1", SIGNAL_IN="fit") == 128 + signal.SIGUSR1
    assert torch.load(tmp_path / "run/checkpoints/last.ckpt")["global_step"] == 2
    assert "started with 2 processes" in refusal(*args)

    slurm = {f"SLURM_{name}": "0" for name in ("PROCID", "LOCALID", "NODEID")} | {
        "SLURM_NTASKS": "1",
        "SLURM_JOB_ID": "7",
    }
    args = fit("baselines/fudge", "slurm", **{"trainer.callbacks": "tests.helpers.Signal"})
    assert ranks(1, *args, **slurm, SIGNAL="SIGUSR1", SIGNAL_IN="fit") == 128 + signal.SIGUSR1
    assert [path.name for path in tmp_path.glob("slurm/**/*.ckpt")] == ["last.ckpt"]


def test_the_sbatch_template_requeues_only_a_run_that_saved_on_sigusr1(tmp_path):
    for name, script in (("srun", 'echo "$@"; exit $STATUS'), ("scontrol", 'echo "$@"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    job = {
        "PATH": f"{tmp_path}:/usr/bin:/bin",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_NTASKS_PER_NODE": "4",
        "SLURM_JOB_ID": "7",
    }
    for status in (138, 2):
        done = subprocess.run(
            ["bash", ROOT / "tools/train.sbatch", "-c", "quickstart"],
            env=job | {"STATUS": str(status)},
            capture_output=True,
            text=True,
        )
        assert (done.returncode, "requeue 7" in done.stdout) == (status, status == 138)
    assert "num_nodes: 2" in cli(*done.stdout.split()[1:], "--print_config")


def test_one_bad_step_is_skipped_and_several_stop_the_run(fit, tmp_path, monkeypatch):
    options = {"trainer.callbacks": "tests.helpers.Poison", "checkpoint.every_n_train_steps": 1}
    monkeypatch.setenv("POISONED", "1 3 4 5")
    assert "not finite for 3 steps" in refusal(*fit("baselines/fudge", **options))
    assert torch.load(tmp_path / "run/checkpoints/last.ckpt")["global_step"] == 3
    assert all(weight.isfinite().all() for weight in weights(tmp_path / "run").values())


def test_a_full_disk_keeps_the_last_checkpoint(checkpoint, tmp_path):
    content, path, limits = (
        checkpoints.read(checkpoint),
        tmp_path / "last.ckpt",
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    checkpoints.write(content, path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(lit_ctg.UserError, match="Free some disk space"):
            checkpoints.write(content | {"global_step": -1}, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints.read(path)["global_step"] == content["global_step"]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("config", ["critic/sentiment-published", "critic/ppo", "scope/sentiment", "gspt_cvae/arxiv"])
def test_float16_trains_with_a_loss_scaler(config, fit, tmp_path):
    half = {"trainer.precision": "null", "trainer.plugins": "tests.helpers.HalfOnCpu", "trainer.log_every_n_steps": 1}
    cli(*fit(config, **half))
    checkpoint = torch.load(tmp_path / "run/checkpoints/last.ckpt")
    assert checkpoint["HalfOnCpu"]["_growth_tracker"] > 0  # steps with finite gradients
    assert {weight.dtype for weight in checkpoint["state_dict"].values() if weight.is_floating_point()} == {
        torch.float32
    }
    assert math.isfinite(logged(tmp_path / "run", "val/loss")[-1])


def test_t5_is_refused_in_float16_up_front(fit, trained, tmp_path):
    assert "bf16-mixed" in refusal(*fit("lingconv/paraphrase", **{"trainer.precision": "16-mixed"}))
    assert not (tmp_path / "run").exists()
    assert "bfloat16" in refusal(
        "generate", "--ckpt_path", trained("baselines/fine-tuned-t5"), "--prompt=A", "--dtype=float16"
    )


@pytest.mark.parametrize(
    ("config", "names"),
    [("critic/examples", {"gpt2", "encoder"}), ("scope/sentiment", {"gpt2", "roberta", "sentiment"})],
)
def test_fetch_loads_every_model_that_a_config_needs(config, names, fit, models):
    assert set(cli("fetch", *fit(config)[1:-1]).split()) == {getattr(models, name) for name in names}
