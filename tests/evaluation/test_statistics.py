import numpy as np
import pytest
from scipy.stats import bootstrap

from lit_ctg.evaluation.diversity import Distinct, Length
from lit_ctg.evaluation.statistics import Sample, difference, estimate

NUMBERS = np.random.default_rng(0).exponential(size=300)


def sample(numbers, copies=1):
    return Sample([(at, np.array([number])) for at, number in enumerate(numbers) for _ in range(copies)])


def test_the_interval_is_scipys_and_copies_of_a_prompt_do_not_narrow_it():
    expected = bootstrap([NUMBERS], np.mean, method="percentile", rng=0).confidence_interval
    found = estimate(Length(), sample(NUMBERS))
    assert found == pytest.approx((NUMBERS.mean(), *expected), abs=0.015)
    assert estimate(Length(), sample(NUMBERS, copies=5)) == pytest.approx(found)


def test_a_paired_difference_uses_the_shared_prompts_and_cancels_their_noise():
    found, prompts = difference(Length(), sample(NUMBERS[:100] + 0.01), sample(NUMBERS))
    assert (found, prompts) == (pytest.approx((0.01, 0.01, 0.01)), 100)


def test_dist_ns_interval_is_as_wide_as_its_spread_over_new_samples():
    draw, metric = np.random.default_rng(0), Distinct(1)

    def texts():
        return [draw.zipf(1.3, size=draw.integers(5, 20)).astype(float) for _ in range(200)]

    found = estimate(metric, Sample(list(enumerate(texts()))))
    assert found.low < found.value < found.high
    assert found.high - found.low == pytest.approx(3.92 * np.std([metric.pool(texts()) for _ in range(300)]), rel=0.25)


def test_nothing_scored_is_no_figure():
    assert estimate(Length(), Sample([])) == (None, None, None)
    assert estimate(Length(), sample([3])) == (3, None, None)
