"""What the terminal shows when the system or an input is at fault."""

import errno
import json
import subprocess
import sys

import pytest
import safetensors.torch

from lit_ctg.generation.outputs import settings_path
from tests.helpers import ROOT, cli, refusal, rows_of, tiny_recipe, write_rows


def test_an_error_spells_out_a_terminal_escape(checkpoint, tmp_path):
    rows = write_rows(tmp_path / "in.jsonl", [{"id": "\x1b[2J", "prompt": "The"}] * 2)
    assert "the id \\x1b[2J" in refusal("generate", "--ckpt_path", checkpoint, "--input", rows)


def test_a_reader_that_has_seen_enough_causes_no_message(reviews):
    command = [sys.executable, "-m", "lit_ctg", "preview", reviews]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=ROOT) as preview:
        preview.stdout.close()
        assert preview.stderr.read() == b""


def test_a_shard_that_cannot_be_written_names_the_cause(models, reviews, tmp_path, monkeypatch):
    save = safetensors.torch.save_file
    monkeypatch.setattr(safetensors.torch, "save_file", lambda tensors, _: save(tensors, reviews / "under a file"))
    message = refusal("fit", *tiny_recipe("quickstart", models, reviews, tmp_path))
    assert "shard-00000.safetensors: Not a directory. Check the path" in message


def test_an_unusable_cache_folder_names_its_variable(models, reviews, tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_CTG_CACHE", str(reviews / "under a file"))
    assert "Set LIT_CTG_CACHE" in refusal("fit", *tiny_recipe("quickstart", models, reviews, tmp_path))


def test_an_unreadable_checkpoint_is_not_called_damaged(checkpoint, monkeypatch):
    def deny(path):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    monkeypatch.setattr("zipfile.ZipFile", deny)  # root could read any file
    assert "Permission denied. Check" in refusal("generate", "--ckpt_path", checkpoint, "--prompt=The")


def test_a_missing_model_folder_is_called_one(checkpoint):
    assert "there is no such folder" in refusal("generate", "--ckpt_path", checkpoint, "--prompt=A", "--backbone=./a/b")


@pytest.fixture
def begun(checkpoint, tmp_path):
    """An output that was stopped after its first row, and the command that wrote it."""
    rows = write_rows(tmp_path / "in.jsonl", [{"prompt": "The", "reference": "a"}, {"prompt": "A", "reference": "b"}])
    output = tmp_path / "out.jsonl"
    command = ["generate", "--ckpt_path", checkpoint, "--input", rows, "--output", output, "--resume"]
    cli(*command)
    whole = rows_of(output)
    write_rows(output, whole[:1])
    return command, rows, output, whole


def test_resuming_is_refused_once_any_column_has_changed(begun):
    command, rows, *_ = begun
    rows.write_text(rows.read_text().replace('"a"', '"c"'))
    assert "another column differs" in refusal(*command)


def test_an_output_from_before_an_option_existed_goes_on(begun):
    command, _, output, whole = begun
    settings = json.loads(settings_path(output).read_text())
    for newer in ("repeat_decay", "columns", "options", "aim", "max_thinking_tokens"):
        del settings[newer]
    settings_path(output).write_text(json.dumps(settings))
    assert "other repeat_decay" in refusal(*command, "--repeat_decay=0.5")
    cli(*command)
    assert rows_of(output) == whole
