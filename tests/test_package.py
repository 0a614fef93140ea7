import ast
import subprocess
import sys
import zipfile

from lit_ctg.training.recipe import shipped_configs
from tests.helpers import ROOT


def test_shared_layers_import_no_method_and_methods_no_other():
    files = list((ROOT / "lit_ctg").rglob("*.py"))
    assert len(files) > 50
    for path in files:
        own = ".".join(path.relative_to(ROOT).parts[:-1][:3])
        imported = {node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)}
        methods = {name for name in imported if name.startswith(("lit_ctg.methods.", "lit_ctg.baselines."))}
        assert all(f"{name}.".startswith(f"{own}.") and own != "lit_ctg" for name in methods), path


def test_the_wheel_carries_the_configs_and_the_report(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    wanted = [
        *(f"configs/{name}.yaml" for name in shipped_configs()),
        "configs/quickstart-prompts.jsonl",
        "evaluation/report.html",
    ]
    assert {f"lit_ctg/{name}" for name in wanted} <= set(names)
