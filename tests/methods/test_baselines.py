"""Each baseline's cached, batched rule against the same rule written plainly, one uncached text at a time."""

import math
import shutil

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import DynamicCache, TopPLogitsWarper

import lit_ctg
from lit_ctg.baselines.untrained import BestOfN, Prompting, WeightedDecoding
from lit_ctg.generation.generator import generate_rows
from lit_ctg.generation.settings import Settings
from lit_ctg.scoring.classifier import Classifier
from lit_ctg.scoring.rewards import Reward
from lit_ctg.training.controller import Controller
from tests.helpers import cli, refusal, rows_of, scores_along, tiny_recipe

PROMPTS = ["T", "The film number 3 was good and", "", "The book was"]
TRAINED = ["fudge", "dexperts", "class-conditional", "gedi", "pplm"]


@pytest.fixture
def load(trained):
    return lambda name: Controller.load_from_checkpoint(trained(f"baselines/{name}")).place("cpu", "float64")


def next_logits(model, ids):
    return model(torch.tensor([ids])).logits[0, -1]


@torch.no_grad()
def assert_rule(module, expected, steps=4, **options):
    """`expected` gives the next token's log-weights for a whole text. A row leaves on the way, and another joins."""
    rows = module.rows(PROMPTS, batch_size=3, **options)
    prompts = [list(row.prompt_ids) for row in rows]
    found = scores_along(
        module, rows, lambda _, __, scores: scores[1:].argmax() + 1, [steps, min(steps, 2), steps, steps]
    )
    for row, prompt, scores in zip(rows, prompts, found, strict=True):
        wanted = torch.stack([expected(prompt + row.tokens[:step]) for step in range(len(scores))])
        torch.testing.assert_close(scores.softmax(dim=1), wanted.softmax(dim=1), atol=1e-6, rtol=1e-4)


def test_weighted_decoding(models):
    module = WeightedDecoding(["was", "unheard-of"], models.gpt2).place("cpu", "float64")
    (was,) = module.backbone.tokenizer.encode(" was")
    stock = module.backbone.load()
    assert_rule(module, lambda ids: next_logits(stock, ids) + 6 * (torch.arange(330) == was), strength=1.5)


def test_dexperts(load):
    module = load("dexperts")
    stock = module.backbone.load()

    def expected(ids):
        nucleus = TopPLogitsWarper(0.9)(None, next_logits(stock, ids)[None])[0]
        return nucleus + 3.2 * (next_logits(module.expert, ids) - next_logits(module.anti_expert, ids))

    assert_rule(module, expected, strength_unit=3.2)


def test_fudge(load):
    module = load("fudge")
    stock = module.backbone.load()

    def expected(ids):
        logits, candidates = next_logits(stock, ids).topk(200)
        log_odds = module(torch.tensor([[*ids, token] for token in candidates.tolist()]))[:, -1]
        return logits.new_full((330,), -math.inf).index_put((candidates,), logits + 7 * logsigmoid(log_odds))

    assert_rule(module, expected, strength_unit=7)


def coded(code, ids):
    return code + (ids[1:] if ids[0] == 0 else ids)


def test_the_class_conditional_model_writes_after_its_code(load):
    module = load("class-conditional")
    assert_rule(module, lambda ids: next_logits(module.model, coded(module.codes[0], ids)))


def test_gedi(load):
    module = load("gedi")
    stock = module.backbone.load()

    def mean_likelihoods(code, ids):
        text = coded(code, ids)
        log_p = module.model(torch.tensor([text])).logits[0].log_softmax(dim=1)
        so_far = sum(log_p[at - 1, text[at]] for at in range(len(code), len(text)))
        return (so_far + log_p[-1]) / (len(text) - len(code) + 1)

    def expected(ids):
        q = torch.stack([mean_likelihoods(code, ids) for code in module.codes]).softmax(dim=0)[0]
        weights, total = (next_logits(stock, ids) + 30 * q.log()).softmax(dim=0), 0
        for token in q.argsort().tolist():
            total += weights[token].item()
            if total < 0.8 and q[token] < 0.8:
                weights[token] = 0
        return weights.log()

    assert_rule(module, expected, strength_unit=30)


def test_pplms_first_token(load):
    module = load("pplm")
    model, module.iterations = module.backbone.load().requires_grad_(False), 2

    def cache_of(layers):
        return DynamicCache([(layer[0], layer[1]) for layer in layers])

    @torch.enable_grad()
    def expected(ids):
        text = torch.tensor([ids])
        whole = model(text, use_cache=True, output_hidden_states=True)
        plain = whole.logits[0, -1].log_softmax(dim=0)
        if len(ids) == 1:  # there is no past to move
            return plain
        layers = [torch.stack([layer.keys, layer.values]) for layer in whole.cache.layers]
        past = [layer[..., :-1, :].clone() for layer in layers]
        for _ in range(2):
            past = [layer.detach().requires_grad_() for layer in past]
            now = model(text[:, -1:], cache=cache_of(past), output_hidden_states=True)
            p = now.logits[0, -1].softmax(dim=0)
            ahead = model.transformer(
                inputs_embeds=(p @ model.transformer.wte.weight)[None, None], cache=cache_of(layers)
            )
            states = torch.cat([whole.hidden_states[-1][0, :-1], now.hidden_states[-1][0], ahead.last_hidden_state[0]])
            loss = -logsigmoid(module.head(states.mean(dim=0))) + 0.01 * (p * (p.log() - plain)).sum()
            past = [x - 0.5 * g / g.norm() for x, g in zip(past, torch.autograd.grad(loss, past), strict=True)]
        return 0.95 * model(text[:, -1:], cache=cache_of(past)).logits[0, -1].log_softmax(dim=0) + 0.05 * plain

    assert_rule(module, expected, steps=1, strength_unit=0.5)


@pytest.mark.parametrize("name", TRAINED)
def test_a_text_is_the_same_alone_or_in_a_batch_and_strength_0_is_plain(load, name, models):
    module = load(name)
    options = {"strength": [0, 20], "max_new_tokens": 8, "stop": ["e", "a"], "num_samples": 2}
    together = module.generate(PROMPTS, **options)
    assert together == module.generate(PROMPTS, batch_size=1, **options)
    assert together[::2] == Prompting([], models.gpt2).place("cpu", "float64").generate(
        PROMPTS, **options | {"strength": 0}
    )
    assert [result.text for result in together[::2]] != [result.text for result in together[1::2]]


@pytest.mark.parametrize("name", ["fudge", "dexperts", "gedi"])
@pytest.mark.parametrize(("label", "wanted", "other"), [("positive", " fine", " poor"), ("NEGATIVE", " poor", " fine")])
@torch.no_grad()
def test_training_learns_the_label(name, label, wanted, other, models, reviews, tmp_path):
    longer = {
        "trainer.max_epochs": 25,
        "trainer.limit_val_batches": 0,
        "model.learning_rate": 0.01,
        "model.label": label,
    }
    cli("fit", *tiny_recipe(f"baselines/{name}", models, reviews, tmp_path, **longer, **{"data.max_tokens": 24}))
    module = Controller.load_from_checkpoint(tmp_path)
    rows = module.rows("The film number 7 was", strength_unit=3)
    ids = [module.backbone.tokenizer.encode(word)[0] for word in (wanted, other)]
    if name == "fudge":  # a random backbone seldom offers these words, so ask the classifier itself
        odds = module(torch.tensor([[*rows[0].prompt_ids, token] for token in ids]))[:, -1]
    else:
        followers = module.steering(rows[0].settings).followers
        first, second = (next_logits(model.model, prompt(rows[0].prompt_ids)) for model, prompt in followers)
        odds = (first - second)[ids]
    assert odds[0] > odds[1] + 1


def test_best_of_n_keeps_the_highest_reward_and_best_of_1_is_plain(models):
    module = BestOfN(models.gpt2, Reward(classifier=models.sentiment), Settings(max_new_tokens=6)).place(
        "cpu", "float64"
    )
    plain, one, three, nine = (module.generate(PROMPTS, strength=n) for n in (0, 1, 3, 9))
    assert [result.text for result in one] == [result.text for result in plain]
    judge = Classifier(models.sentiment)
    for at, prompt in enumerate(PROMPTS):
        (row,) = module.rows([{"id": at, "prompt": prompt}])
        generate_rows(drafts := [row.draft(draw=draw) for draw in range(9)])
        rewards = judge.log_odds([prompt + draft.text for draft in drafts], "positive")
        assert len({draft.text for draft in drafts}) == 9
        assert (three[at].text, nine[at].text) == (drafts[rewards[:3].argmax()].text, drafts[rewards.argmax()].text)


def test_prompting_hides_its_cues(models, tmp_path):
    module = Prompting(["Good.", "Fine."], models.llama)
    read = [module.backbone.tokenizer.decode(row.prompt_ids) for row in module.rows("The", strength=[0, 3])]
    assert read == ["<s> The", "<s> Good. Fine. Good. The"]
    (row,) = module.rows([[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]])
    assert module.backbone.tokenizer.decode(row.prompt_ids).startswith("<system>Be brief. Good.\n<user>hi")
    args = [
        "--config",
        "baselines/prompting",
        "--backbone",
        models.t5,
        "--prompt",
        "The",
        "--output",
        tmp_path / "a.jsonl",
    ]
    cli("generate", *args)
    assert [(row["prompt"], "wonderful" in row["text"]) for row in rows_of(tmp_path / "a.jsonl")] == [("The", False)]


def test_what_a_baseline_cannot_do_is_refused(models, reviews, tmp_path):
    args = tiny_recipe("baselines/dexperts", models, reviews, tmp_path)
    assert "different vocabularies" in refusal("fit", *args, "--model.guide", models.llama)
    assert "The labels are: " in refusal("fit", *args, "--model.label", "happy")
    assert "must be trained" in refusal(
        "generate", "--config", "baselines/fudge", "--backbone", models.gpt2, "--prompt=a"
    )
    assert "needs no training" in refusal("fit", "--config", "baselines/weighted", "--model.backbone", models.gpt2)


def test_a_baseline_follows_its_moved_backbone(trained, models, tmp_path):
    moved, checkpoint = shutil.copytree(models.gpt2, tmp_path / "moved"), trained("baselines/dexperts")
    assert lit_ctg.load(checkpoint, backbone=str(moved)).generate("The") == lit_ctg.load(checkpoint).generate("The")
