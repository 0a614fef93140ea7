"""The nine properties of CriticControl, and what the fast paths must share with the published procedure."""

import itertools
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

import lit_ctg
from lit_ctg.generation.generator import generate_rows
from lit_ctg.generation.prompts import Prompt
from lit_ctg.methods.critic.decoding import CriticSteering, boosts
from lit_ctg.methods.critic.losses import clipped_value_loss, lambda_returns
from lit_ctg.methods.critic.module import CriticControl
from lit_ctg.methods.critic.rollouts import roll_out
from lit_ctg.methods.critic.settings import CriticSettings
from tests.helpers import VOWELS, cli, drawn, mean_vowels, randomised, scores_along, tiny_recipe
from tools.benchmarks import published_critic

PAPER = CriticSettings(rule="exact", exponent=1, max_boost=None, centre=False, steer_end=True, top_p=1)
PROMPTS = ["T", "The film number 3 was good and the hotel was", "The book was"]
ATTENTIONS = ["gpt2", "llama", "mistral", "gemma2", "bloom"]
numbers = st.floats(-5, 5)


def untrained(backbone, critic="linear", **options):
    return randomised(CriticControl(backbone, critic=critic, width=16, generation=PAPER.replace(**options)))


def returns(values, reward, gamma, lam, padding=0):
    is_step = torch.tensor([[True] * len(values) + [False] * padding])
    padded = torch.tensor([[*values, *[9.0] * padding]], dtype=torch.float64)
    return lambda_returns(padded, padded.new_tensor([reward]), is_step, gamma, lam)[0, : len(values)].tolist()


@given(st.lists(numbers, min_size=1, max_size=8), numbers, st.floats(0.1, 1))
def test_1_the_two_ends_of_lambda(values, reward, gamma):
    assert returns(values, reward, gamma, 1) == pytest.approx([gamma**n * reward for n in reversed(range(len(values)))])
    assert returns(values, reward, gamma, 0) == pytest.approx([*(gamma * value for value in values[1:]), reward])


def test_2_hand_worked_returns():
    # G_2 = R = 2; G_1 = 0.5 (0.5 · 1 + 0.5 · 2) = 0.75; G_0 = 0.5 (0.5 · 0.25 + 0.5 · 0.75) = 0.25
    assert returns([0.5, 0.25, 1], 2, 0.5, 0.5) == [0.25, 0.75, 2]


@given(st.lists(numbers, min_size=1, max_size=8), numbers, st.floats(0.1, 1), st.floats(0, 1), st.integers(0, 3))
def test_2_the_recursion_is_the_double_sum_whatever_the_padding(values, reward, gamma, lam, padding):
    frozen = torch.tensor(values, dtype=torch.float64)
    expected = published_critic.advantages(frozen, reward, gamma, lam) + frozen
    assert returns(values, reward, gamma, lam, padding) == pytest.approx(expected.tolist(), abs=1e-9)


def test_3_the_loss_is_zero_at_the_discounted_reward():
    values, is_step = torch.tensor([[0.5, 1, 2]]), torch.ones(1, 3, dtype=torch.bool)
    targets = lambda_returns(values, torch.tensor([2.0]), is_step, 0.5, 0.95)
    assert clipped_value_loss(values, values, targets, is_step, 0.2) == 0


def test_clipping_stops_the_gradient_of_a_value_that_has_moved_far_towards_its_target():
    # Old 0, target 1. V = 0.9 clips to 0.2: max(0.01, 0.64). V = -0.5 clips to -0.2: max(2.25, 1.44).
    values = torch.tensor([[0.9, -0.5, 7]], requires_grad=True)
    loss = clipped_value_loss(values, torch.zeros(1, 3), torch.ones(1, 3), torch.tensor([[True, True, False]]), 0.2)
    loss.backward()
    assert loss.item() == pytest.approx(0.05 * (0.64 + 2.25) / 2)
    assert values.grad[0].tolist() == pytest.approx([0, 0.05 * -1.5, 0])


def test_3_training_changes_no_backbone_weight_and_runs_no_backbone_pass(models, reviews, tmp_path, monkeypatch):
    seen, original = [], CriticControl.training_step

    def watched(self, batch, batch_idx):
        hook = self.backbone.model.base_model.register_forward_hook(lambda *_: pytest.fail("the backbone ran"))
        seen.append(self.backbone)
        loss = original(self, batch, batch_idx)
        hook.remove()
        return loss

    monkeypatch.setattr(CriticControl, "training_step", watched)
    cli("fit", *tiny_recipe("critic/sentiment", models, reviews, tmp_path, **{"trainer.precision": "64-true"}))
    torch.testing.assert_close(seen[-1].model.state_dict(), seen[-1].load().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("critic", ["linear", "memory"])
@pytest.mark.parametrize("strength", [0, 1])
def test_4_stored_states_are_those_of_a_full_pass(models, critic, strength):
    module = untrained(models.gpt2, critic, max_new_tokens=9, stop=["e", "a"], num_samples=3, strength=strength)
    rows, window = module.rows(PROMPTS), module.view.prompt_window
    stored = roll_out(rows, module.steering(rows[0].settings), module.view)
    assert len({len(row.tokens) for row in rows}) > 1
    assert len(rows[0].prompt_ids) == 1
    for row, states, is_real, tokens in zip(rows, *stored[:3], strict=True):
        layers = module.backbone.load()(
            torch.tensor([row.prompt_ids + row.tokens]), output_hidden_states=True
        ).hidden_states
        full = torch.cat([layers[layer][0] for layer in module.view.layers], dim=1)
        torch.testing.assert_close(states[is_real], full[max(0, len(row.prompt_ids) - window) : -1])
        assert tokens[is_real[window - 1 :]].tolist() == row.tokens


@pytest.mark.parametrize("change", [{"strength": 0}, {"exponent": 0}, {"candidates": 0}, "constant critic"])
def test_5_no_control_is_the_backbones_own_text(models, change):
    module = untrained(models.gpt2, exponent=5)
    plain = module.backbone.rows([Prompt(at, text) for at, text in enumerate(PROMPTS)], module.generation)
    generate_rows(plain)
    assert [result.text for result in module.generate(PROMPTS)] != [row.text for row in plain]
    if change == "constant critic":
        torch.nn.init.zeros_(module.critic.head.weight)
    results = module.generate(PROMPTS, **change if isinstance(change, dict) else {})
    assert [result.text for result in results] == [row.text for row in plain]


def test_6_hand_worked_weights_and_their_frequencies():
    # q = (0.5 · 0.25 / 0.5, 0.3 · 0.75 / 0.5, 0.2) = (0.25, 0.45, 0.2), which sums to 0.9
    scores = torch.tensor([[0.5, 0.3, 0.2]]).log()
    scores[:, :2] += boosts(torch.zeros(1), torch.tensor([[0.25, 0.75]]).logit(), scores[:, :2], PAPER)
    assert scores.softmax(dim=1)[0].tolist() == pytest.approx([5 / 18, 1 / 2, 2 / 9])
    counts = Counter(drawn(scores.repeat(3600, 1), [PAPER] * 3600))
    assert chisquare([counts[token] for token in range(3)], [1000, 1800, 800]).pvalue > 0.001


def test_7_a_perfect_critic_samples_from_the_posterior():
    random = torch.Generator().manual_seed(0)
    joint = torch.rand(3, 3, 3, generator=random, dtype=torch.float64)  # P(x), over texts of three tokens
    joint /= joint.sum()
    with_attribute = joint * torch.rand(3, 3, 3, generator=random, dtype=torch.float64)  # P(x, a)

    def chance(prefix):
        return with_attribute[prefix].sum() / joint[prefix].sum()

    for text in itertools.product(range(3), repeat=3):
        probability = 1.0
        for prefix in (text[:0], text[:1], text[:2]):
            log_p = (joint[prefix].reshape(3, -1).sum(dim=1) / joint[prefix].sum()).log()[None]
            ahead = torch.stack([chance((*prefix, token)) for token in range(3)]).logit()[None]
            q = (log_p + boosts(chance(prefix).logit()[None], ahead, log_p, PAPER)).exp()[0]
            assert q.sum().item() == pytest.approx(1)
            probability *= q[text[len(prefix)]].item()
        assert probability == pytest.approx((with_attribute[text] / with_attribute.sum()).item())


@pytest.mark.parametrize("name", ATTENTIONS)
@torch.no_grad()
def test_8_the_cached_rule_matches_eleven_passes_at_every_step(models, name):
    module = untrained(getattr(models, name), exponent=3)
    stock, rows = module.backbone.load(), module.rows(PROMPTS, batch_size=2)

    def pick(at, step, scores):  # at times, a token from the tail wins
        return 1 + scores[1:].argsort(descending=True)[-1 if step % 3 == 1 else step]

    for row, scores in zip(rows, scores_along(module, rows, pick, [5, 9, 9]), strict=True):
        texts = [row.prompt_ids + row.tokens[:step] for step in range(len(scores))]
        expected = [published_critic.next_log_probabilities(stock, module.critic.head, ids, 10, 3) for ids in texts]
        torch.testing.assert_close(scores.log_softmax(dim=1), torch.stack(expected), atol=1e-4, rtol=0)


def test_8_greedy_text_is_the_published_loops(models):
    module = untrained(models.gpt2, temperature=0, no_repeat_ngram_size=4, min_new_tokens=25, exponent=4)
    rows, stock = module.rows(PROMPTS), module.backbone.load()
    list(module.write(rows))
    for row in rows:
        assert row.tokens == published_critic.decode_greedily(stock, module.critic.head, row.prompt_ids, 25, exponent=4)


@torch.no_grad()
def test_8_permuting_the_candidates_only_permutes_their_states(models):
    module, order, states = untrained(models.llama), torch.randperm(40), []
    steering, rows = CriticSteering(module.view), module.rows(PROMPTS, max_new_tokens=1)

    def apply(logits, step):
        states.extend(step.look_ahead(candidates.repeat(3, 1)) for candidates in (10 + torch.arange(40), 10 + order))
        return logits

    steering.apply = apply
    roll_out(rows, steering, module.view)
    torch.testing.assert_close(states[0][:, order], states[1])


@pytest.mark.parametrize("settings", [PAPER, CriticSettings()])
def test_9_extreme_values_give_finite_weights(settings):
    value, ahead = torch.tensor([1000.0, -1000]), torch.tensor([[1000.0, -1000]] * 2)
    assert boosts(value, ahead, torch.zeros(2, 2), settings).isfinite().all()


def test_9_no_4_gram_comes_twice_under_the_ban(models):
    def repeats(size):
        module = untrained(models.gpt2, temperature=0, max_new_tokens=70, min_new_tokens=70, no_repeat_ngram_size=size)
        texts = [row.prompt_ids[-3:] + row.tokens for row in module.write(module.rows(PROMPTS))]
        return sum(len(ids) - 3 - len({tuple(ids[at : at + 4]) for at in range(len(ids) - 3)}) for ids in texts)

    assert repeats(0) > 0
    assert repeats(4) == 0


@pytest.mark.parametrize("rule", ["fast", "exact"])
@torch.no_grad()
def test_decoding_sees_the_values_that_training_does(models, rule, monkeypatch):
    module = untrained(models.gpt2, "memory", rule=rule, candidates=330, max_new_tokens=5, min_new_tokens=5)
    rows, seen = module.rows(PROMPTS[1:2]), []
    monkeypatch.setattr("lit_ctg.methods.critic.decoding.boosts", lambda *args: seen.append(args[:3]) or 0 * args[1])
    stored = roll_out(rows, module.steering(module.generation), module.view)
    reading = module.critic(stored.states, stored.is_real)
    values = stored.steps(reading.value)[0]
    torch.testing.assert_close(torch.cat([value for value, _, _ in seen]), values)
    predicted = values + (stored.steps(reading.query) * module.keys(stored.tokens, module.backbone)).sum(dim=-1)[0]
    for step, (_, ahead, _) in enumerate(seen[:-1]):
        assert (ahead - (predicted[step] if rule == "fast" else values[step + 1])).abs().min() < 1e-9


@pytest.mark.parametrize("rule", ["fast", "exact"])
def test_a_steered_text_is_the_same_alone_or_in_a_mixed_batch(checkpoint, rule):
    controller = lit_ctg.load(checkpoint, dtype="float64")
    options = {"rule": rule, "strength": [0, 30], "num_samples": 2, "stop": ["e", "a"], "max_new_tokens": 15}
    together = controller.generate([*PROMPTS, ""], **options)
    assert together == controller.generate([*PROMPTS, ""], batch_size=1, **options)
    assert together[::2] == controller.generate([*PROMPTS, ""], **options | {"strength": 0})
    assert [result.text for result in together[::2]] != [result.text for result in together[1::2]]


def test_fast_runs_the_backbone_once_a_token(checkpoint):
    controller, positions = lit_ctg.load(checkpoint), []
    controller.backbone.model.base_model.register_forward_hook(
        lambda _, __, output: positions.append(output[0].shape[1])
    )
    controller.generate("T", max_new_tokens=7, min_new_tokens=7)
    assert positions == [1] * 7


def test_training_raises_the_reward_under_both_rules(models, reviews, tmp_path):
    larger = {"data.prompts": 600, "data.shard_size": 300, "data.batch_size": 32, "trainer.max_epochs": 6}
    cli(
        "fit",
        *tiny_recipe(
            "critic/sentiment", models, reviews, tmp_path, **larger, **VOWELS, **{"model.fitting.learning_rate": 0.01}
        ),
    )
    controller = lit_ctg.load(tmp_path / "checkpoints" / "last.ckpt")

    def mean(**options):
        return mean_vowels(controller.generate(PROMPTS, num_samples=60, **options))

    assert mean(strength=-1) < mean(strength=0) < mean(rule="exact", candidates=60)
    assert mean() > 1.5 * mean(strength=0)
