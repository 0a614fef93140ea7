import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import lit_ctg
from lit_ctg.methods.critic.module import CriticControl
from lit_ctg.training import checkpoints
from lit_ctg.training.module import BaseModule
from tests.fixtures.make import written
from tests.helpers import ROOT, cli, refusal, shell, tiny_recipe

PLUGIN = """
from lit_ctg.methods.critic.module import CriticControl

class Shouting(CriticControl):
    def __init__(self, suffix: str = "!", **options):
        super().__init__(**options)
        self.save_hyperparameters()

    def write(self, rows, streaming=False):
        for row in super().write(rows):
            row.text += self.hparams.suffix
            yield row
"""


def edited(checkpoint, folder, edit):
    content = torch.load(checkpoint)
    edit(content)
    torch.save(content, folder / "edited.ckpt")
    return folder / "edited.ckpt"


def refused(path, *more):
    return refusal("generate", "--ckpt_path", path, "--prompt", "The", *more)


def test_a_checkpoint_stands_alone_and_holds_no_frozen_weight(checkpoint, tmp_path):
    copy = shutil.copy(checkpoint, tmp_path)
    assert all(name.startswith(("critic.", "reward_")) for name in torch.load(copy)["state_dict"])
    assert CriticControl.load_from_checkpoint(copy).generate("The") == lit_ctg.load(checkpoint).generate("The")


def test_a_missing_damaged_foreign_or_newer_checkpoint_is_refused(checkpoint, tmp_path):
    assert "There is no checkpoint" in refused(tmp_path / "none.ckpt")
    for content in (b"", b"text", checkpoint.read_bytes()[:2000]):
        (tmp_path / "cut.ckpt").write_bytes(content)
        assert "damaged" in refused(tmp_path / "cut.ckpt")
    assert "not a lit_ctg checkpoint" in refused(edited(checkpoint, tmp_path, lambda c: c.pop("lit_ctg")))
    assert "Upgrade" in refused(edited(checkpoint, tmp_path, lambda c: c["lit_ctg"].update(format=99)))
    assert "recall" in refused(edited(checkpoint, tmp_path, lambda c: c["state_dict"].pop("critic.recall.weight")))


def test_a_flipped_bit_in_the_weights_is_noticed(checkpoint, tmp_path):
    content = bytearray(checkpoint.read_bytes())
    content[content.index(torch.load(checkpoint)["state_dict"]["critic.recall.weight"].numpy().tobytes())] ^= 1
    (tmp_path / "flipped.ckpt").write_bytes(content)
    assert "damaged" in refused(tmp_path / "flipped.ckpt")


def test_another_backbone_is_refused_and_a_moved_one_is_not(checkpoint, models, tmp_path):
    assert "another model" in refused(checkpoint, "--backbone", models.other_gpt2)
    moved = shutil.copytree(models.gpt2, tmp_path / "moved")
    assert lit_ctg.load(checkpoint, backbone=str(moved)).generate("The") == lit_ctg.load(checkpoint).generate("The")


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_strangers_checkpoint_runs_none_of_their_code(checkpoint, models, tmp_path, monkeypatch):
    marker = tmp_path / "ran"
    code = f"import os\nos.mkdir({str(marker)!r})\n"
    (tmp_path / "stranger.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    named = {"class_path": "stranger.Thing", "init_args": {}}
    assert "damaged" in refused(edited(checkpoint, tmp_path, lambda c: c.update(extra=Payload(marker))))
    for class_path in ("stranger.Thing", "lit_ctg.errors.import_module", "lit_ctg..stranger.Thing"):
        assert "--plugin" in refused(
            edited(checkpoint, tmp_path, lambda c, path=class_path: c["lit_ctg"].update(class_path=path))
        )
    for change in ({"reward": named}, {"_instantiator": "stranger.run"}, {"_class_path": "stranger.Thing"}):
        assert "option" in refused(
            edited(checkpoint, tmp_path, lambda c, change=change: c["hyper_parameters"].update(change))
        )

    remote = shutil.copytree(models.gpt2, tmp_path / "remote")
    (remote / "custom.py").write_text(code)
    (remote / "config.json").write_text(
        json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}})
    )

    def point_at_remote(content):
        content["hyper_parameters"]["backbone"], content["lit_ctg"]["pretrained"] = str(remote), {}

    assert "custom code" in refused(edited(checkpoint, tmp_path, point_at_remote))
    assert not marker.exists()
    assert "stranger" not in sys.modules


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "_attn_implementation_internal"])
def test_a_model_cannot_name_a_remote_attention_kernel(models, tmp_path, key):
    config = shutil.copytree(models.gpt2, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: "./stranger/kernel"}))
    assert CriticControl(str(config.parent)).backbone.model.config._attn_implementation == "lit_ctg"


def test_a_users_subclass_trains_resumes_and_generates_with_plugin(models, reviews, tmp_path):
    (tmp_path / "my_lab.py").write_text(PLUGIN)
    args = [*tiny_recipe("critic/sentiment", models, reviews, "run"), "--model=my_lab.Shouting", "--model.suffix=?!"]
    shell("fit", *args, "--plugin", "my_lab", "--trainer.max_steps=2", cwd=tmp_path)
    shell(
        "fit",
        *args,
        "--plugin",
        "my_lab",
        "--trainer.max_steps=2",
        "--stages.critic.trainer.max_steps=4",
        "--ckpt_path=last",
        cwd=tmp_path,
    )
    checkpoint = tmp_path / "run" / "checkpoints" / "last.ckpt"
    assert torch.load(checkpoint)["global_step"] == 4
    assert "--plugin my_lab" in refused(checkpoint)
    assert shell(
        "generate", "--ckpt_path", checkpoint, "--prompt=The", "--plugin=my_lab", cwd=tmp_path
    ).stdout.endswith("?!\n")


def test_a_write_that_fails_leaves_the_old_checkpoint(checkpoint, tmp_path, monkeypatch):
    path = Path(shutil.copy(checkpoint, tmp_path))

    def fill_the_disk(content, file):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(lit_ctg.UserError, match="No space"):
        checkpoints.SafeCheckpointIO().save_checkpoint({}, path)
    assert list(tmp_path.iterdir()) == [path]
    assert cli("generate", "--ckpt_path", path, "--prompt", "The").startswith("The")


def test_no_address_is_taken_from_a_checkpoint(checkpoint, tmp_path):
    planted = {"metrics": ["preference"], "judge_url": "http://127.0.0.1:1/v1", "judge_key_variable": "HOME"}
    path = edited(checkpoint, tmp_path, lambda content: content["hyper_parameters"]["evaluation"].update(planted))
    assert lit_ctg.load(path).evaluation.judge_url is None


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/fixtures/format-*/*.ckpt")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_a_released_checkpoint_opens_and_writes_what_it_did(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    found, expected = written(path), json.loads((path.parent / "greedy.json").read_text())[path.name]
    assert found["texts"] == expected["texts"]
    assert found["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-6)
    whole = BaseModule.load_from_checkpoint(path).state_dict()
    torch.testing.assert_close(whole, torch.load(path)["state_dict"], rtol=0, atol=0)
