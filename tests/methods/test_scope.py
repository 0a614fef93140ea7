"""The ten properties of ScoPE, and what the fast paths must share with the published procedure."""

import itertools
import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from scipy.stats import chisquare

import lit_ctg
from lit_ctg import UserError
from lit_ctg.baselines.mix_match import MixMatch
from lit_ctg.engine.scheduler import complete
from lit_ctg.generation.drafts import Draft, DraftRequest, LocalDrafter
from lit_ctg.generation.prompts import Prompt
from lit_ctg.generation.rows import Row
from lit_ctg.methods.scope.data import Pairs, ScopeData, Stream
from lit_ctg.methods.scope.editing import Block, Editor, edit
from lit_ctg.methods.scope.judging import EditJudge
from lit_ctg.methods.scope.lexicon import log_odds_of_words
from lit_ctg.methods.scope.losses import repetition, weighted_likelihood
from lit_ctg.methods.scope.module import ScoPE
from lit_ctg.methods.scope.options import EditorTraining
from lit_ctg.methods.scope.settings import ScopeSettings
from lit_ctg.scoring.rewards import Reward
from tests.helpers import cli, randomised, refusal, rows_of, tiny_recipe, weights
from tools.benchmarks import published_scope

PROMPTS = ["T", "The film number 3 was good and the hotel was", "The book was"]
PAIRS = [
    ("The film", " was good and the"),
    ("The hotel number 3 was bad and", " the book was dull too"),
    ("A", " song was"),
]


def untrained(models, loss="weighted", seed=0, backbone="gpt2", classifier=None, **options):
    settings = ScopeSettings(
        **{"max_new_tokens": 12, "block_size": 5, "edits": "best" if loss == "dense" else "sample"} | options
    )
    fitting = EditorTraining(loss=loss, classifier_weight=2)
    module = ScoPE(
        getattr(models, backbone),
        models.roberta,
        label="positive",
        classifier=classifier,
        fitting=fitting,
        generation=settings,
    )
    randomised(module, seed).lexicon.normal_()
    return module


@pytest.fixture(scope="module")
def scope(models):
    return untrained(models, classifier=models.sentiment)


def pairs_of(module):
    reader = module.reads_with
    ids, is_real = reader.pad(
        [reader.wrap(reader.split(prefix).ids + reader.split(block).ids) for prefix, block in PAIRS]
    )
    starts, steps = (
        torch.tensor([[1 + len(reader.split(prefix).ids)] for prefix, _ in PAIRS]),
        torch.arange(ids.shape[1]),
    )
    return Pairs(ids, is_real, (steps >= starts) & (steps < is_real.sum(1, keepdim=True) - 2), torch.arange(3))


def changed(batch, ids, share, seed):
    random = torch.Generator().manual_seed(seed)
    is_changed = batch.is_open & (torch.rand(ids.shape, generator=random) < share)
    return torch.randint(65, 90, ids.shape, generator=random).where(is_changed, ids)


def judge_of(module, batch, memo=None, repetition_weight=10):
    return EditJudge(
        module.teacher, None, repetition_weight, batch.ids, batch.is_real, batch.numbers.tolist(), memo or {}
    )


def texts(results):
    return [result.text for result in results]


def test_1_repetition_by_hand():
    found = repetition(torch.tensor([[1, 2, 1, 1, 1]]), torch.tensor([[True] * 4 + [False]]))
    assert found[0].tolist() == pytest.approx([-5 / 6, 0, -3 / 2, -4 / 3, 0])


@given(st.integers(1, 12))
def test_1_equal_tokens_give_harmonic_numbers(n):
    harmonic = [sum(1 / k for k in range(1, m + 1)) for m in range(n)]
    found = repetition(torch.ones(1, n), torch.ones(1, n, dtype=torch.bool))[0]
    assert found.tolist() == pytest.approx([-harmonic[t] - harmonic[n - 1 - t] for t in range(n)])


@pytest.mark.parametrize("dtype", ["float64", "float32"])  # the second is packed
def test_2_fast_scores_are_those_of_singly_masked_whole_passes(models, dtype):
    module = untrained(models).place("cpu", dtype)
    batch, stock = pairs_of(module), module.teacher.load()
    places = batch.is_open.nonzero().tolist()
    rows = [ids[is_real] for ids, is_real in zip(batch.ids, batch.is_real, strict=True)]
    mask = module.reads_with.tokenizer.mask_token_id
    expected = [
        stock(rows[row].index_fill(0, torch.tensor(at), mask)[None]).logits[0, at, rows[row][at]] for row, at in places
    ]
    found = module.teacher.own_logits([rows[row].tolist() for row, _ in places], [at for _, at in places])
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-4, rtol=0)


def test_3_no_change_gives_nothing_and_a_swap_negates(scope):
    batch = pairs_of(scope)
    loss = scope.weighted_loss(batch, [batch.ids, batch.ids])[0]
    trained = [weight for weight in scope.parameters() if weight.requires_grad]
    assert loss == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, trained))
    after, judge = changed(batch, batch.ids, 0.7, 0), judge_of(scope, batch, repetition_weight=100)
    gains = judge.gains(batch.ids, after)
    torch.testing.assert_close(gains, -judge.gains(after, batch.ids))
    assert gains.abs().max() == 10 > gains.abs().min()


def test_4_the_gradient_on_the_logits(models):
    module = untrained(models)
    batch, seen = pairs_of(module), []
    edit_logits, after = module.logits, changed(batch, batch.ids, 0.5, 1)
    module.logits = lambda *inputs: seen.append(edit_logits(*inputs)) or seen[-1]
    gradient = torch.autograd.grad(module.weighted_loss(batch, [after, after])[0], seen[0])[0] * batch.is_real.sum()
    gains = (
        torch.zeros(after.shape)
        .double()
        .masked_scatter(after != batch.ids, judge_of(module, batch).gains(batch.ids, after))
    )
    chances, chosen = seen[0].softmax(dim=1), torch.nn.functional.one_hot(after[batch.is_open], seen[0].shape[1])
    expected = -(gains[batch.is_open] * (chances * chosen).sum(dim=1))[:, None] * (chosen - chances) / 2
    assert len(gradient) == batch.is_open.sum()  # the prefix, the look-ahead and padding have no logits at all
    torch.testing.assert_close(gradient, expected)
    assert not any(weight.requires_grad for weight in module.teacher.model.parameters())


def test_5_the_expected_gradient_is_not_reinforces():
    logits, gains = torch.tensor([[0.3, -1, 2]], requires_grad=True), torch.tensor([0.0, 4, -1])
    chances = logits.softmax(dim=1)[0]
    expected = sum(
        chances[v].item() * weighted_likelihood(logits, torch.tensor([v]), gains[v : v + 1]) for v in range(3)
    )
    found, squared, plain = (
        torch.autograd.grad(loss, logits, retain_graph=True)[0]
        for loss in (expected, -(chances**2 @ gains) / 2, -(chances @ gains))
    )
    torch.testing.assert_close(found, squared)
    assert not torch.allclose(found, plain)


def test_6_one_change_is_a_difference_of_log_probabilities_from_one_pass(models):
    module, passes = untrained(models), []
    batch = pairs_of(module)
    at = int(batch.is_open[1].nonzero()[0])
    after, masked = batch.ids.clone(), batch.ids[1:2].clone()
    after[1, at], masked[0, at] = 70, module.reads_with.tokenizer.mask_token_id
    module.teacher.model.base_model.embeddings.register_forward_hook(lambda _, __, output: passes.append(len(output)))
    log_p = module.teacher.load()(masked).logits[0, at].log_softmax(dim=0)
    found = judge_of(module, batch, repetition_weight=0).gains(batch.ids, after)
    assert found.item() == pytest.approx((log_p[70] - log_p[batch.ids[1, at]]).item())
    assert passes == [1]


@pytest.mark.parametrize("share", [0.15, 0.6])
def test_the_fast_loss_and_gradient_are_the_published_ones_with_and_without_the_memo(scope, share):
    batch, reader = pairs_of(scope), scope.reads_with
    first = changed(batch, batch.ids, share, 2)
    supplied = [first, changed(batch, first, share, 3)]

    def classify(ids):
        return 2 * scope.classifier.logits(reader.tokenizer.batch_decode(ids, skip_special_tokens=True))[:, 1]

    inputs = (
        scope.model,
        scope.teacher.load(),
        classify,
        reader.tokenizer.mask_token_id,
        reader.is_banned,
        batch,
        supplied,
    )
    trained = [weight for weight in scope.parameters() if weight.requires_grad]
    expected = published_scope.editor_loss(*inputs)
    gradients = torch.autograd.grad(expected, trained)
    scope.memo = {}
    for epoch in range(2):
        loss = scope.weighted_loss(batch, supplied)[0]
        torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
        torch.testing.assert_close(torch.autograd.grad(loss, trained), gradients)
        assert bool(scope.learnt) == (epoch == 0)  # the second epoch scores no unedited pair again
        scope.memo |= scope.learnt


@torch.no_grad()
def test_the_dense_loss_is_the_kl_from_the_masked_scorer(models):
    module = untrained(models, "dense")
    batch, stock, reader, found = pairs_of(module), module.teacher.load(), module.reads_with, []
    for ids, is_real in zip(batch.ids, batch.is_real, strict=True):
        ids = ids[is_real][None]
        for phase in (2, 1):
            is_masked = torch.tensor([[at % 7 == phase and 0 < at < ids.shape[1] - 1 for at in range(ids.shape[1])]])
            target = stock(ids.masked_fill(is_masked, reader.tokenizer.mask_token_id)).logits[is_masked][
                :, ~reader.is_banned
            ]
            own = module.logits(ids, ids >= 0, is_masked)[:, ~reader.is_banned]
            found += torch.distributions.kl_divergence(
                *(torch.distributions.Categorical(logits=x) for x in (target, own))
            ).tolist()
    assert module.dense_loss(batch, torch.tensor([2, 1])).item() == pytest.approx(np.mean(found))


def test_7_rounds_follow_the_chain_and_reuse_unchanged_logits():
    table = torch.randn(2, 2, 2, 2, generator=torch.Generator().manual_seed(0)).double()  # [y0, y1, position, token]
    states, passes = list(itertools.product(range(2), repeat=2)), []
    step = torch.tensor([[table[y].softmax(dim=1)[[0, 1], list(z)].prod() for z in states] for y in states])
    vocabulary = SimpleNamespace(
        open_positions=lambda *_: [0, 1],
        inputs=lambda blocks, _: (ids := torch.tensor([block.ids for block in blocks]), None, ids >= 0),
        put=lambda block, at, token: block.ids.__setitem__(at, token),
    )
    settings = ScopeSettings(edits="sample", rounds=3)
    blocks = [
        Block(Row(None, [], settings, Prompt(n, ""), 1), [0, 0], 0, [], "", np.random.default_rng(n))
        for n in range(3000)
    ]
    editor = Editor(
        lambda ids, *_: passes.append(len(ids)) or table[ids[:, 0], ids[:, 1]].flatten(0, 1), torch.zeros(2)
    )
    edit(blocks, editor, vocabulary, settings)
    counts = Counter(tuple(block.ids) for block in blocks)
    assert chisquare([counts[state] for state in states], 3000 * step.matrix_power(3)[0]).pvalue > 0.001
    assert sum(passes) < 3 * 3000


def copying(module):
    def logits(_model, _keep, _banned, ids, _is_real, is_open):
        return 1e3 * torch.nn.functional.one_hot(ids[is_open], len(module.lexicon)).double()

    return logits


@pytest.mark.download
@pytest.mark.parametrize(
    "options", [{"rounds": 0, "block_size": 1}, {"rounds": 0, "block_size": 7}, {"block_size": 16}]
)
def test_8_with_no_edit_the_text_is_plain_greedy_decoding(real, options, monkeypatch):
    monkeypatch.setattr("lit_ctg.methods.scope.generator.edit_logits", copying(real))
    prompts, greedy = ["The hotel was", "Sign up today.", "In 1984, the", ""], {"temperature": 0, "max_new_tokens": 20}
    plain = texts(real.generate(prompts, strength=0, **greedy))
    assert texts(real.generate(prompts, **greedy, **options)) == plain
    assert any("\n\n" in text for text in plain)


@pytest.fixture(scope="module")
def real():
    """These two share their pieces, and not their ids."""
    module = ScoPE(fitting=EditorTraining(loss="weighted"), generation=ScopeSettings(edits="sample"))
    return module.eval().place("cpu")


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_9_after_an_edit_only_what_follows_it_is_read_again(models, name):
    module, read = untrained(models, backbone=name), []
    (row,), drafter = module.rows("The", temperature=0), LocalDrafter(module.backbone)
    texts = [" film was good." * 8, " film was good." * 7 + " film was bad."]
    module.backbone.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))

    def in_turn():
        yield from drafter.draft([DraftRequest(row, texts[0], 3, at_least=3)])
        read.clear()
        return (yield from drafter.draft([DraftRequest(row, texts[1], 3, at_least=3)]))

    rolled_back = complete(in_turn(), 1)
    assert read[0] <= len(module.backbone.tokenizer.encode(" bad."))
    assert rolled_back == complete(drafter.draft([DraftRequest(row, texts[1], 3, at_least=3)]), 1)


@pytest.mark.parametrize(("loss", "backbone"), [("weighted", "gpt2"), ("dense", "llama"), ("dense", "bloom")])
def test_9_committed_text_stays_and_is_the_same_in_any_batch(models, loss, backbone):
    module = untrained(
        models, loss, backbone=backbone, num_samples=3, drafts=2, margin=0, tolerance=99, show_edits=True
    )
    prompts = PROMPTS[2:] if backbone == "bloom" else PROMPTS  # whose padding is NaN in float64
    together, streamed = module.generate(prompts), Counter()
    for piece in module.stream(prompts, batch_size=1):
        streamed[piece.id, piece.sample] = streamed.get((piece.id, piece.sample), "") + piece.text
    assert [streamed[result.id, result.sample] for result in together] == texts(together)
    for result in together:
        assert "".join(piece for block in result.columns.get("blocks", []) for piece in block["edited"]) == result.text
        assert not any(special in result.text for special in module.reads_with.tokenizer.all_special_tokens)


class Scripted:
    """A backbone that goes on with one text, so many bytes for each token."""

    def __init__(self, text, size=1, whole_words=False):
        self.text, self.size, self.whole_words, self.given = text, size, whole_words, []

    def draft(self, requests):
        yield ()
        self.given += [request.text for request in requests]
        rests = [(self.text[len(request.text) :].encode(), self.size * request.tokens) for request in requests]
        return [
            Draft(rest[:size].decode(errors="ignore"), "length" if len(rest) > size else "stop") for rest, size in rests
        ]


@given(
    st.lists(st.sampled_from([" was", " go", "od", " ", "\n", "é", "日本", "🙂", "<mask>", "</s>", "'t"]), max_size=12),
    st.integers(2, 6),
    st.integers(1, 3),
    st.booleans(),
)
def test_spaces_split_words_and_wide_characters_survive_block_boundaries(scope, parts, block_size, size, whole_words):
    scope.drafter = lambda _: Scripted("".join(parts), size, whole_words)
    result = scope.generate("The", rounds=0, block_size=block_size, max_new_tokens=80)[0]
    del scope.drafter
    assert (result.text, result.finish_reason) == ("".join(parts), "stop")


def test_sampled_edits_never_touch_part_of_a_character(models):
    module = untrained(models)
    module.drafter = lambda _: Scripted(" é日 was 🙂 good", 9)
    edited = module.generate("The", max_new_tokens=40, block_size=20)[0].text
    assert edited != " é日 was 🙂 good"
    assert [character for character in edited if not character.isascii()] == ["é", "日", "🙂"]


def test_best_makes_the_one_edit_that_gains_most(models, monkeypatch):
    module = untrained(
        models, "dense", max_new_tokens=40, block_size=40, rounds=1, attraction=1, margin=2, show_edits=True
    )
    token = {word: module.reads_with.split(f" {word}").ids[0] for word in ("good", "fine", "bad", "dull")}
    logits = torch.zeros(len(module.lexicon)).double().index_fill(0, torch.tensor([token["good"], token["fine"]]), 0.5)
    monkeypatch.setattr(
        "lit_ctg.methods.scope.generator.edit_logits", lambda *inputs: logits.repeat(inputs[-1].sum(), 1)
    )
    module.lexicon.zero_()[list(token.values())] = torch.tensor([1, 0.9, -3, -1]).double()
    module.drafter = lambda _: Scripted(" dull and bad and badly", 9)
    # bad to good gains 0.5 + 4. Then dull to good gains 0.5 + 2 - 10 / 2 for repeating it, and to fine 0.5 + 1.9.
    found = [
        module.generate("The", **options)[0].text
        for options in ({}, {"rounds": 9}, {"rounds": 9, "repetition": 0}, {"strength": 0.3})
    ]
    assert found == [
        " dull and good and badly",
        " fine and good and badly",
        " good and good and badly",
        " dull and bad and badly",
    ]
    assert (
        module.display(module.generation)(next(module.write(module.rows("The"))))
        == "The | dull and [bad -> good] and badly"
    )


def test_the_draft_with_the_most_merit_is_kept(models):
    module, drafts = untrained(models, "dense", rounds=0, drafts=3), [" was bad", " was good", " was dull"]
    module.lexicon.zero_()[module.reads_with.split(" good bad").ids] = torch.tensor([1.0, -1]).double()

    def draft(requests):
        yield ()
        return [Draft(text, "stop") for text in drafts]

    module.drafter = lambda _: SimpleNamespace(whole_words=False, draft=draft)
    assert [module.generate("It", strength=strength)[0].text for strength in (1, -1)] == [" was good", " was bad"]


@pytest.mark.parametrize("loss", ["weighted", "dense"])
def test_10_a_silent_or_copying_second_editor_changes_nothing(models, loss):
    first, second = (untrained(models, loss, seed, margin=0, tolerance=99, num_samples=4) for seed in range(2))
    alone = texts(first.generate(PROMPTS))
    both = first.join([second])
    for combine in ("in_turn", "mean", "sum"):
        assert texts(both.generate(PROMPTS, combine=combine, mix=[1, 0])) == alone
        assert texts(both.generate(PROMPTS, combine=combine)) != alone
    vars(second)["keep"] = lambda features: torch.full_like(features[:, :1], 1e3)  # always keeps the token that it sees
    assert texts(both.generate(PROMPTS, combine="in_turn")) == alone


def test_word_odds_by_hand():
    # The sides hold 3/4 and 1/4 of the counts, so the prior adds 3 and 1: (99, 27, 3, 3) against (3, 31, 9, 1).
    found = log_odds_of_words(torch.tensor([96.0, 24, 0, 0]), torch.tensor([2.0, 30, 8, 0]))
    errors = [2 * math.sqrt(1 / a + 1 / b) for a, b in ((100, 4), (28, 32), (4, 10))]
    expected = [math.log(11) - errors[0], math.log(9 / 31) + errors[1], math.log(1 / 9) + errors[2], 0]
    assert found.tolist() == pytest.approx(expected)


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=4), min_size=1, max_size=4), st.data())
def test_a_window_is_a_slice_of_the_joined_texts(documents, data):
    class Tokens(list):
        def lengths(self):
            return np.array(list(map(len, self)))

        def numbers(self, row):
            return np.array(self[row])

    stream = Stream(Tokens([-1, *ids, -2] for ids in documents), np.arange(len(documents)), [50, 50])
    joined = [token for ids in documents for token in (*ids, 50, 50)]
    start = data.draw(st.integers(0, len(joined) - 1))
    assert stream.window(start, 9) == (joined * 9)[start : start + 9]


def test_training_finds_the_targets_words_and_starts_from_the_scorer(trained):
    controller = lit_ctg.load(checkpoint := trained("scope/sentiment"))
    good, film, bad = controller.lexicon[controller.reads_with.split(" good film bad").ids]
    assert good > film == 0 > bad
    name, run = "model.lm_head.dense.weight", checkpoint.parents[1]
    scorer, editor = weights(run / "stages/scorer")[name], weights(run)[name]
    start = controller.reads_with.load().lm_head.dense.weight
    assert ((editor - start) * (scorer - start)).sum() > 0.5 * ((scorer - start) ** 2).sum() > 0
    for shard in map(load_file, run.glob("stages/pairs/*.safetensors")):
        assert 1 <= (shard["lengths"] - shard["starts"] - 2).min() < (shard["lengths"] - shard["starts"] - 2).max() == 5
        assert "bad" not in controller.reads_with.tokenizer.decode(shard["ids"][: shard["starts"][0]])


def test_with_no_other_texts_the_contrast_is_the_backbones_own(trained):
    controller = lit_ctg.load(trained("scope/domain"))
    assert controller.lexicon[controller.reads_with.split(" was").ids].min() > 0


def test_mixed_scores_add_a_classifiers_words_to_the_domains(models, reviews):
    module = ScoPE(models.gpt2, models.roberta, classifier=models.sentiment, classifier_label="positive")
    module.classifier.scores = lambda texts, *_: torch.tensor([1.0 if " good" in text else -1 for text in texts])
    data = ScopeData(path=str(reviews))
    data.check(module)
    data.pairs = []
    assert module.count_lexicon(data).argmax() == module.reads_with.split(" good").ids[0]


def test_one_checkpoint_edits_for_any_backbone_from_the_shell(trained, models, tmp_path):
    both = ["--ckpt_path", trained("scope/domain"), trained("scope/sentiment"), "--prompt", "The", "--show_edits"]
    assert " |" in cli("generate", *both, "--backbone", models.llama, "--chat", "--mix", 10, 1, "--combine", "mean")
    cli("generate", *both, "--backbone", models.mistral, "--output", tmp_path / "out.jsonl")
    assert rows_of(tmp_path / "out.jsonl")[0]["blocks"][0]["drafted"]
    assert "causal" in refusal("generate", *both, "--backbone", models.t5)
    assert "for an endpoint" in refusal("generate", *both, "--instruction", "Be glad.")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model.label": "glad"}, "one of: "),
        ({"model.editor": "encoder"}, "RoBERTa family"),
        ({"data.prefix_tokens": "[2, 999]"}, "exceeds"),
    ],
)
def test_bad_options_are_refused_before_any_work(models, reviews, tmp_path, options, cause):
    options = {key: getattr(models, value, value) for key, value in options.items()}
    assert cause in refusal("fit", *tiny_recipe("scope/domain", models, reviews, tmp_path / "run", **options))
    assert not (tmp_path / "run").exists()


def test_a_long_text_outgrows_the_backbones_context(models):
    module = untrained(models, backbone="llama", max_new_tokens=80)
    row = module.rows("The")[0]
    assert (
        complete(LocalDrafter(module.backbone).draft([DraftRequest(row, "word " * 99, 5, at_least=5)]), 1)[
            0
        ].finish_reason
        == "length"
    )
    with pytest.raises(UserError, match="exceed"):
        module.generate("The " * 99)


def test_mix_and_match_lowers_the_energy_that_brute_force_finds(models):
    module = MixMatch(models.gpt2, models.roberta, Reward(classifier=models.sentiment), sweeps=3).place(
        "cpu", "float64"
    )
    masked = module.masked

    def energy(text):
        ids = masked.wrap(masked.split("The").ids + masked.split(text).ids)
        places = torch.tensor([[0, at] for at in range(2, len(ids) - 1)])
        own = published_scope.masked_logits(
            masked.load(), masked.tokenizer.mask_token_id, torch.tensor([ids]), torch.ones(1, len(ids)), places
        )
        expected = -own.sum().item() - 40 * module.scorer.parts[0].model.logits([f"The{text}"])[0, 1].item()
        assert module.energy(ids, 2, 40) == pytest.approx(expected, abs=1e-4)
        return expected

    plain, revised = (
        texts(module.generate("The", strength=power, max_new_tokens=5, min_new_tokens=5, num_samples=6))
        for power in (0, 40)
    )
    assert sum(map(energy, revised)) < sum(map(energy, plain)) - 40
