"""The manual's commands and Python examples, page by page and in order, with tiny models."""

import contextlib
import csv
import re
import shlex
import shutil
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import transformers

import lit_ctg
from lit_ctg.cli.options import Parser
from lit_ctg.evaluation.options import SENTIMENT_MODEL, ZERO_SHOT_MODEL, Evaluation
from lit_ctg.models.pretrained import Pretrained
from lit_ctg.sweeps.space import Space
from lit_ctg.training.recipe import shipped_configs
from tests import tiny
from tests.helpers import ROOT, cli, tiny_recipe, write_rows
from tests.serving.conftest import serving

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SET_UP = ("pip ", "source ", "export ", "tools/")  # tools/test-install and CI run these
# These need an endpoint, an account, raters or a cluster, or never end. Their features' own tests run them.
ONLY_PARSED = re.compile(r"lit-ctg (serve|dashboard)|--(judge_url|api_url|ratings)|^torchrun|^sbatch")


class ParsedError(Exception):
    pass


def write_table(name, rows):
    with Path(name).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def write_inputs():
    reviews, pairs = tiny.reviews(60), tiny.pairs(40)
    prompts = [{"prompt": pair["source"]} for pair in pairs]
    written = [{"prompt": pair["source"], "text": pair["target"], "label": pair["label"]} for pair in pairs]
    moods = {"positive": "cheerful", "negative": "gloomy"}
    tables = (
        {
            "reviews": [row | {"domain": "camera", "rating": 4 + at % 2} for at, row in enumerate(reviews)],
            "labelled": [
                {"text": row["text"], "label": moods[row["label"]], "mood": moods[row["label"]]} for row in reviews
            ],
            "test": [pair | {"control": "It is."} for pair in pairs[:3]],
        }
        | dict.fromkeys(("texts", "essays"), reviews)
        | dict.fromkeys(("papers", "news", "theirs"), written)
    )
    for name, rows in (tables | {"prompts": prompts, "pairs": pairs}).items():
        write_table(f"{name}.csv", rows)
    Path("prompts.txt").write_text("The film was\nThe hotel\n")
    Path("article.txt").write_text("The film was good. The meal was dull.\n")
    Path("my_texts").mkdir()
    for at, row in enumerate(reviews):
        Path("my_texts", f"{at}.txt").write_text(row["text"])
    for name, extra in (("plain", {}), ("theirs", {"control": "It is."})):
        write_rows(Path(f"{name}.jsonl"), [row | {"text": "It was."} | extra for row in prompts[:5]])


class Reader:
    """Follows one page, as a new user would."""

    def __init__(self, models, reviews, trained, monkeypatch):
        self.models, self.reviews, self.trained, self.monkeypatch = models, reviews, trained, monkeypatch
        self.variables, self.ran = {}, 0

    def shrunk(self, config):
        """The flags that make a shipped config tiny."""
        options = dict(flag[2:].split("=", 1) for flag in tiny_recipe(config, self.models, self.reviews, ""))
        return {name: value for name, value in options.items() if name not in ("config", "trainer.default_root_dir")}

    def supply_runs(self, text):
        """Those that another page trains."""
        configs = {name.replace("/", "-"): name for name in shipped_configs()}
        for name in set(re.findall(r"runs/([\w-]+)", text)) & configs.keys():
            if not Path("runs", name).exists():
                shutil.copytree(self.trained(configs[name]).parents[1], Path("runs", name))

    def command(self, line):
        if assigned := re.fullmatch(r"(\w+)=(\S+)", line):
            self.variables[f"${assigned[1]}"] = assigned[2]
            return
        line = line.replace("train.sbatch", "train.sbatch fit")  # the script adds the command
        words = [self.variables.get(word, word) for word in shlex.split(line, comments=True)]
        name, *args = words[next((at for at, word in enumerate(words) if word == "fit"), 1) :]
        if ONLY_PARSED.search(line):
            self.parse(name, args)
            return
        assert words[0] == "lit-ctg", line
        config = args[args.index("--config") + 1] if "--config" in args else ""
        small = {}
        if name == "sweep":
            small = self.shrunk(Space.read(config).config)
            args += ["--trials", "1", "--workers", "1"]
        elif name in ("fit", "fetch") and config in shipped_configs():
            small = self.shrunk(config)
            if config.startswith("critic/topic") or config == "quickstart":
                del small["data.path"]
        if "--model.reward.description" in args:
            del small["model.reward.classifier"]
        args += ["--trainer.devices=1"] * ("--trainer.devices" in args)
        args += ["--bertscore_layer=2"] * (name == "scorecard")
        self.supply_runs(" ".join(args))
        cli(name, *(f"--{key}={value}" for key, value in small.items()), *args)
        self.ran += 1

    def parse(self, name, args):
        if name in ("fit", "dashboard"):
            assert "stages:" in cli(name, *args, "--print_config")
            return
        parse = Parser.parse

        def stop(parser, given):
            parse(parser, given)
            raise ParsedError

        with self.monkeypatch.context() as patch, pytest.raises(ParsedError):
            patch.setattr(Parser, "parse", stop)
            cli(name, *args)

    def python(self, code, scope):
        self.supply_runs(code)
        with contextlib.ExitStack() as stack:
            if "OpenAI(" in code:
                _, address = stack.enter_context(serving({"quickstart": lit_ctg.load(self.trained("quickstart"))}))
                code = code.replace("http://127.0.0.1:8000", address)
            exec(code, scope)
        self.ran += 1


@pytest.fixture
def reader(models, reviews, trained, tmp_path, monkeypatch):
    defaults = Evaluation()
    stand_ins = {
        SENTIMENT_MODEL: models.sentiment,
        ZERO_SHOT_MODEL: models.entailment,
        defaults.judge: models.stars,
        defaults.bertscore_model: models.encoder,
        "sentence-transformers/all-MiniLM-L6-v2": models.encoder,
        "HuggingFaceTB/SmolLM2-135M": models.llama,
        "distilbert/distilgpt2": models.gpt2,
    } | dict.fromkeys(("openai-community/gpt2", "openai-community/gpt2-large"), models.gpt2)
    build, fit = Pretrained.__init__, lit_ctg.fit

    def tiny_model(model, name, *args, **options):
        build(model, stand_ins.get(name, name), *args, **options)

    found = Reader(models, reviews, trained, monkeypatch)
    monkeypatch.setattr(Pretrained, "__init__", tiny_model)
    monkeypatch.setattr(lit_ctg, "fit", lambda config, options: fit(config, found.shrunk(config) | options))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    write_inputs()
    return found


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.stem not in ("results", "engine")], ids=lambda page: page.stem
)
def test_a_pages_examples_run(page, reader, models):
    own = transformers.AutoModelForCausalLM.from_pretrained(models.gpt2)
    inputs = transformers.AutoTokenizer.from_pretrained(models.gpt2)("The film was", return_tensors="pt")
    scope = {"lit_ctg": lit_ctg, "model": own, "inputs": inputs}
    for language, block in re.findall(r"^```(bash|python|yaml)\n(.*?)^```", page.read_text(), re.M | re.S):
        if file := re.match(r"# (\w+\.(py|yaml))\n", block):
            Path(file[1]).write_text(block)
        elif language == "python":
            reader.python(block, scope)
        elif language == "bash":
            for line in block.replace("\\\n", " ").splitlines():
                if not line.startswith(SET_UP):
                    reader.command(line)
    assert reader.ran


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page):
    for link in map(urlsplit, re.findall(r"\]\((\S+?)\)", page.read_text())):
        target = page.parent / link.path if link.path else page
        assert target.exists(), link
        if link.fragment:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert link.fragment in {re.sub(r"[^\w-]", "", text.lower().replace(" ", "-")) for text in headings}, link
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
