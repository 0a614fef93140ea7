import json
import subprocess
import sys
from collections import defaultdict

import pytest

import lit_ctg
from lit_ctg.generation.outputs import OutputFile
from lit_ctg.terminal import printable
from tests.helpers import cli, refusal, rows_of, write_rows

PROMPTS = ["The", "The film number 3 was good and", "", "Ein schöner 😀 Tag\u2028", "The book was"]


@pytest.fixture
def command(checkpoint, tmp_path):
    rows = [
        {"prompt": prompt, "text": f"reference {at}", "domain": "x", "sample": 7} for at, prompt in enumerate(PROMPTS)
    ]
    prompts = write_rows(tmp_path / "in.jsonl", rows)
    return [
        "generate",
        "--ckpt_path",
        checkpoint,
        "--input",
        prompts,
        "--num_samples",
        2,
        "--strength",
        0,
        1,
        "--dtype=float64",
    ]


def test_the_output_is_in_input_order_with_its_columns_and_settings(command, checkpoint, tmp_path):
    cli(*command, "--output", tmp_path / "out.jsonl")
    rows = rows_of(tmp_path / "out.jsonl")
    assert [(row["id"], row["sample"], row["strength"]) for row in rows] == [
        (at, sample, strength) for at in range(5) for sample in range(2) for strength in (0, 1)
    ]
    assert list(rows[0])[:8] == ["id", "sample", "strength", "prompt", "control", "text", "finish_reason", "error"]
    assert (rows[-1]["reference"], rows[-1]["domain"], rows[-1]["input_sample"]) == ("reference 4", "x", 7)
    in_python = lit_ctg.load(checkpoint, dtype="float64").generate(PROMPTS, num_samples=2, strength=[0, 1])
    assert [(row["prompt"], row["text"]) for row in rows] == [(result.prompt, result.text) for result in in_python]
    settings = json.loads((tmp_path / "out.jsonl.settings.json").read_text())
    assert (settings["rule"], settings["absolute_strength"]) == ("fast", [0, settings["exponent"]])


def test_an_interrupted_run_keeps_its_rows_and_goes_on_from_them(command, tmp_path, monkeypatch):
    whole, broken, add, written = tmp_path / "whole.jsonl", tmp_path / "broken.jsonl", OutputFile.add, []
    cli(*command, "--output", whole)

    def interrupted(self, row):
        written.append(row)
        if len(written) == 8:
            raise KeyboardInterrupt
        add(self, row)

    monkeypatch.setattr(OutputFile, "add", interrupted)
    with pytest.raises(SystemExit):
        cli(*command, "--output", broken)
    assert len(rows_of(broken)) == 7
    with broken.open("a") as file:
        file.write('{"id": 4, "sam')
    cli(*command, "--output", broken, "--resume", "--batch_size", 3)
    assert len(written) == 8 + 13
    assert broken.read_bytes() == whole.read_bytes()


def test_an_existing_output_is_never_replaced(command, tmp_path):
    output = tmp_path / "out.jsonl"
    cli(*command, "--output", output)
    content = output.read_bytes()
    assert "--resume" in refusal(*command, "--output", output)
    assert "other seed" in refusal(*command, "--output", output, "--resume", "--seed", 1)
    assert "other inputs" in refusal(*command, "--output", output, "--resume", "--limit", 2)
    assert "no settings file" in refusal(*command, "--output", tmp_path / "in.jsonl", "--resume")
    assert output.read_bytes() == content


def test_streamed_pieces_join_to_the_generated_text(checkpoint):
    controller, joined = lit_ctg.load(checkpoint), defaultdict(str)
    pieces = list(controller.stream(PROMPTS, max_new_tokens=30))
    for piece in pieces:
        joined[piece.id] += piece.text
    assert joined == {result.id: result.text for result in controller.generate(PROMPTS, max_new_tokens=30)}
    assert sum(piece.finish_reason is not None for piece in pieces) == 5 < len(pieces)
    printed = cli("generate", "--ckpt_path", checkpoint, "--prompt", "The", "--max_new_tokens", 30)
    assert printed == f"The{printable(joined[0])}\n"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (["--top_p", "1.5"], "top_p"),
        (["--strength", "nan"], "strength"),
        (["--rule", "slow"], "'fast' or 'exact'"),
        (["--device", "abacus"], "--device cpu"),
        (["--control", "space"], "takes no control"),
        (["--max_new_tokens", "90"], "Row 2"),
    ],
)
def test_a_bad_option_leaves_no_output(command, mistake, message, tmp_path):
    assert message in refusal(*command, *mistake, "--output", tmp_path / "out.jsonl")
    assert not list(tmp_path.glob("out*"))


def test_rows_need_distinct_ids_and_known_options(checkpoint):
    controller = lit_ctg.load(checkpoint)
    with pytest.raises(lit_ctg.UserError, match="2 rows have the id a"):
        controller.generate([{"id": "a", "prompt": "x"}, {"id": "a", "prompt": "y"}])
    with pytest.raises(lit_ctg.UserError, match="Did you mean max_new_tokens"):
        controller.generate("The", max_tokens=3)
    with pytest.raises(lit_ctg.UserError, match="Row 2 needs a prompt"):
        controller.generate(["The", None])
    assert controller.generate([]) == []


def test_text_cannot_send_commands_to_the_terminal():
    assert printable("a\x1b[2J\r\n\té") == "a\\x1b[2J\\r\n\té"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--help", "generate"),
        ("generate --help", "--rule"),
        ("fit --help", "--init_from"),
        ("evaluate --help", "--judge_url"),
        ("tune --help", "--budget"),
        ("ratings --help", "--questions"),
        ("preview --help", "--where"),
        ("genrate", "Did you mean generate?"),
        ("generate --ckpt_path x --prompt y --temprature 1", "Did you mean --temperature?"),
        ("generate --ckpt_path x --prompt y --temperature -1", "temperature"),
        ("fit --confg quickstart", "Did you mean --config?"),
    ],
)
def test_help_and_mistakes_answer_without_importing_torch(args, message):
    code = f"import sys; sys.modules['torch'] = None; from lit_ctg.cli.main import main; main({args.split()!r})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert message in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
