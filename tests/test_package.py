import ast
import subprocess
import sys
import zipfile
from graphlib import TopologicalSorter
from pkgutil import resolve_name

import pytest

from lit_ctg import UserError, plugins
from lit_ctg.generation.generator import TextGenerator
from lit_ctg.training.recipe import Recipe, shipped_configs
from tests.helpers import ROOT, shell


def test_shared_layers_import_no_method_and_methods_no_other():
    files = list((ROOT / "lit_ctg").rglob("*.py"))
    assert len(files) > 50
    for path in files:
        own = ".".join(path.relative_to(ROOT).parts[:-1][: 2 if "baselines" in path.parts else 3])
        imported = {node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)}
        methods = {name for name in imported if name.startswith(("lit_ctg.methods.", "lit_ctg.baselines."))}
        assert all(f"{name}.".startswith(f"{own}.") and own != "lit_ctg" for name in methods), path


def test_no_files_import_each_other_and_nothing_below_training_imports_it():
    graph = {}
    for path in (ROOT / "lit_ctg").rglob("*.py"):
        nodes = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
        names = {
            name for node in nodes for name in (node.module, *(f"{node.module}.{each.name}" for each in node.names))
        }
        graph[".".join(path.relative_to(ROOT).with_suffix("").parts)] = names
    TopologicalSorter(graph).prepare()
    above = ("__init__", "baselines", "cli", "methods", "sweeps", "training")
    for module, names in graph.items():
        assert module.split(".")[1] in above or not any(name.startswith("lit_ctg.training") for name in names), module


def test_generating_imports_neither_lightning_nor_wandb():
    script = """
import pkgutil, sys, pathlib, lit_ctg.plugins, lit_ctg.cli.main
for module in [*lit_ctg.plugins.GENERATORS.values(), "lit_ctg.serving.worker"]:
    pkgutil.resolve_name(module)
for path in pathlib.Path().glob("*.ckpt"):
    lit_ctg.cli.main.main(["generate", "--ckpt_path", str(path), "--prompt", "The film was good."])
print({"lightning", "pytorch_lightning", "wandb", "torchmetrics"} & sys.modules.keys())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests/fixtures/format-1", capture_output=True)
    assert done.stdout.endswith(b"set()\n"), done
    assert b"leaked" not in done.stderr


def test_reading_and_checking_input_waits_for_no_torch():
    script = "import sys, lit_ctg.cli.generate, lit_ctg.cli.preview, lit_ctg.data.prompts, lit_ctg.generation.outputs"
    subprocess.run([sys.executable, "-c", f"{script}; assert 'torch' not in sys.modules"], cwd=ROOT, check=True)


def test_every_shipped_method_that_trains_is_in_the_table():
    classes = {
        stage["model"]["class_path"]
        for name in shipped_configs()
        if "sweeps/" not in name
        for stage in Recipe.read([name]).stages
    }
    trained = {name for name in classes if hasattr(resolve_name(name), "generate")} - {
        name for name in classes if ".untrained." in name or ".mix_match." in name
    }
    assert trained == plugins.GENERATORS.keys()
    assert all(issubclass(*map(resolve_name, pair)) for pair in plugins.GENERATORS.items())


def test_an_installed_package_adds_its_options_by_an_entry_point(tmp_path):
    (tmp_path / "lab-1.dist-info").mkdir()
    (tmp_path / "lab-1.dist-info/METADATA").write_text("Name: lab\nVersion: 1\n")
    (tmp_path / "lab-1.dist-info/entry_points.txt").write_text("[lit_ctg.plugins]\nlab = lab\n")
    (tmp_path / "lab.py").write_text(
        "from lit_ctg.generation.settings import Settings\nclass Lab(Settings):\n  pep: int = 1"
    )
    shown = shell("generate", "--help", PYTHONPATH=str(tmp_path)).stdout
    assert "Lab:\n  --pep" in shown
    assert "CriticControl:\n  --rule" in shown


def test_a_method_written_for_the_former_seam_is_refused_and_not_ignored():
    with pytest.raises(UserError, match="CHANGELOG"):
        type("Old", (TextGenerator,), {"stepper": None})


def test_the_wheel_carries_the_configs_and_the_report(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    wanted = [
        *(f"configs/{name}.yaml" for name in shipped_configs()),
        "configs/quickstart-prompts.jsonl",
        "evaluation/report.html",
    ]
    assert {f"lit_ctg/{name}" for name in wanted} <= set(names)
