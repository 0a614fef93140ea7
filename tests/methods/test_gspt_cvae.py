"""Tests 1 to 10 are the properties that the method must have."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal
from torch.distributions import kl_divergence as reference_kl
from transformers import AutoModelForCausalLM

import lit_ctg
from lit_ctg.baselines.fine_tuned import FineTuned, PseudoAttention
from lit_ctg.data.pairs import Pair, PairData, cut
from lit_ctg.methods.gspt_cvae.graph import build_graph, calibrate
from lit_ctg.methods.gspt_cvae.losses import Gaussian, cyclic_beta, importance_nats, kl_divergence
from lit_ctg.methods.gspt_cvae.module import GSPTCVAE
from lit_ctg.methods.gspt_cvae.networks import normalised
from lit_ctg.methods.gspt_cvae.options import LatentNetwork
from lit_ctg.models.conditioning import Conditioning
from lit_ctg.training.pair_writer import Tuning
from tests.helpers import cli, logged, randomised, refusal, rows_of, scores_along, tiny_recipe, weights, write_rows
from tools.benchmarks import published_gspt

PAIRS = [Pair([5, 6, 7], [8, 9, 10, 11, 12], True, 0), Pair([20], [21, 22], True, 1), Pair([], [30] * 9, False, 2)]
TEXTS = ["The film was good", "A", "The hotel number 7 was"]


def build(backbone, **network):
    return randomised(GSPTCVAE(backbone, LatentNetwork(**{"size": 6, "width": 12, "threshold": 0.0} | network)))


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def module(request, models):
    return build(getattr(models, request.param))


@pytest.fixture(scope="module")
def gpt2(models):
    return build(models.gpt2, word_bias=False)


def dense(edges, values, count):
    return torch.zeros(count, count, dtype=values.dtype).index_put((edges[0], edges[1]), values)


def test_1_the_worked_example():
    angles = torch.tensor([0, 0, 60, 120, 180, 180.0], dtype=torch.float64).deg2rad()
    features = torch.stack([angles.cos(), angles.sin()], dim=1)
    graph = build_graph(features, [6], 0.4, 16)
    assert published_gspt.adjacency(features, 0.4, 16)[1] == [3, 4, 3, 2, 3]
    assert graph.widths.tolist() == [3, 4, 3, 2, 2, 1]  # the last windows are cut by the text's end
    matrix = dense(graph.edges, graph.weights, 6)
    edges = {(i, j): round(float(matrix[i, j]), 9) for i, j in matrix.triu().nonzero().tolist()}
    assert edges == {(0, 1): 1, (0, 2): 0.5, (1, 2): 0.5, (2, 3): 0.5, (3, 4): 0.5, (4, 5): 1}
    assert (matrix.sum(dim=1) + 1).tolist() == pytest.approx([2.5, 2.5, 2.5, 2, 2.5, 2])
    assert dense(*normalised(graph), 6)[0].tolist() == pytest.approx([0.4, 0.4, 0.2, 0, 0, 0])
    assert dense(*normalised(build_graph(features[:1], [1], 0.4, 16)), 1).tolist() == [[1]]


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=3), st.floats(-0.2, 0.9), st.integers(3, 16), st.integers(0, 99)
)
def test_2_the_graph_is_the_window_loops_and_ignores_scale(lengths, threshold, widest, seed):
    torch.manual_seed(seed)
    features = torch.randn(sum(lengths), 4, dtype=torch.float64) + 0.5
    graph = build_graph(features * (torch.rand(len(features), 1) + 0.1), lengths, threshold, widest)
    matrix = dense(graph.edges, graph.weights, len(features))
    blocks = [published_gspt.adjacency(text, threshold, widest)[0] for text in features.split(lengths)]
    torch.testing.assert_close(matrix, torch.block_diag(*blocks))
    assert matrix.equal(matrix.T)
    assert matrix.min() >= 0
    assert build_graph(features, [len(features)], 1.1, widest).widths[1:-1].eq(2).all()


def test_calibration_finds_the_mean_width():
    features = torch.randn(3000, 8, generator=torch.Generator().manual_seed(0)) + 0.6
    for width in (3, 8):
        threshold = calibrate(features, [300] * 10, width, 16)
        assert build_graph(features, [300] * 10, threshold, 16).widths.float().mean() == pytest.approx(width, rel=0.1)


def test_3_the_sparse_encoder_is_the_dense_one_in_values_and_gradients(gpt2):
    latent, texts = gpt2.latent, [list(range(5, 45)), [7], [9, 3, 9, 9]]
    ours = latent.encode(gpt2.table, texts)
    theirs = torch.stack(
        [published_gspt.encode(latent.encoder, gpt2.table[ids] / latent.scale, 0, 16) for ids in texts]
    )
    torch.testing.assert_close(ours, theirs)
    parameters = list(latent.encoder.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(found.sin().sum(), parameters) for found in (ours, theirs)))
    graph = build_graph(gpt2.table[texts[0]], [40], 0, 16)
    roots = (dense(graph.edges, graph.weights, 40).sum(dim=1) + 1).sqrt()
    torch.testing.assert_close(dense(*normalised(graph), 40) @ roots, roots)


@pytest.mark.parametrize("network", [{}, {"encoder": "tokens"}, {"encoder": "transformer"}, {"merge": "last"}])
def test_4_nothing_of_the_text_reaches_the_prior(models, network):
    module = build(models.gpt2, **network)
    posterior, prior = module.distributions(PAIRS)
    other_posterior, other_prior = module.distributions([pair._replace(text=[40, 41, 42, 43][::-1]) for pair in PAIRS])
    torch.testing.assert_close(prior, other_prior, rtol=0, atol=0)
    assert (posterior.mean != other_posterior.mean).any()
    first, second = (module.generate([{"prompt": "The film", "text": text}], max_new_tokens=8) for text in TEXTS[:2])
    assert first[0].text == second[0].text


@pytest.mark.parametrize("network", [{}, {"encoder": "transformer"}, {"merge": "last", "slot": False}])
def test_5_padding_and_neighbours_change_nothing(models, network):
    module = build(models.gpt2, **network)
    together = module.likelihoods(PAIRS, samples=3)
    for pair, found in zip(PAIRS, together, strict=True):
        (alone,) = module.likelihoods([pair], samples=3)
        for name in ("nats", "prior_nats", "importance_nats", "kl"):
            assert alone[name] == pytest.approx(found[name])
    rows = [{"prompt": text, "control": control} for text, control in zip(TEXTS, [None, "So dull.", None], strict=True)]
    one, many = (module.generate(rows, max_new_tokens=12, num_samples=2, stop="e", batch_size=size) for size in (1, 8))
    assert one == many
    owners = torch.tensor([0, 0, 0, 1, 2, 2])
    shares = module.latent.encoder.merge(lambda _: torch.arange(6.0), owners).float()
    torch.testing.assert_close(torch.zeros(3).index_add(0, owners, shares), torch.ones(3))


def by_hand(module, ids, z):
    """GPT-2, with a key and a value put before each layer's own."""
    body, conditioning = module.model.transformer, module.bridge(z)
    states = body.wte(ids) + body.wpe(torch.arange(len(ids))) + conditioning.added
    sees = torch.ones(len(ids), len(ids) + 1).tril(1).bool()
    for block, slot in zip(body.h, conditioning.slots[0, 0], strict=True):
        query, *own = (
            part.view(len(ids), 4, -1).transpose(0, 1) for part in block.attn.c_attn(block.ln_1(states)).chunk(3, 1)
        )
        keys, values = (torch.cat([first[:, None], rest], dim=1) for first, rest in zip(slot, own, strict=True))
        shares = (query @ keys.mT / math.sqrt(query.shape[2])).masked_fill(~sees, -math.inf).softmax(dim=2)
        states = states + block.attn.c_proj((shares @ values).transpose(0, 1).flatten(1))
        states = states + block.mlp(block.ln_2(states))
    return module.model.lm_head(body.ln_f(states))


def test_6_the_cache_prefix_is_attention_to_one_more_key_and_value(gpt2):
    z, pair = torch.randn(1, 6, dtype=torch.float64, requires_grad=True), PAIRS[0]
    ours = gpt2.under(gpt2.model, [pair], z, whole=True).logits
    theirs = by_hand(gpt2, torch.tensor([0, *pair.prompt, 0, *pair.text]), z)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(found.sin().sum(), z) for found in (ours, theirs)))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_7_with_no_latent_the_decoder_is_the_stock_model(models, name):
    module = GSPTCVAE(getattr(models, name)).eval().place("cpu", "float64")
    stock, pair = AutoModelForCausalLM.from_pretrained(getattr(models, name), dtype=torch.float64), PAIRS[0]
    expected = stock(torch.tensor([[*module.opening(pair.prompt), *pair.text]])).logits[0].log_softmax(dim=1)
    zero = Conditioning(*map(torch.zeros_like, module.bridge(torch.zeros(1, 32, dtype=torch.float64))))

    def found(conditioning):
        return module.score(module.model, [pair], conditioning, whole=True).logits.log_softmax(dim=1)

    torch.testing.assert_close(found(zero), expected, atol=1e-5, rtol=0)  # the head was centred in float32
    assert (found(zero._replace(has_slot=~zero.has_slot)) - expected).abs().max() > 0.01


def assert_steps_match(module, rows, teach):
    tokens = [[8, 9, 10], [20, 21], [5, 5, 5]]
    pairs = [Pair(ids, text) for ids, text in zip(module.backbone.plain_ids(TEXTS), tokens, strict=True)]
    with torch.no_grad():
        expected = teach(pairs).logits.log_softmax(dim=1)
    stepwise = torch.cat(scores_along(module, rows, [[*text, 1] for text in tokens]))
    torch.testing.assert_close(stepwise.log_softmax(dim=1), expected)


def test_8_stepwise_logits_are_the_teacher_forced_ones(module):
    rows = module.rows(TEXTS, max_new_tokens=5)
    assert_steps_match(module, rows, lambda pairs: module.under(module.model, pairs, module.draw(rows)))


@pytest.mark.parametrize(("kind", "name"), [(FineTuned, "gpt2"), (FineTuned, "t5"), (PseudoAttention, "llama")])
def test_the_baselines_write_as_they_were_trained(models, kind, name):
    module = randomised(kind(backbone=getattr(models, name), tuning=Tuning(lora_rank=2 * (name == "gpt2"))), std=0.1)
    assert_steps_match(
        module, module.rows(TEXTS, max_new_tokens=5), lambda pairs: module.predict_texts(module.model, pairs)
    )
    first, second = (module.likelihoods([Pair([prompt], [8, 9])])[0]["nats"] for prompt in (5, 6))
    assert first != second


def test_9_kl_and_the_estimators(models):
    first, second = (Gaussian(*torch.randn(2, 3, 5, dtype=torch.float64)) for _ in range(2))
    normals = [Normal(found.mean, (found.log_variance / 2).exp()) for found in (first, second)]
    torch.testing.assert_close(kl_divergence(first, second), reference_kl(*normals).sum(dim=1))
    torch.testing.assert_close(first.log_density(second.mean), normals[0].log_prob(second.mean).sum(dim=1))
    assert kl_divergence(first, first).eq(0).all()
    assert importance_nats(torch.tensor([[0.1], [0.3]]).log()) == pytest.approx(-math.log(0.2))

    module = build(models.gpt2)
    for part in (
        module.bridge.to_embedding,
        module.bridge.to_layers,
        module.latent.to_prior,
        module.latent.to_posterior,
    ):
        for weight in part.parameters():
            weight.data.zero_()
    module.latent.words.data.zero_()
    for found in module.likelihoods(PAIRS, samples=4):
        assert found["nats"] == pytest.approx(found["prior_nats"]) == pytest.approx(found["importance_nats"])
        assert found["own_latent_gain"] == pytest.approx(0)


def test_importance_weighting_approaches_the_integral(models):
    module, pair = build(models.gpt2, size=1), PAIRS[1]._replace(is_whole=False)
    module.latent.to_posterior.map.weight.data *= 0.02
    module.latent.to_prior.map.weight.data *= 0.02
    grid = torch.linspace(-8, 8, 801, dtype=torch.float64)[:, None]
    with torch.no_grad():
        joint = (
            module.distributions([pair])[1].log_density(grid) - module.under(module.model, [pair] * 801, grid).nats()
        )
    (found,) = module.likelihoods([pair], samples=300)
    assert found["importance_nats"] == pytest.approx(-float(joint.logsumexp(0)) - math.log(0.02), abs=0.15)
    assert found["importance_nats"] < found["nats"]


def test_10_beta_cycles(trained):
    """That it survives a resumption is tested with every config's weights, in test_resume."""
    assert [cyclic_beta(step, 80, 0.01) for step in (0, 40, 50, 60, 79, 80)] == pytest.approx(
        [0.01, 0.01, 0.505, 1, 1, 0.01]
    )
    betas = logged(trained("gspt_cvae/arxiv-published").parents[1], "train/beta")
    assert betas[:5] == pytest.approx([0.01, 0.01, 0.01, 1, 0.01])


def test_examples_set_the_latent_and_samples_walk_between_two(gpt2):
    ends = gpt2.posterior(["So dull.", "A lovely trip."]).mean
    rows = gpt2.rows("The", "So dull.", towards="A lovely trip.", num_samples=3, spread=0, strength=2, max_new_tokens=2)
    torch.testing.assert_close(gpt2.draw(rows), 2 * torch.stack([ends[0], ends.mean(dim=0), ends[1]]))
    assert [row.notes["blend"] for row in rows] == [0, 0.5, 1]
    assert gpt2.draw(gpt2.rows("The", strength=0, max_new_tokens=2)).eq(0).all()
    assert len(gpt2.draw(gpt2.rows("The", num_samples=3, max_new_tokens=2)).unique(dim=0)) == 3
    with pytest.raises(lit_ctg.UserError, match="Give --control"):
        gpt2.generate("The", towards="A trip.")


def test_the_published_loop_writes_the_same_greedy_text(module):
    (row,) = module.write(module.rows("The film", max_new_tokens=6, min_new_tokens=6, temperature=0, spread=0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "randn_like", torch.zeros_like)
        assert published_gspt.generate(module, "The film", 6, 1, 1, 1) == row.tokens


def test_long_pairs_are_cut_by_the_rule_and_counted(gpt2, tmp_path):
    ids = list(range(100))
    assert cut(ids[:5], ids[:5], 13) == Pair(ids[:5], ids[:5], True)
    assert cut(ids[:2], ids, 13) == Pair(ids[:2], ids[:8], False)
    assert cut(ids, ids[:3], 13) == Pair(ids[:7], ids[:3], True)
    assert cut(ids, ids, 13) == Pair(ids[:5], ids[:5], False)
    assert gpt2.score(gpt2.model, [Pair([1], [2, 3], whole) for whole in (True, False)]).counts == [3, 2]
    rows = [{"title": f"T{at}", "abstract": f"{at} <|end|>" + " word" * 40 * (at < 7)} for at in range(30)]
    data = PairData(
        path=str(write_rows(tmp_path / "a.jsonl", rows)), max_tokens=32, validation_percent=0, test_percent=0
    )
    data.serve(gpt2)
    assert data.count_cut() == 7
    assert gpt2.backbone.tokenizer.decode(data.pair(9).prompt) == "T9"
    assert gpt2.end not in data.pair(9).text


def test_the_decoder_starts_from_the_words_stage_and_waits_while_frozen(models, reviews, tmp_path, capsys):
    changes = {"stages.decoder.trainer.max_steps": 1, "model.fitting.encoder_learning_rate": 1e-12}
    cli("fit", *tiny_recipe("gspt_cvae/arxiv", models, reviews, tmp_path, **changes))
    found, first = weights(tmp_path), weights(tmp_path / "stages/words")
    torch.testing.assert_close(found["latent.encoder.first.weight"], first["latent.encoder.first.weight"])
    assert found["latent.threshold"] == first["latent.threshold"]
    stock = AutoModelForCausalLM.from_pretrained(models.gpt2).state_dict()
    assert found["model.transformer.h.0.mlp.c_fc.weight"].equal(stock["transformer.h.0.mlp.c_fc.weight"])
    cli("test", "--config", tmp_path / "config.yaml", "--ckpt_path", "last", "--model.fitting.importance_samples", 2)
    assert "THE LATENT IS DEAD" in capsys.readouterr().err


def test_the_commands(trained, models, reviews, tmp_path):
    checkpoint, pairs = ["--ckpt_path", trained("gspt_cvae/arxiv")], reviews.with_name("pairs.jsonl")
    scores = cli("test", "--config", checkpoint[1].parents[1] / "config.yaml", *checkpoint)
    assert all(f"{kind}_perplexity_per_word" in scores for kind in ("prior_sample", "elbo", "importance_weighted"))
    cli("latents", *checkpoint, "--input", pairs, "--output", tmp_path / "z.jsonl", "--plot", tmp_path / "z.png")
    first, row = rows_of(tmp_path / "z.jsonl")[0], rows_of(pairs)[0]
    expected = lit_ctg.load(checkpoint[1]).posterior([row["target"]], [row["source"]]).mean[0]
    np.testing.assert_allclose(first["mean"], expected, atol=1e-4)
    assert first["label"] == "positive"
    assert "mean width" in cli(
        "graph", "--backbone", models.gpt2, "--text", "A $film$ was", "--output", tmp_path / "a.png"
    )
    cli("graph", "--backbone", models.gpt2, "--input", reviews, "--output", tmp_path / "b.png")
    assert all((tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG") for name in "zab")
    assert "Give the checkpoint of a GSPTCVAE" in refusal(
        "latents", "--ckpt_path", trained("baselines/fine-tuned"), "--input", pairs, "--output", tmp_path / "y.jsonl"
    )

    options = ["--input", pairs, "--other_domain", pairs, "--limit", 6, "--perplexity_model", models.gpt2]
    cli("robustness", *checkpoint, *options, "--output", tmp_path)
    assert set(json.loads((tmp_path / "report/metrics.json").read_text())) == {
        "clean",
        "noisy",
        "short",
        "other-domain",
    }
    clean, noisy, short = (
        [row["prompt"] for row in rows_of(tmp_path / f"{name}.jsonl")] for name in ("clean", "noisy", "short")
    )
    assert clean != noisy
    assert {len(prompt.split()) for prompt in short} == {4}
