import functools
import gc
import json
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import settings

from lit_ctg.training import stage
from tests import tiny
from tests.helpers import cli, tiny_recipe

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    os.environ |= {"LIT_CTG_CACHE": str(tmp_path_factory.mktemp("cache")), "OMP_NUM_THREADS": "1"}
    os.environ["WANDB_MODE"] = "disabled"  # it starts a process for each run. test_tracking turns it on
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _parse_each_config_once():
    """Parsing is half of a tiny run's time, and many tests repeat one command."""
    parser = stage.StageCLI
    parse = functools.lru_cache(32)(lambda *args: parser(list(args)))
    with mock.patch.object(stage, "StageCLI", lambda args: parse(*args)):
        yield


@pytest.fixture(scope="module", autouse=True)
def _spare_the_collector():
    """`fit` collects garbage after each stage, which would otherwise walk every library that is loaded."""
    gc.freeze()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return SimpleNamespace(**tiny.build(tmp_path_factory.mktemp("models")))


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "reviews.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in tiny.reviews(60)))
    path.with_name("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.pairs(40)))
    return path


@pytest.fixture(scope="session")
def trained(tmp_path_factory, models, reviews):
    """The checkpoint of a shipped config, trained once at tiny size."""
    checkpoints = {}

    def checkpoint(config):
        if config not in checkpoints:
            run = tmp_path_factory.mktemp("run")
            cli("fit", *tiny_recipe(config, models, reviews, run))
            checkpoints[config] = run / "checkpoints" / "last.ckpt"
        return checkpoints[config]

    return checkpoint


@pytest.fixture(scope="session")
def checkpoint(trained):
    return trained("critic/sentiment")
