"""Tests 1 to 10 are the properties that the method must have."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import T5ForConditionalGeneration

import lit_ctg
from lit_ctg.engine.scheduler import complete
from lit_ctg.methods.lingconv import extractor as extraction
from lit_ctg.methods.lingconv import search
from lit_ctg.methods.lingconv.attributes import COUNT, NAMES, index
from lit_ctg.methods.lingconv.data import Example, ParaphraseData, augmented
from lit_ctg.methods.lingconv.english import is_english, sentence_spans, tidy
from lit_ctg.methods.lingconv.extractor import Extractor
from lit_ctg.methods.lingconv.faithfulness import Facts
from lit_ctg.methods.lingconv.fudge import AttributeFudge
from lit_ctg.methods.lingconv.lexical import lexical_measures
from lit_ctg.methods.lingconv.metrics import overall
from lit_ctg.methods.lingconv.module import LingConv
from lit_ctg.methods.lingconv.options import Extraction
from lit_ctg.methods.lingconv.paraphrasing import _aim, _split
from lit_ctg.methods.lingconv.scale import Scale, farthest_first, gram, regress
from lit_ctg.methods.lingconv.settings import ParaphraseSettings
from lit_ctg.methods.lingconv.shortening import shortened
from lit_ctg.methods.lingconv.targets import AT_MOST, IS_COUNT, IS_RATIO, correct, target_for
from tests.helpers import cli, refusal, rows_of, tiny_recipe, weights, write_rows
from tools.benchmarks import published_lingconv

SENTENCES = [
    "The cat sat.",
    "When the storm ended, the tired sailors repaired their ship, and they sailed quickly to Spain.",
    "She said that he was late. Nobody cared.",
    "The French government paid $5 million for the first of three enormous bridges.",
    "Why do dogs bark?",
    "Running is good.",
]


@pytest.fixture(scope="module")
def extractor():
    return Extractor()


@pytest.fixture(scope="module")
def scale(extractor):
    scale, vectors = Scale().double(), extractor.vectors(SENTENCES)
    scale.fit(vectors, vectors[::-1])
    return scale


def build(models, scale, kind=LingConv, gain=1, seed=0, **options):
    """Taught for a moment to write the start of a target's sentence, so that texts vary and end."""
    torch.manual_seed(seed)
    module = kind(backbone=models.t5, **options).place("cpu", "float64")
    module.scale, vectors, ids = scale, module.extractor.vectors(SENTENCES), module.backbone.plain_ids(SENTENCES)
    pairs = [
        Example(ids[at][:9], ids[at - gap][4:9], vectors[at], vectors[at - gap]) for at in range(6) for gap in (1, 2)
    ]
    module.injector.gain *= gain
    optimizer = torch.optim.Adam([weight for weight in module.parameters() if weight.requires_grad], 0.02)
    for _ in range(40):
        module.predict_texts(module.model, pairs).nats().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return module.eval()


@pytest.fixture(scope="module", params=["countdown", "start"])
def module(request, models, scale):
    return build(models, scale, gain=1e-3, injection=request.param)  # so that the source matters too


def sentences_of(module, **options):
    rows = module.rows([{"prompt": text, "control": SENTENCES[at - 1]} for at, text in enumerate(SENTENCES)], **options)
    sentences = [_split(module, row)[0] for row in rows]
    _aim(module, sentences)
    return sentences


def test_1_only_the_decoders_first_embedding_changes(models, scale, extractor):
    module = LingConv(models.t5, injection="start").eval().place("cpu", "float64")
    module.scale, (own, aim) = scale, extractor.vectors(SENTENCES[:2])
    seen = []
    for stack in (module.model.encoder, module.model.decoder):
        stack.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs["inputs_embeds"]), with_kwargs=True)
    for target in (own, aim):
        module.predict_texts(module.model, [Example([5, 6], [7, 8, 9], own, target)])
    assert seen[0].equal(seen[2])
    assert (seen[1] != seen[3]).any(dim=2).tolist() == [[True, False, False, False]]
    module.injector.map[1].weight.data.zero_()
    stock = T5ForConditionalGeneration.from_pretrained(models.t5, dtype=torch.float64)
    expected = stock(input_ids=torch.tensor([[5, 6, 0]]), labels=torch.tensor([[7, 8, 9, 0]])).logits[0]
    found = module.predict_texts(module.model, [Example([5, 6], [7, 8, 9], own, aim)]).logits
    torch.testing.assert_close(found.log_softmax(1), expected.log_softmax(1), atol=1e-4, rtol=0)


def test_2_stepwise_and_teacher_forced_passes_agree_in_logits_and_gradients(module):
    drafts = [module.draft(sentence) for sentence in sentences_of(module, max_new_tokens=7, by_sentence=False)]
    for draft in drafts:
        draft.embedded = module.embed_source(draft)
    for draft, slope in zip(complete(module.decode(drafts), 64), search.gradients(module, drafts), strict=True):
        source, aim, own = draft.embedded.clone().requires_grad_(), *map(module.tensor, (draft.aim, draft.sentence.own))
        tokens, logits = published_lingconv.decode(module, source, aim, own, 7)
        assert tokens == draft.tokens
        example = Example(draft.sentence.ids, tokens, draft.sentence.own, draft.aim, is_whole=False)
        torch.testing.assert_close(module.predict_texts(module.model, [example]).logits, logits, atol=1e-5, rtol=1e-5)
        (expected,) = torch.autograd.grad(published_lingconv.error(module, tokens, logits, aim), source)
        assert (slope - expected).norm() < 1e-4 * expected.norm()  # T5's own layer norm works in float32


def test_3_straight_through_input_gives_the_output_of_token_ids(module):
    ids, is_real = module.backbone.pad([[5, 6, 7, 0], [9, 0]])
    logits = torch.randn(6, len(module.table), dtype=torch.float64, requires_grad=True)
    found = module.discriminator.straight_through(logits, ids, is_real)
    torch.testing.assert_close(found, torch.cat([module.discriminator([text]) for text in ([5, 6, 7, 0], [9, 0])]))
    assert torch.autograd.grad(found.sum(), logits)[0].abs().sum(dim=1).min() > 0


SEARCH = {"quality_control": "search", "good_enough": 0, "max_new_tokens": 10, "by_sentence": False, "faithful": False}


@pytest.mark.parametrize("injection", ["countdown", "start"])
def test_4_and_5_the_batched_search_has_the_published_trace(models, scale, injection):
    for seed in range(8):  # whether a tiny model's search moves at all depends on the processor's rounding
        module = build(models, scale, gain=1e-3, seed=seed, injection=injection)
        module.semantic.log_odds = lambda _, texts: torch.tensor([sum(text) % 5 * 3.0 for text in texts])
        before = {name: weight.clone() for name, weight in module.state_dict().items()}
        sentences = sentences_of(module, **SEARCH, steps=[30, 1e3, 1e5, 1e8], search_rounds=3)
        complete(search.search(module, sentences), 64)
        if (moved := sum(len(sentence.trace) > 1 for sentence in sentences)) >= 2:
            break
    assert moved >= 2
    for sentence in sentences:
        expected = published_lingconv.quality_control(
            module, sentence.source, sentence.row.prompt.control, sentence.settings
        )
        assert [(entry["text"], entry["step"]) for entry in sentence.trace] == expected
        assert (np.diff([entry["error"] for entry in sentence.trace]) < 0).all()
        assert all(entry["same_meaning"] >= 0.9 for entry in sentence.trace[1:])
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in module.parameters())


def test_4_a_semantic_module_that_always_refuses_leaves_the_first_output(module, monkeypatch):
    sources, decode = [], module.decode
    monkeypatch.setattr(module, "same_meaning", lambda drafts: [0.0] * len(drafts))
    monkeypatch.setattr(module, "decode", lambda drafts: sources.extend(drafts) or decode(drafts))
    (result,) = module.generate(SENTENCES[0], SENTENCES[1], **SEARCH)
    (slope,) = search.gradients(module, sources[:1])
    steps = [float((sources[0].embedded - draft.embedded).norm() / slope.norm()) for draft in sources[1:]]
    assert steps == pytest.approx([1000, 2250, 5062.5, 11390.625])
    assert [entry["text"] for entry in result.columns["sentences"][0]["trace"]] == [sources[0].text]


@given(st.sets(st.integers(0, 7), min_size=1, max_size=7), st.integers(0, 99))
def test_6_the_closed_form_is_where_the_sweeps_converge(known, seed):
    random = np.random.default_rng(seed)
    bank, values = random.normal(size=(200, 8)) @ random.normal(size=(8, 8)), random.normal(size=len(known))
    swept = published_lingconv.chained(bank, dict(zip(known, values, strict=True)), 1000, 100, random)
    np.testing.assert_allclose(regress(gram(bank, 1000), list(known), values), swept, atol=1e-8)


def test_6_imputation_keeps_what_is_given_and_the_bank_is_greedy(scale, extractor):
    source = extractor.vectors(SENTENCES[:1])[0]
    for way in ("source", "corpus", "published"):
        assert scale.impute({3: 11, 15: 2}, way, source)[[3, 15]].tolist() == [11, 2]
    np.testing.assert_allclose(scale.impute({3: source[3]}, "source", source), source)
    assert scale.impute({3: 14}, "source", source)[index("characters")] > 30
    assert farthest_first(np.array([[0.0], [1], [-3], [10], [4]]), 3).tolist() == [[10], [-3], [0]]


@given(st.lists(st.floats(-5, 60), min_size=COUNT, max_size=COUNT), st.sets(st.integers(0, COUNT - 1)))
def test_7_correction_is_idempotent_and_satisfies_every_inequality(scale, values, known):
    asked, bounds = np.array(values), scale.array("bounds")
    once = correct(asked, bounds, known)
    assert all(once.values[smaller] <= once.values[larger] for smaller, larger in AT_MOST)
    assert (once.values[IS_COUNT] % 1 == 0).all()
    assert ((once.values[IS_RATIO] >= 0) & (once.values[IS_RATIO] <= 1)).all()
    np.testing.assert_allclose(correct(once.values, bounds, known).values, once.values)
    reported = {note.partition(":")[0] for note in once.corrections}
    assert {NAMES[at] for at in known if abs(asked[at] - once.values[at]) > 1e-8} <= reported


def test_7_extracted_vectors_need_no_correction(extractor):
    vectors = extractor.vectors(SENTENCES)
    for vector in vectors:
        assert correct(vector, np.stack([vectors.min(axis=0), vectors.max(axis=0)])).corrections == []


def test_an_imputed_value_gives_way_and_a_given_one_is_lowered(scale, extractor):
    source = extractor.vectors(SENTENCES[:1])[0]

    def aimed(**options):
        return target_for(source, None, ParaphraseSettings.checked(**options), scale, 0)

    target = aimed(targets={"words": 4, "lexical_words": 7})
    assert "lexical_words: 7 became 4, as it cannot exceed words." in target.corrections
    raised = correct(np.where(np.arange(COUNT) == 1, 7, source), scale.array("bounds"), [1]).values
    assert raised[[1, 5, 3]].tolist() == [7, 7, 7]
    assert aimed(epsilon=0).values.tolist() == source.tolist()
    assert aimed(level="harder").values[3] > source[3]
    with pytest.raises(lit_ctg.UserError, match="Did you mean clauses"):
        aimed(targets="clause=2")


def test_8_the_cat_sat(extractor):
    (values,) = extractor.vectors(["The cat sat."])
    assert values[[3, 5, 15, 22, 23, 26, 38, 39]].tolist() == [3, 2, 1, 10, 4, 3, -7.655, 0.017]
    assert not extractor.vectors(["", " \n"]).any()
    assert extractor("The  cat\nsat.") == extractor("The cat sat.")


def test_hand_counted_attributes(extractor):
    storm, said, bridges = extractor(SENTENCES[1:4])
    # Three finite clauses in two T-units, of which the first has a dependent clause.
    assert [storm[name] for name in NAMES[13:19]] == [1, 3, 3, 2, 1, 1]
    assert [said[name] for name in NAMES[13:19]] == [2, 3, 3, 2, 1, 1]
    assert [bridges[name] for name in NAMES[28:33]] == [1, 0, 0, 1, 1]
    tagged = [
        ("Dog", "NNS"),
        ("dog", "NN"),
        ("be", "VBP"),
        ("gnaw", "VBG"),
        ("quickly", "RB"),
        ("not", "RB"),
        ("7", "CD"),
        (".", "."),
    ]
    # Seven words of six types. gnaw and quickly are rare; the lexical words are dog, dog, gnaw and quickly.
    assert lexical_measures(tagged, {"dog", "be", "not"}, {"quick"}) == [
        2,
        3,
        2,
        7,
        2,
        4,
        2,
        2 / 6,
        1,
        6 / 7,
        1,
        0,
        1 / 4,
    ]
    assert Extractor(Extraction(slot_18="coordinate_phrases"))("I like tea and cake.")[0]["dependent_clauses"] == 1


def test_9_augmentation_and_normalisation(module, scale, extractor, reviews):
    pairs = augmented(np.arange(8).reshape(4, 2), np.random.default_rng(0))
    assert len(pairs) == 10
    assert pairs[4:8].tolist() == [[1, 0], [3, 2], [5, 4], [7, 6]]
    assert (pairs[8:, 0] == pairs[8:, 1]).all()
    for augmentation in ("published", "contrast"):
        data = ParaphraseData(augmentation, path=str(reviews.with_name("pairs.jsonl")))
        data.serve(module)
        for example in data.gather(data.training_pairs):
            texts = module.backbone.tokenizer.batch_decode([example.prompt.tolist(), example.text.tolist()])
            np.testing.assert_allclose([example.own, example.aim], extractor.vectors(texts), atol=1e-4)
    raw = torch.from_numpy(extractor.vectors(SENTENCES))
    assert scale.deviation[index("law_entities")] == 1
    torch.testing.assert_close(scale.raw(scale(raw)), raw)
    torch.testing.assert_close(scale(raw)[:, 3].std(correction=0).item(), 1.0)


def test_10_the_overall_score_is_the_papers():
    scores = overall(
        [94.4, 100, 97.8, 92.8, 90.4, 92.5, 91.4, 92, 91.5],
        [9.82, 9.86, 9.86, 8.9, 7.47, 7.22, 5.61, 3.69, 2.89],
        [0.96, 0, 0.29, 2.44, 1.83, 3.11, 3.25, 4.39, 6.2],
    )
    assert scores.tolist() == pytest.approx([0.19, 0.33, 0.27, 0.26, 0.21, 0.37, 0.41, 0.59, 0.71], abs=0.01)
    assert scores[1] == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("text", "objection"),
    [
        ("In 2019, Maria didn't pay the 40 dollars.", "changed a number"),
        ("Maria never paid the 40 dollars in 2019.", None),
        ("Maria paid 40 dollars in 2019.", "changed a negation"),
        ("She did not pay 40 dollars in 2019.", "lost a name"),
        ("Maria did not pay Tom 40 dollars in 2019.", "added a name"),
        ("Maria did not pay 400 dollars in 2019.", "changed a number"),
        ("Did Maria not pay 40 dollars in 2019?", "changed a statement into a question, or back"),
        ("Maria did not pay pay 40 dollars in 2019.", "repeated itself"),
        ('"Maria did not pay 40 dollars in 2019."', "changed a quotation"),
        ("Maria did not reimburs 40 dollars in 2019.", "made up a word"),
    ],
)
def test_names_numbers_and_negation_are_kept(extractor, text, objection):
    assert Facts(next(extractor.parse(["Maria did not pay 40 dollars in 2019."]))).objection(text) == objection


def test_quoted_words_are_kept_also_across_sentences(extractor, trained):
    facts = Facts(next(extractor.parse(['"It is a very fine plan," the old man said.'])))
    assert facts.objection("The man said, \u201cIt is a very fine plan.\u201d") is None
    assert facts.objection('"It is a fine plan," the man said.') == "changed a quotation"
    assert facts.objection("It is a very fine plan, the man said.") == "changed a quotation"
    text = 'The nail is 3" long. "It was good. The meal was fine. We left," he said. "So dull," she said. It was bad.'
    module = lit_ctg.load(trained("lingconv/paraphrase"))
    for faithful, kept in ((True, [False, True, True, True, False, False]), (False, [False] * 6)):
        sentences = _split(module, module.rows(text, faithful=faithful)[0])
        assert ["quotation" in str(sentence.unchanged) for sentence in sentences] == kept


def test_a_paraphrase_may_drop_an_ending_but_not_break_off(extractor):
    facts = Facts(next(extractor.parse(["They approved the plan after months of heated debate."])))
    assert facts.objection("They approved the plan.") is None
    for ending in ("the plan after months of heated.", "the plan after.", "."):
        assert facts.objection(f"They approved {ending}") == "broke off"


def test_english_as_people_write_it(extractor):
    assert (
        tidy("why do n't i like london , really", {"london": "London", "i": "I"}) == "Why don't I like London, really?"
    )
    assert tidy("it costs $ 5 . that 's a lot", {}) == "It costs $5. That's a lot."
    assert tidy("tea -lrb- green -rrb- is good", {}) == "Tea (green) is good."
    assert tidy(SENTENCES[3], {}) == SENTENCES[3]
    assert all(map(is_english, SENTENCES))
    assert not any(map(is_english, ["El gato está en la casa.", "Der Hund schläft im Garten.", "Привет, мир"]))
    text = '# A title\r\n\r\n- Dr. Lee came. "He left!" We\n  stayed.\n2. Then it rained.  \n'
    assert [text[start:end] for start, end in sentence_spans(text)] == [
        *("A title", "Dr. Lee came.", '"He left!"', "We\n  stayed.", "Then it rained.")
    ]
    short = shortened(next(extractor.parse([SENTENCES[1]])))
    assert ". They sailed" in short
    assert "Spain" in short


def scripted(module, monkeypatch, write):
    def decode(drafts):
        yield ()
        for number, draft in enumerate(drafts):
            draft.text, draft.finish_reason, draft.tokens = write(draft.sentence.source, number), "stop", [5, 0]
        return drafts

    monkeypatch.setattr(module, "decode", decode)
    monkeypatch.setattr(module, "same_meaning", lambda drafts: [0.5 if "fish" in draft.text else 1 for draft in drafts])


def test_selection_returns_the_nearest_faithful_candidate_and_samples_differ(module, monkeypatch):
    texts = ["The big cat sat down.", "The big fish sat down quietly.", "A cat sat.", "The big cat did not sit."]
    scripted(module, monkeypatch, lambda _, number: texts[number % 4])
    results = module.generate("The cat sat.", "The big dog ran off quickly.", candidates=4, num_samples=3)
    assert [result.text for result in results] == [texts[0], texts[2], "The cat sat."]
    report = results[0].columns["sentences"][0]
    assert report["errors"]["words"] == pytest.approx(-1 / float(module.scale.deviation[3]), abs=1e-3)
    assert report["attribute_error"] == pytest.approx(np.mean(np.square(list(report["errors"].values()))), abs=1e-2)
    assert [entry["refused"] for entry in report["trace"]] == [None, None, "changed the meaning", "changed a negation"]
    assert results[2].columns["unchanged"] == 1
    aims = [result.columns["sentences"][0]["target"] for result in module.generate("The cat sat.", num_samples=3)]
    assert len({json.dumps(aim) for aim in aims}) == 3


def test_layout_is_kept_and_a_bad_row_fails_alone(module, monkeypatch):
    scripted(module, monkeypatch, lambda source, _: source.replace("enormous", "big").replace("7", "8"))
    page = "# Enormous news\n\n- The enormous dog ran. It has 7 legs.\n\n  El gato está en la casa.\n"
    results = module.generate(
        [page, " ", "Der Hund schläft im Garten.", "the word " * 80], level="simpler", candidates=1
    )
    assert results[0].text == page.replace("enormous", "big")
    reasons = [report["unchanged"] for report in results[0].columns["sentences"]]
    assert reasons[1] is None
    assert "changed a number" in reasons[2]
    assert "English" in reasons[3]
    for result, cause in zip(results[1:], ("empty", "English", "limit for a sentence is 100"), strict=True):
        assert result.finish_reason == "error"
        assert cause in result.error


@pytest.mark.parametrize(
    ("kind", "injection"), [(LingConv, "countdown"), (LingConv, "prefix"), (AttributeFudge, "none")]
)
def test_the_target_matters_and_the_batch_does_not(models, scale, kind, injection):
    module = build(models, scale, kind, injection=injection)
    options = {"max_new_tokens": 8, "faithful": False, "quality_control": "none", "strength": 5}
    one, many = (module.generate(SENTENCES, SENTENCES[1], batch_size=size, **options) for size in (1, 8))
    assert [row.text for row in one] == [row.text for row in many]
    assert [row.text for row in one] != [row.text for row in module.generate(SENTENCES, SENTENCES[0], **options)]


def test_a_checkpoint_holds_its_word_lists_and_its_checkers(models, reviews, tmp_path):
    (ages := tmp_path / "ages.csv").write_text("Word,Age\ncat,3\ncat,5\nsit,2.5\ndog,\n")
    cli(
        "fit", *tiny_recipe("lingconv/paraphrase", models, reviews, tmp_path / "run", **{"model.extraction.ages": ages})
    )
    ages.unlink()
    for stage in ("discriminator", "semantic"):
        own = weights(tmp_path / "run/stages" / stage)
        torch.testing.assert_close({name: weights(tmp_path / "run")[name] for name in own}, own, rtol=0, atol=0)
    module = lit_ctg.load(tmp_path / "run/checkpoints/last.ckpt")
    assert module.measure(["The cat sat."])[0]["age_of_acquisition"] == 6.5
    assert module.provenance()["extractor"]["age_of_acquisition"].startswith("own list")
    assert "stand-in" in Extractor().identity["age_of_acquisition"]
    assert len(module.measure(["The cat sat."], exact=False)[0]) == COUNT


def test_a_missing_spacy_model_gives_the_install_line(monkeypatch):
    monkeypatch.setattr(extraction, "PIPELINE", "en_absent")
    with pytest.raises(lit_ctg.UserError, match="python -m spacy download en_absent"):
        extraction.pipeline.__wrapped__()


def test_the_commands(trained, models, reviews, tmp_path):
    checkpoint = ["--ckpt_path", trained("lingconv/paraphrase")]
    assert "-7.655" in cli("attributes", "--text", "The cat sat.")
    cli("attributes", "--input", reviews, "--output", tmp_path / "a.jsonl")
    assert rows_of(tmp_path / "a.jsonl")[0]["words"] == 12
    shown = cli("generate", *checkpoint, "--prompt", "The cat sat.", "--targets", "words=900", "--show_attributes")
    assert all(part in shown for part in ("[corrected] words: 900", "[unchanged]", "reading_time"))
    assert "only one of" in refusal("generate", *checkpoint, "--prompt", "A.", "--level", "simpler", "--epsilon", 1)

    (tmp_path / "in.txt").write_text(page := "A title\n\nThe café was good. It was big.\n", encoding="utf-16")
    cli("rewrite", *checkpoint, "--input", tmp_path / "in.txt", "--output", tmp_path / "out.txt", "--level", "simpler")
    assert (tmp_path / "out.txt").read_text(encoding="utf-8") == page
    assert len(json.loads((tmp_path / "out.txt.sentences.json").read_text())) == 3

    rows = [{"prompt": SENTENCES[at], "text": SENTENCES[at + 1], "reference": SENTENCES[at + 1]} for at in range(4)]
    judges = ["--bertscore_model", models.encoder, "--bertscore_layer", 1, "--embedding_model", models.encoder]
    cli(
        "scorecard",
        *checkpoint,
        "--input",
        write_rows(tmp_path / "ours.jsonl", rows),
        *judges,
        "--output",
        tmp_path / "report",
    )
    found = json.loads((tmp_path / "report/metrics.json").read_text())
    assert found["ours"]["target_error"]["value"] == found["copy"]["source_distance"]["value"] == 0
    assert found["copy"]["target_error"]["value"] == pytest.approx(found["reference"]["source_distance"]["value"])
    assert found["copy"]["unchanged"]["value"] == 1
