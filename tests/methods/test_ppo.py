import csv
import math

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import lit_ctg
from lit_ctg.generation.prompts import as_prompts
from lit_ctg.generation.settings import Settings
from lit_ctg.methods.critic.losses import lambda_returns
from lit_ctg.methods.critic.ppo.losses import clipped_policy_loss, kl_weight_factor, quantile_of
from lit_ctg.methods.critic.ppo.module import PPO
from lit_ctg.methods.critic.ppo.options import PPOTraining
from lit_ctg.methods.critic.ppo.rollouts import token_log_probabilities
from tests.helpers import VOWELS, cli, mean_vowels, randomised, refusal, rows_of, tiny_recipe, weights

PROMPTS = ["T", "The film number 3 was good and the hotel was", "The book was"]


def test_the_clipped_loss_by_hand():
    # r·A against clip(r)·A: (1.5, 1.2), (0.5, 0.8), (-1.5, -1.2), (-0.5, -0.8). The lesser ones sum to -0.6.
    log_ratios = torch.tensor([[1.5, 0.5, 1.5, 0.5, math.inf]]).log().requires_grad_()
    loss = clipped_policy_loss(log_ratios, torch.tensor([[1.0, 1, -1, -1, 9]]), torch.arange(5)[None] < 4, 0.2)
    assert loss.item() == pytest.approx(0.6 / 4)
    assert torch.autograd.grad(loss, log_ratios)[0][0].tolist() == pytest.approx([0, -0.5 / 4, 1.5 / 4, 0, 0])


def test_the_kl_price_and_ranks_by_hand():
    factors = [kl_weight_factor(kl, 6, 100, 1000) for kl in (0, 6, 6.6, 600)]
    assert factors == pytest.approx([math.exp(change / 10) for change in (-0.2, 0, 0.1, 0.2)])
    assert quantile_of(torch.tensor([-1.0, 0, 0.5, 9]), torch.tensor([0.0, 0, 0, 1])).tolist() == [0, 3 / 8, 3 / 4, 1]


@given(
    st.lists(st.tuples(st.floats(-3, 3), st.floats(-3, 3)), min_size=1, max_size=6), st.floats(0.1, 1), st.floats(0, 1)
)
def test_returns_with_a_penalty_at_each_step_are_the_double_sum(steps, gamma, lam):
    values, penalties = torch.tensor([*steps, (7, 0)], dtype=torch.float64).T
    count = len(steps)
    found = lambda_returns(
        values[None], values.new_tensor([2]), torch.arange(count + 1)[None] < count, gamma, lam, penalties[None]
    )
    deltas = [penalties[t] + (gamma * values[t + 1] if t + 1 < count else 2) - values[t] for t in range(count)]
    expected = [values[t] + sum((gamma * lam) ** k * deltas[t + k] for k in range(count - t)) for t in range(count)]
    assert found[0].tolist() == pytest.approx([*map(float, expected), 0], abs=1e-9)


def rolled_out(module):
    module.backbone.end_ids = module.tuned.end_ids = frozenset(range(0, 330, 6))  # texts end at different steps
    rows, rolled = module.roll_out(as_prompts(PROMPTS * 30), seed=0)  # more than one batch
    assert {1, 6} < {len(row.tokens) for row in rows}
    return rows, rolled


def module_of(backbone, rank):
    return PPO(backbone, lora_rank=rank, fitting=PPOTraining(temperature=1.7), generation=Settings(max_new_tokens=6))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rank", [0, 4])
def test_kl_starts_at_exactly_zero(models, rank, dtype):
    assert not rolled_out(module_of(models.gpt2, rank).place("cpu", dtype))[1].log_ratios.any()


@pytest.mark.parametrize(("name", "rank"), [("gpt2", 0), ("gpt2", 4), ("llama", 4), ("gemma2", 4)])
@torch.no_grad()
def test_rollouts_are_scored_by_what_drew_them_and_masked_after_their_end(models, name, rank, tmp_path):
    module = randomised(module_of(getattr(models, name), rank), std=0.1)
    rows, rolled = rolled_out(module)
    module.export(tmp_path)
    tuned, plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).double(), module.backbone.load()

    def scored(model, row):
        logits = model(torch.tensor([row.prompt_ids + row.tokens])).logits[0, len(row.prompt_ids) - 1 : -1]
        found = (logits / 1.7).log_softmax(dim=1)[range(len(row.tokens)), row.tokens]
        return torch.nn.functional.pad(found, (0, 6 - len(found)))

    expected, before = (torch.stack([scored(model, row) for row in rows[::7]]) for model in (tuned, plain))
    close = {"atol": 1e-4, "rtol": 0}
    torch.testing.assert_close(rolled.log_probabilities[::7], expected, **close)
    torch.testing.assert_close(rolled.log_ratios[::7], expected - before, **close)
    torch.testing.assert_close(token_log_probabilities(module.policy, module.backbone, rows)[::7], expected, **close)
    assert rolled.steps(rolled.is_real).sum(dim=1).tolist() == [len(row.tokens) for row in rows]


@pytest.mark.parametrize("rank", [0, 4])
def test_training_raises_the_reward_and_logs_its_cost(models, reviews, tmp_path, rank):
    larger = {"data.prompts": 320, "data.batch_size": 32, "model.lora_rank": rank, "model.fitting.learning_rate": 0.01}
    cli(
        "fit",
        *tiny_recipe("critic/ppo", models, reviews, tmp_path, **VOWELS, **larger, **{"model.fitting.kl_target": 0.5}),
    )
    controller = lit_ctg.load(tmp_path / "checkpoints/last.ckpt")
    plain, half, tuned = (mean_vowels(controller.generate(PROMPTS, num_samples=60, strength=s)) for s in (0, 0.5, 1))
    assert plain < half < tuned
    assert tuned > 1.5 * plain
    with (tmp_path / "logs/train/version_0/metrics.csv").open() as file:
        logged = [row for row in csv.DictReader(file) if row["train/kl"]]
    kl, price = ([float(row[f"train/{name}"]) for row in logged] for name in ("kl", "kl_weight"))
    assert kl[0] == 0 < 0.5 < kl[-2]
    assert price[1] < price[0]
    assert price[-1] > price[-2]
    assert 0 < float(logged[-1]["train/dist_2"]) <= 1
    assert len(rows_of(next(tmp_path.glob("logs/train/version_0/samples/*.jsonl")))) == 3  # the validation split
    assert not any("wte" in name or "lm_head" in name or "base_layer" in name for name in weights(tmp_path))


def test_the_best_checkpoint_pays_for_its_kl(models):
    def loss(std):
        module = randomised(module_of(models.gpt2, 4), std=std)
        module.scorer = lambda results: torch.ones(len(results))
        module.ladder.zero_()
        return module.held_out_loss(as_prompts(PROMPTS * 5))[0].item()

    assert loss(0) == pytest.approx(-1)
    assert loss(0.3) > -0.95


def test_the_export_is_stock_and_a_critic_runs_on_it(trained, models, reviews, tmp_path):
    checkpoint = trained("critic/ppo")
    cli("export", "--ckpt_path", checkpoint, "--output", tmp_path / "model")
    saved = checkpoint.parents[1] / "model/model.safetensors"
    assert (tmp_path / "model/model.safetensors").read_bytes() == saved.read_bytes()
    assert "in use" in refusal("export", "--ckpt_path", checkpoint, "--output", tmp_path / "model")
    assert lit_ctg.load(tmp_path / "model").generate("The") == lit_ctg.load(checkpoint).generate("The")

    on_top = {"model.backbone": tmp_path / "model"}
    cli("fit", *tiny_recipe("critic/after-ppo", models, reviews, tmp_path / "run", **on_top))
    critic, ppo = lit_ctg.load(tmp_path / "run/checkpoints/last.ckpt"), lit_ctg.load(checkpoint)
    texts = [
        [result.text for result in results]
        for results in (
            ppo.generate(PROMPTS, num_samples=9),
            *(critic.generate(PROMPTS, num_samples=9, strength=s) for s in (0, 50)),
        )
    ]
    assert texts[0] == texts[1] != texts[2]
