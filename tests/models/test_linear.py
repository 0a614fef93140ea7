import mmap

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_ctg.models import linear
from lit_ctg.models.memory import mapped_files, unmap


@given(st.integers(0, 5), st.integers(1, 70), st.integers(1, 200), st.booleans())
def test_the_widened_layer_is_the_product_to_within_its_rounding(rows, inputs, outputs, has_bias):
    torch.manual_seed(0)
    weight, bias, given = (torch.randn(shape).bfloat16() for shape in ((outputs, inputs), outputs, (2, rows, inputs)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear, "WIDENED_WEIGHTS", 1)
        found = (layer := linear.WidenedLinear(weight, bias if has_bias else None))(given)
    expected = given.double() @ weight.double().T + bias * has_bias
    torch.testing.assert_close(found.double(), expected, atol=0.03, rtol=2**-7)
    assert layer.weight.equal(weight)


@pytest.mark.skipif(not psutil.LINUX, reason="Elsewhere nothing is unmapped.")
def test_unmapping_changes_no_weight_in_a_file_or_in_memory(tmp_path):
    values = torch.randn(10 * mmap.PAGESIZE)
    values.numpy().tofile(tmp_path / "weights")
    for weight in (torch.from_file(str(tmp_path / "weights"), size=len(values)), values.clone()):
        unmap(weight[3:], mapped_files())
        assert weight.equal(values)
