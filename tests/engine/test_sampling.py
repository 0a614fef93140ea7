import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from lit_ctg import UserError
from lit_ctg.baselines.untrained import Prompting
from lit_ctg.engine.requests import Request
from lit_ctg.engine.sampler import banned_tokens
from lit_ctg.engine.sampling import FAILED, uniform
from lit_ctg.engine.steering import likeliest
from lit_ctg.generation.settings import Settings
from tests import families
from tests.helpers import drawn


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1, 0, 1, 0),
        (1, 0, 0.9, 0),
        (0.6, 0, 0.5, 0),
        (2, 7, 1, 0),
        (1.5, 12, 0.8, 0),
        (1, 99, 0.3, 0),
        (2, 0, 0.9, 0.4),
    ],
)
def test_frequencies_match_the_sorting_filters_of_transformers(temperature, top_k, top_p, min_p):
    logits = torch.randn(1, 23, generator=torch.Generator().manual_seed(0), dtype=torch.float64) - 100
    expected = TopKLogitsWarper(top_k or 23)(None, TemperatureLogitsWarper(float(temperature))(None, logits))
    expected = MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, expected)).softmax(dim=1)[0]
    settings = Settings(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    counts = Counter(drawn(logits.repeat(4000, 1), [settings] * 4000))
    allowed = expected.nonzero()[:, 0].tolist()
    assert set(counts) == set(allowed)
    assert chisquare([counts[token] for token in allowed], expected[allowed] * 4000).pvalue > 0.001


def test_the_random_numbers_are_splitmix64s():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]  # its first, from the seed 1234567
    found = uniform(torch.tensor(1234567), torch.arange(3))
    assert found.tolist() == pytest.approx([number / 2**64 for number in published], abs=2**-23)


def test_each_row_keeps_its_own_settings_and_draws():
    scores = torch.randn(40, 50, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    options = [{"temperature": 0}, {"top_k": 3}, {"top_p": 0.2}, {"temperature": 3, "seed": 5}] * 10
    every = [Settings(**option) for option in options]
    alike = [drawn(scores.clone(), [settings] * 40)[at] for at, settings in enumerate(every)]
    assert drawn(scores.clone(), every) == alike
    assert alike[::4] == scores[::4].argmax(dim=1).tolist()


@pytest.mark.parametrize(
    "options", [{"top_p": 1e-9}, {"top_p": 1e-50}, {"top_k": 1}, {"temperature": 1e-60}, {"min_p": 1}]
)
def test_extreme_settings_are_greedy(options):
    scores = torch.randn(20, 300, generator=torch.Generator().manual_seed(2))
    assert drawn(scores.clone(), [Settings(**options)] * 20) == scores.argmax(dim=1).tolist()


def test_a_huge_temperature_draws_any_allowed_token():
    scores = torch.tensor([[0, 9, -math.inf]]).repeat(50, 1)
    assert set(drawn(scores, [Settings(temperature=1e300)] * 50)) == {0, 1}


def test_a_row_with_no_finite_score_fails_alone():
    scores = torch.tensor([[math.nan, 0], [-math.inf, -math.inf], [-math.inf, 0]])
    assert drawn(scores, [Settings()] * 3) == [FAILED, FAILED, 1]


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.parametrize(("presence", "frequency", "repetition"), [(0, 0, 1.7), (-2, -0.5, None), (0.7, -2, 0.8)])
@torch.no_grad()
def test_penalties_and_biases_are_those_of_transformers_and_openai(models, dtype, presence, frequency, repetition):
    module = Prompting([], models.gpt2).place("cpu", dtype)
    stock = Prompting([], models.gpt2).place("cpu", "float64").backbone.load()
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "repetition_penalty": repetition}
    options |= {"logit_bias": '{"7": 3, "0": -100}', "temperature": 0, "logprobs": 0, "strength": 0}
    rows = [module.rows(text, max_new_tokens=9 + len(text) % 3, **options)[0] for text in ("The film was", "A a a")]
    list(module.write([*rows, *module.rows("No penalty here", max_new_tokens=3, strength=0)]))
    for row in rows:
        for step, (token, logprob, _) in enumerate(row.logprobs):
            ids = torch.tensor([row.prompt_ids + row.tokens[:step]])
            logits = stock(ids).logits[:, -1].index_add(1, torch.tensor([7, 0]), torch.tensor([[3.0, -100]]).double())
            logits = RepetitionPenaltyLogitsProcessor(repetition or 1.0)(ids, logits)[0]
            counts = torch.tensor(row.tokens[:step], dtype=torch.long).bincount(minlength=330)
            expected = (logits - frequency * counts - presence * (counts > 0)).log_softmax(dim=0)
            assert logprob == pytest.approx(expected[token].item(), abs=1e-6 if dtype == "float64" else 0.5)


def test_a_given_repetition_penalty_replaces_the_models_own(tmp_path):
    for name, more in {"alone": {}, "among others": {"suppress_tokens": [329]}}.items():
        module = Prompting([], families.save("qwen3", tmp_path / name, repetition_penalty=0.2, **more))
        own, replaced, off = (
            module.generate("The film", temperature=0, **options)
            for options in ({}, {"repetition_penalty": 1}, {"model_defaults": False})
        )
        assert own != replaced == off
    with pytest.raises(UserError, match="0 to 329"):
        module.generate("The", logit_bias={330: 1})


@given(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.lists(st.integers(0, 2), max_size=12), st.integers(1, 4))
def test_the_ban_is_exactly_the_ngrams_that_end_in_a_new_token(prompt, new, n):
    text = prompt + new
    seen = {tuple(text[end - n : end]) for end in range(max(n, len(prompt) + 1), len(text) + 1)}
    row = Request(None, prompt, Settings(no_repeat_ngram_size=n), tokens=new)
    assert set(banned_tokens(row)) == {token for token in range(3) if tuple([*text, token][-n:]) in seen}


@given(st.integers(1, 9), st.integers(1, 900), st.integers(1, 40))
def test_the_likeliest_tokens_are_those_of_a_sort(rows, size, count):
    logits = torch.randn(rows, size, generator=torch.Generator().manual_seed(size)).round(decimals=1)
    best, tokens = likeliest(logits, count)
    assert best.sort().values.equal(logits.sort().values[:, -count:])
    assert logits.gather(1, tokens).equal(best)
    assert all(len(set(own)) == len(own) for own in tokens.tolist())
