import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lit_ctg.generation.rows import Prompt, Row
from lit_ctg.generation.sampling import FAILED, banned_tokens, choose
from lit_ctg.generation.settings import Settings


def rows(count, **options):
    settings = Settings(**options)
    return [Row(Prompt(number, ""), [0], settings) for number in range(count)]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (1, 0, 0.9), (0.6, 0, 0.5), (2, 7, 1), (1.5, 12, 0.8), (1, 99, 0.3)]
)
def test_frequencies_match_the_sorting_filters_of_transformers(temperature, top_k, top_p):
    logits = torch.randn(1, 23, generator=torch.Generator().manual_seed(0), dtype=torch.float64) - 100
    expected = TemperatureLogitsWarper(float(temperature))(None, logits)
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 23)(None, expected)).softmax(dim=1)[0]
    drawn = Counter(choose(logits.repeat(6000, 1), rows(6000, temperature=temperature, top_k=top_k, top_p=top_p), []))
    allowed = expected.nonzero()[:, 0].tolist()
    assert set(drawn) == set(allowed)
    assert chisquare([drawn[token] for token in allowed], expected[allowed] * 6000).pvalue > 0.001


def test_each_row_keeps_its_own_settings_and_draws():
    scores = torch.randn(40, 50, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    options = [{"temperature": 0}, {"top_k": 3}, {"top_p": 0.2}, {"temperature": 3, "seed": 5}] * 10
    mixed = [Row(Prompt(number, ""), [0], Settings(**option)) for number, option in enumerate(options)]
    alone = [choose(scores[at : at + 1].clone(), [row], [])[0] for at, row in enumerate(mixed)]
    assert choose(scores.clone(), mixed, []) == alone
    assert alone[::4] == scores[::4].argmax(dim=1).tolist()


@pytest.mark.parametrize("options", [{"top_p": 1e-9}, {"top_k": 1}, {"temperature": 1e-60}])
def test_extreme_settings_are_greedy(options):
    scores = torch.randn(20, 300, generator=torch.Generator().manual_seed(2))
    assert choose(scores.clone(), rows(20, **options), []) == scores.argmax(dim=1).tolist()


def test_a_row_with_no_finite_score_fails_alone():
    scores = torch.tensor([[math.nan, 0], [-math.inf, -math.inf], [-math.inf, 0]])
    assert choose(scores, rows(3), []) == [FAILED, FAILED, 1]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.lists(st.integers(0, 2), max_size=12), st.integers(1, 4))
def test_the_ban_is_exactly_the_ngrams_that_end_in_a_new_token(prompt, new, n):
    text = prompt + new
    seen = {tuple(text[end - n : end]) for end in range(max(n, len(prompt) + 1), len(text) + 1)}
    row = Row(Prompt(0, ""), prompt, Settings(no_repeat_ngram_size=n), tokens=new)
    assert set(banned_tokens(row, [])) == {token for token in range(3) if tuple([*text, token][-n:]) in seen}
