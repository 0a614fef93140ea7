import json

import pytest

import lit_ctg
from tests.helpers import assert_same_weights, cli, judges, rows_of, tiny_recipe, write_rows

PROMPTS = ["The film was", "The hotel", "A book"]


def test_fit_gives_the_shells_weights_from_typed_options(checkpoint, models, reviews, tmp_path):
    options = dict(flag[2:].split("=", 1) for flag in tiny_recipe("critic/sentiment", models, reviews, tmp_path))
    options |= {"data.path": reviews, "data.prompts": 20, "trainer.enable_progress_bar": False}
    assert lit_ctg.fit(options.pop("config"), options) == tmp_path / "checkpoints/last.ckpt"
    assert_same_weights(tmp_path, checkpoint.parents[1])
    with pytest.raises(lit_ctg.UserError, match="holds a run"):
        lit_ctg.fit("critic/sentiment", options)
    with pytest.raises(lit_ctg.UserError, match="Did you mean"):
        lit_ctg.fit("critic/sentiment", {"data.pth": reviews})


def test_generate_to_and_evaluate_give_the_shells_files(checkpoint, models, tmp_path):
    inputs, shells = write_rows(tmp_path / "in.jsonl", [{"prompt": text} for text in PROMPTS]), tmp_path / "a/out.jsonl"
    cli("generate", "--ckpt_path", checkpoint, "--input", inputs, "--strength", 0, 1, "--output", shells)
    controller, ours = lit_ctg.load(checkpoint), tmp_path / "out.jsonl"
    results = controller.generate_to(ours, PROMPTS, strength=[0, 1])
    assert [result.as_dict() for result in results] == rows_of(ours) == rows_of(shells)
    assert controller.generate_to(shells, PROMPTS, strength=[0, 1], resume=True) == []
    with pytest.raises(lit_ctg.UserError, match="exists"):
        controller.generate_to(ours, PROMPTS)

    named = {name: judges(models, tmp_path)[name] for name in ("judge", "perplexity_model")}
    cli("evaluate", "--input", shells, "--output", tmp_path / "report", *(f"--{k}={v}" for k, v in named.items()))
    assert lit_ctg.evaluate(ours, **named) == json.loads((tmp_path / "report/metrics.json").read_text())
    with pytest.raises(lit_ctg.UserError, match="something other than a report"):
        lit_ctg.evaluate(ours, inputs)
