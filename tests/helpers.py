import contextlib
import csv
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision

from lit_ctg.cli.main import main
from lit_ctg.engine.sampler import Sampler
from lit_ctg.generation.prompts import Prompt
from lit_ctg.generation.rows import Row
from lit_ctg.training import processes

processes.PRELOADED.append("tests.preloaded")
ROOT = Path(__file__).parents[1]
PAIRED = ("gspt_cvae/", "lingconv/", "baselines/fine-tuned", "baselines/pseudo-attention")
EVERY_METRIC = [
    *("training_scorer", "held_out_judge", "topic", "nearest_topic", "word_list", "toxicity", "held_out_toxicity"),
    *("perplexity", "word_perplexity", "grammar", "repetition", "length"),
    *(f"{kind}_{n}" for kind in ("dist", "text_dist") for n in (1, 2, 3)),
    *("rouge_1", "rouge_2", "rouge_l", "bleu", "bertscore", "mauve"),
]  # but `preference`, which needs a server


def cli(*args):
    """Run the real command line in this process, and return what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main([str(arg) for arg in args])
    return printed.getvalue()


def refusal(*args):
    """The short error that a command ends with."""
    with contextlib.redirect_stderr(io.StringIO()) as printed, pytest.raises(SystemExit) as stop:
        cli(*args)
    message = printed.getvalue().rpartition("error: ")[2]
    assert stop.value.code == 2
    assert len(message) < 700
    assert "Traceback" not in printed.getvalue()
    return message


def shell(*args, check=True, cwd=ROOT, **environment):
    command = [sys.executable, "-m", "lit_ctg", *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment, timeout=300)
    assert not check or done.returncode == 0, done.stderr
    return done


def ranks(count, *args, **environment):
    """The exit code of the command line, run as so many DDP ranks. They are forked, which spares the imports."""
    return processes.launch(count, _rank, [str(arg) for arg in args], environment=environment)


def _rank(args):
    torch.set_num_threads(1)
    main(args)


def flags(options):
    return [f"--{key}={value}" for key, value in options.items()]


def tiny_recipe(config, models, data, run, **changes):
    """Arguments that shrink a shipped config. Every trainable config joins the shared tests through this."""
    options = {
        "config": config,
        "model.backbone": models.gpt2,
        "model.generation.max_new_tokens": 6,
        "data.path": data,
        "data.batch_size": 8,
        "data.eval_prompts": 5,
        "trainer.default_root_dir": run,
        "trainer.max_epochs": 2,
        "trainer.precision": "32-true",
        "trainer.accelerator": "cpu",
        "trainer.enable_progress_bar": "false",
    }
    if config == "quickstart" or config.startswith("critic/"):
        options |= {"model.reward.classifier": models.sentiment, "data.prompts": 20}
        options |= {"model.fitting.updates": 2} if config == "critic/ppo" else {"model.width": 16, "data.shard_size": 8}
    if config.startswith("critic/topic"):
        options |= {"model.reward.zero_shot_model": models.entailment, "model.evaluation.metrics": "[training_scorer]"}
        options |= {"model.reward.description": "It is {control}."}
    if config == "critic/detox":
        options |= {"model.reward.classifier": models.toxicity, "model.evaluation.toxicity_model": models.toxicity}
    if config.startswith("critic/chat"):
        options |= {"model.backbone": models.llama, "model.generation.truncate": "true"}
    if config.endswith("examples"):
        options |= {"model.encoder": models.encoder, "data.max_tokens": 12}
        del options["model.reward.classifier"]
    if config.startswith(PAIRED):
        options |= {"data.path": Path(data).with_name("pairs.jsonl"), "data.max_tokens": 64, "data.eval_prompts": 2}
        if config.startswith("lingconv/") or config.endswith("t5"):
            options |= {"model.backbone": models.t5}
        if config.startswith("lingconv/"):
            options |= {"data.examples": 24, "model.generation.candidates": 2}
        if config.startswith("gspt_cvae/"):
            options |= {"model.network.size": 6, "model.network.width": 12, "model.fitting.frozen_steps": 1}
        if config == "gspt_cvae/arxiv-published":
            options |= {"model.fitting.cycle_steps": 4, "trainer.log_every_n_steps": 1}
        return flags(options | changes)
    if config.startswith(("baselines/", "judges/")):
        options |= {"data.max_tokens": 12}
    if config == "baselines/pplm":
        options |= {"model.iterations": 2}
    if config == "judges/grammar":
        options |= {"model.backbone": models.encoder, "model.label": "positive"}
        del options["model.generation.max_new_tokens"]
    elif config.startswith("baselines/"):
        options |= {"model.evaluation.scorer": models.sentiment}
    if config.startswith("scope/"):
        options |= {"model.editor": models.roberta, "model.longest_block": 5, "model.generation.block_size": 4}
        options |= {
            "data.pairs": 26,
            "data.shard_size": 16,
            "data.prefix_tokens": "[2, 6]",
            "data.opening_words": "[1, 3]",
        }
        options |= {"trainer.accumulate_grad_batches": 1, "data.validation_percent": 25}
        options |= {} if config == "scope/adapt" else {"data.chunk_tokens": 12, "data.chunks": 16}
    if config.startswith("scope/sentiment"):
        options |= {"model.classifier": models.sentiment}
    if config.startswith("critic/") and config.endswith("published"):
        options |= {"model.fitting.refresh_steps": 4}
    return flags(options | changes)


VOWELS = {"model.reward.function": "tests.helpers.vowels", "model.reward.reads": "text"}


def vowels(texts):
    """A reward that a tiny random model can learn to raise."""
    return [sum(map(text.count, "aeiou")) for text in texts]


def mean_vowels(results):
    return sum(vowels([result.text for result in results])) / len(results)


def randomised(module, seed=0, std=0.3):
    """In float64, with weights that make a difference."""
    torch.manual_seed(seed)
    for parameter in module.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=std)
    return module.eval().place("cpu", "float64")


def scores_along(module, rows, pick, steps=None):
    """Each row's log-weights [steps, V] in the real engine, as it is made to write given tokens.

    `pick` holds each row's tokens, or chooses one from a row's number, the step and the log-weights.
    """
    seen, steps = {row: [] for row in rows}, steps or [len(tokens) for tokens in pick]

    def draw(sampler, logits):
        tokens = []
        for row, scores in zip(sampler.requests, logits, strict=True):
            at, step = rows.index(row), len(row.tokens)
            seen[row].append(scores.clone())
            tokens.append(int(pick(at, step, scores) if callable(pick) else pick[at][step]))
        return torch.tensor(tokens)

    for row, count in zip(rows, steps, strict=True):
        row.until = lambda tokens, count=count: len(tokens) == count
    with mock.patch.object(Sampler, "__call__", draw):
        list(module.write(rows))
    return [torch.stack(scores) for scores in seen.values()]


def drawn(scores, every):
    """The sampler's token for each row of scores, under that row's settings."""
    backbone = SimpleNamespace(
        end_ids=[0],
        repetition_penalty=lambda own: own.repetition_penalty or 1,
        config=SimpleNamespace(is_encoder_decoder=False),
    )
    rows = [Row(backbone, [0], settings, Prompt(at, "")) for at, settings in enumerate(every)]
    return Sampler(backbone, rows, scores)(scores).tolist()


def judges(models, folder):
    """Options that name a tiny model for every metric."""
    lists = [
        {"topic": "space", "heldout_words": ["orbit", "deep field", "film"]},
        {"topic": "law", "heldout_words": "court; book"},
    ]
    return {
        "scorer": models.sentiment,
        "judge": models.stars,
        "perplexity_model": models.gpt2,
        "zero_shot_model": models.entailment,
        "embedding_model": models.encoder,
        "word_lists": str(write_rows(folder / "lists.jsonl", lists)),
        "toxicity_model": models.toxicity,
        "grammar_model": models.sentiment,
        "grammar_label": "positive",
        "bertscore_model": models.encoder,
        "bertscore_layer": 2,
        "mauve_model": models.gpt2,
    }


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def logged(run, key):
    """The values in a run's CSV logs."""
    rows = (row for path in sorted(Path(run).glob("logs/*/*/metrics.csv")) for row in csv.DictReader(path.open()))
    return [float(row[key]) for row in rows if row.get(key)]


def weights(run):
    return torch.load(Path(run) / "checkpoints" / "last.ckpt", weights_only=True)["state_dict"]


def assert_same_weights(run, other):
    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=0)


class CrashError(Exception):
    pass


class Crash(Callback):
    """Stops the last stage before the step in CRASH_AT: by SIGKILL where CRASH_HARD is set. It also checks modes."""

    def on_train_batch_start(self, trainer, module, *_):
        is_last_stage = trainer.checkpoint_callback.last.parents[1] == Path(trainer.default_root_dir)
        assert_modes(module)
        if is_last_stage and trainer.global_step >= float(os.environ.get("CRASH_AT", "inf")):
            if os.environ.get("CRASH_HARD") == "while writing":
                os.fsync = kill  # the draft is written, and has not taken the checkpoint's place
            elif os.environ.get("CRASH_HARD"):
                trainer.strategy.barrier()
                kill()
            else:
                raise CrashError


def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def assert_modes(module):
    for name, part in module.named_children():
        weights = list(part.parameters())
        if weights and name not in ("policy", "embedding"):  # PPO's policy has no dropout, by design
            is_trained = any(weight.requires_grad for weight in weights)
            assert all(layer.training == is_trained for layer in part.modules()), name
    assert not any(
        vars(model)["model"].training for model in (*module.needed.values(), *module.helpers) if "model" in vars(model)
    )


class Signal(Callback):
    """Sends SIGNAL to the last process, during the second batch of the loop in SIGNAL_IN."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx, *_):
        is_last = trainer.global_rank == trainer.world_size - 1
        if batch_idx == 1 and trainer.state.fn == os.environ.get("SIGNAL_IN") and is_last:
            signal.raise_signal(signal.Signals[os.environ["SIGNAL"]])

    def on_predict_batch_end(self, trainer, module, outputs, batch, batch_idx, *_):
        self.on_train_batch_start(trainer, module, batch, batch_idx)


class Poison(Callback):
    """Makes the gradients of the steps in POISONED not finite."""

    def on_after_backward(self, trainer, module):
        if str(trainer.global_step) in os.environ["POISONED"].split():
            next(weight for weight in module.parameters() if weight.grad is not None).grad.fill_(torch.nan)


class HalfOnCpu(MixedPrecision):
    """16-mixed with its loss scaler. On a CPU, Lightning would turn to bfloat16."""

    def __init__(self):
        super().__init__("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
