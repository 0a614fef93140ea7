import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import torch

import lit_ctg
from tests.fixtures.make import written
from tests.helpers import ROOT, cli, refusal, rows_of, tiny_recipe

COMMIT = "a" * 40


@pytest.fixture
def exported(checkpoint, tmp_path):
    cli("export", "--ckpt_path", checkpoint.parents[1], "--output", tmp_path / "export")
    return tmp_path / "export"


@pytest.fixture
def hub(exported, tmp_path, monkeypatch):
    """A Hub on loopback whose one repository, lab/critic, is the export. Yields the paths that it is asked for."""
    asked = []

    class Files(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            if not self.path.startswith(("/lab/critic/resolve/main/", f"/lab/critic/resolve/{COMMIT}/")):
                return self.send_error(404)
            content = (exported / Path(self.path).name).read_bytes()
            self.send_response(200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return self.wfile.write(content * (self.command == "GET"))

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        template = f"http://127.0.0.1:{server.server_port}" + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield asked
        server.shutdown()


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/fixtures/format-*/*.ckpt")), ids=lambda path: path.stem)
def test_an_export_writes_what_its_checkpoint_did_and_holds_no_training_state(path, tmp_path, monkeypatch):
    monkeypatch.chdir(path.parent)
    lit_ctg.export(path, tmp_path)
    assert written(tmp_path) == written(path)
    entries = json.loads((tmp_path / "lit_ctg.json").read_text()).keys()
    assert entries - {"extractor"} == {"lit_ctg", "hyper_parameters", "weights_digest"}
    assert ("extractor" in entries) == ("extractor" in torch.load(path))
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".safetensors"}


def test_an_export_opens_by_its_name_on_the_hub(checkpoint, hub, tmp_path):
    expected = lit_ctg.load(checkpoint).generate("The")
    assert lit_ctg.load("lab/critic").generate("The") == expected
    cli("generate", "--ckpt_path", f"lab/critic@{COMMIT}", "--prompt=The", "--output", tmp_path / "out.jsonl")
    assert rows_of(tmp_path / "out.jsonl")[0]["text"] == expected[0].text
    assert "nor on Hugging Face" in refusal("generate", "--ckpt_path=lab/other", "--prompt=The")


@pytest.mark.parametrize("name", ["runs/mine", "export/mine", "lab/last.ckpt", "./lab/critic", Path("lab/critic")])
def test_a_mistyped_path_is_not_sent_to_the_hub(name, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(lit_ctg.UserError, match="There is no checkpoint"):
        lit_ctg.load(name)
    assert hub == []


def test_a_damaged_export_is_refused(exported, tmp_path):
    for number, (name, cut) in enumerate([("lit_ctg.json", 50), ("lit_ctg.safetensors", -1)]):
        damaged = shutil.copytree(exported, tmp_path / str(number)) / name
        damaged.write_bytes(damaged.read_bytes()[:cut] + b"x")
        assert "damaged" in refusal("generate", "--ckpt_path", damaged.parent, "--prompt=The")


def test_an_export_names_no_endpoint(trained, tmp_path):
    content = torch.load(trained("scope/sentiment"))
    content["hyper_parameters"]["generation"] |= {"api_url": "http://127.0.0.1:1/private", "api_model": "m"}
    content["hyper_parameters"]["evaluation"] |= {"judge_url": "http://127.0.0.1:1/private"}
    torch.save(content, tmp_path / "last.ckpt")
    lit_ctg.export(tmp_path / "last.ckpt", tmp_path / "export")
    assert "private" not in (tmp_path / "export/lit_ctg.json").read_text()


def test_an_export_starts_a_run_and_cannot_resume_one(exported, models, reviews, tmp_path):
    args = tiny_recipe("critic/sentiment", models, reviews, tmp_path / "run")
    assert "--init_from" in refusal("fit", *args, "--ckpt_path", exported)
    cli("fit", *args, "--init_from", exported, "--trainer.max_steps=1", "--model.fitting.learning_rate=1e-30")
    torch.testing.assert_close(*(lit_ctg.load(path).critic.state_dict() for path in (exported, tmp_path / "run")))
