import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lit_ctg
from lit_ctg.generation import steppers
from lit_ctg.models import hardware
from lit_ctg.models.linear import Int8Linear
from tests.helpers import cli, randomised, refusal, rows_of

METHODS = ["critic/sentiment", "scope/sentiment", "gspt_cvae/arxiv", "lingconv/paraphrase"]
PROMPTS = ["The film was good.", "The hotel number 3 was lovely and the meal was fine too.", "It was.", "So dull."]


@given(st.integers(0, 5), st.integers(1, 70), st.integers(1, 40), st.sampled_from([1, 300]))
def test_int8_is_the_product_with_rounded_weights_even_beside_a_huge_feature(rows, inputs, outputs, outlier):
    torch.manual_seed(0)
    weight, bias, given = torch.randn(outputs, inputs), torch.randn(outputs), torch.randn(2, rows, inputs)
    given[..., 0] *= outlier
    given[1, :1] = weight[0] = 0
    layer = Int8Linear(weight, bias)
    assert ((layer.weight - weight).abs() <= weight.abs().amax(dim=1, keepdim=True) / 253).all()
    # Each input is off by at most half a step of 1/8064 of its token's largest.
    bound = given.abs().amax(dim=2, keepdim=True) / 16000 * layer.weight.abs().sum(dim=1) + 1e-4
    assert ((layer(given) - (given @ layer.weight.T + bias)).abs() <= bound).all()


@pytest.mark.parametrize("config", METHODS)
def test_every_method_writes_in_int8(trained, config, tmp_path):
    output = tmp_path / "out.jsonl"
    cli("generate", "--ckpt_path", trained(config), "--prompt", PROMPTS[0], "--dtype=int8", "--output", output)
    assert rows_of(output)[0]["error"] is None
    assert '"dtype": "int8"' in (tmp_path / "out.jsonl.settings.json").read_text()
    controller = lit_ctg.load(trained(config), dtype="int8")
    assert isinstance(getattr(controller, "tuned", controller.backbone).model.get_output_embeddings(), Int8Linear)


def test_int8_is_refused_where_it_has_no_kernel(checkpoint, monkeypatch):
    monkeypatch.setattr(hardware, "has_onednn", lambda _: False)
    assert "bfloat16" in refusal("generate", "--ckpt_path", checkpoint, "--prompt=The", "--dtype=int8")


@pytest.mark.parametrize("config", [*METHODS[:3], "baselines/pseudo-attention"])
def test_prompts_that_are_read_in_groups_get_the_same_text(trained, config, monkeypatch):
    controller = randomised(lit_ctg.load(trained(config)))
    together = controller.generate(PROMPTS, num_samples=2, max_new_tokens=10, stop="e")
    monkeypatch.setattr(steppers, "CPU_TOKENS", 4 if "pseudo" in config else 24)
    assert controller.generate(PROMPTS, num_samples=2, max_new_tokens=10, stop="e") == together
