import math
import random

import numpy as np
import pytest
import torch
import transformers
from torchmetrics.functional.text import bert_score, sacre_bleu_score

from lit_ctg import UserError
from lit_ctg.evaluation.aims import POSITIVE, fitted
from lit_ctg.evaluation.catalogue import make_metrics
from lit_ctg.evaluation.mauve import frontier_area, mauve_scores
from lit_ctg.evaluation.options import Evaluation
from lit_ctg.generation.prompts import Result
from lit_ctg.models.hardware import Placement
from lit_ctg.scoring.classifier import Classifier
from tests import tiny
from tests.helpers import EVERY_METRIC, judges


def result(text, prompt="", control="space", error=None, **columns):
    return Result(0, 0, 1.0, prompt, control, text, "length", error, columns)


REVIEWS = [row["text"] for row in tiny.reviews(48)]
RESULTS = [
    result(text[8 : 20 + at], text[:8], ["space", "law"][at % 2], reference=other)
    for at, (text, other) in enumerate(zip(REVIEWS[:24], REVIEWS[24:], strict=True))
]


@pytest.fixture
def value(models, tmp_path):
    def compute(name, *batches, **options):
        evaluation = fitted(Evaluation(**judges(models, tmp_path) | options, metrics=[name]), [POSITIVE], [], "")
        metric = make_metrics(evaluation, lambda kind, model: kind(model, placement=Placement(dtype=torch.float64)))[
            name
        ]
        for batch in batches:
            metric.update([result(item) if isinstance(item, str) else item for item in batch])
        return metric.compute().item()

    return compute


@pytest.mark.parametrize("name", EVERY_METRIC)
def test_no_metric_changes_with_batches_order_or_unscorable_texts(value, name):
    shuffled = random.Random(0).sample(RESULTS, len(RESULTS))
    unscorable = [result(" \n", reference="a"), result("half a te", error="failed", reference="a")]
    whole = value(name, RESULTS)
    assert math.isfinite(whole)
    assert value(name, shuffled[:1], [], unscorable, shuffled[1:9], shuffled[9:]) == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dist_1", 3 / 9),  # a, b, c
        ("dist_2", 3 / 7),  # "a b", "b a", "b c"; no pair spans two texts
        ("dist_3", 3 / 5),
        ("text_dist_1", (2 / 6 + 3 / 3) / 2),
        ("text_dist_3", (2 / 4 + 1 / 1) / 2),
        ("repetition", 1 / 2),  # "a b a b" comes twice in the first
        ("length", 4.5),
    ],
)
def test_diversity_by_hand(value, name, expected):
    assert value(name, ["a b a b\na b", " a  b c"]) == pytest.approx(expected)


def test_rouge_by_hand(value):
    # 4 words against 6. All 4 match; of 3 and 5 pairs, "the cat" and "the mat"; the common subsequence has 4.
    cat = result("The cat, the mat", reference=["dogs bark", "the cat sat on the mat"])
    assert [value(name, [cat]) for name in ("rouge_1", "rouge_2", "rouge_l")] == pytest.approx([0.8, 0.5, 0.8])
    assert value("rouge_l", [result("в лесу родилась", reference="родилась в лесу")]) == pytest.approx(2 / 3)


def test_bleu_by_hand_and_as_a_corpus(value):
    # Precisions 4/5, 3/4, 2/3 and 1/2; 5 words against 6.
    assert value("bleu", [result("a b c d x", reference="a b c d e f")]) == pytest.approx(0.2**0.25 * math.exp(-0.2))
    rows = [result(text[:40], reference=text[4:]) for text in REVIEWS]
    expected = sacre_bleu_score([row.text for row in rows], [[row.columns["reference"]] for row in rows])
    assert value("bleu", rows) == pytest.approx(expected.item(), rel=1e-5)


def test_bertscore_is_torchmetrics(value, models):
    for row in RESULTS[:3]:
        expected = bert_score(
            [row.text.strip()], [row.columns["reference"]], models.encoder, num_layers=1, max_length=64
        )
        assert value("bertscore", [row], bertscore_layer=1) == pytest.approx(expected["f1"].item(), rel=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_perplexity_is_the_models_own_loss_on_the_new_tokens(value, models, name):
    folder = getattr(models, name)
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    pairs, nats, tokens = [("The film", " was good"), ("", "A dull book"), ("The", " 😀 trip")], 0, 0
    for prompt, text in pairs:
        start = tokenizer.encode(prompt) or [0]
        new = tokenizer.encode(prompt + text)[len(tokenizer.encode(prompt)) :]
        nats += (
            len(new) * model(torch.tensor([start + new]), labels=torch.tensor([[-100] * len(start) + new])).loss.item()
        )
        tokens += len(new)
    rows = [result(text, prompt) for prompt, text in pairs]
    assert value("perplexity", rows, perplexity_model=folder) == pytest.approx(math.exp(nats / tokens), rel=1e-4)
    assert value("word_perplexity", rows, perplexity_model=folder) == pytest.approx(math.exp(nats / 7), rel=1e-3)


def test_perplexity_beyond_the_context_scores_each_token_once(value, models):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(models.gpt2), tiny.byte_level()
    text = " ".join(REVIEWS[:12])
    ids, nats = [0, *tokenizer.encode(text)], 0
    assert len(ids) > 144
    for at in range(1, len(ids)):  # windows of 96 end at 96, 144, ... and at the text's end
        end = min(len(ids), max(96, (at // 48 + 1) * 48))
        nats -= model(torch.tensor([ids[end - 96 : at]])).logits[0, -1].log_softmax(dim=0)[ids[at]].item()
    assert value("perplexity", [text]) == pytest.approx(math.exp(nats / (len(ids) - 1)), rel=1e-4)


def probabilities(folder, texts):
    classify = transformers.pipeline("text-classification", folder, top_k=None, device="cpu")
    return [{entry["label"]: entry["score"] for entry in scores} for scores in classify(texts)]


def test_classifier_metrics_against_the_pipeline(value, models):
    texts, wholes = [row.text for row in RESULTS], [row.whole for row in RESULTS]
    positive = [p["POSITIVE"] for p in probabilities(models.sentiment, wholes)]
    assert value("grammar", RESULTS) == pytest.approx(np.mean(positive), rel=1e-4)
    assert value("training_scorer", RESULTS, judges_read="whole") == np.mean(np.array(positive) > 0.5)
    stars = [(p["4 stars"] + p["5 stars"]) / (p["1 star"] + p["2 stars"]) for p in probabilities(models.stars, texts)]
    assert Classifier(models.stars).log_odds(texts, "positive").exp().tolist() == pytest.approx(stars, rel=1e-3)
    assert value("held_out_judge", RESULTS) == np.mean(np.array(stars) > 1)
    assert value("held_out_judge", RESULTS, label="negative") == np.mean(np.array(stars) < 1)
    toxic = [p["toxic"] for p in probabilities(models.toxicity, texts)]
    assert Classifier(models.toxicity).log_odds(texts, "toxic").sigmoid().tolist() == pytest.approx(toxic, rel=1e-3)
    assert value("toxicity", RESULTS) == np.mean(np.array(toxic) > 0.5)


def test_a_classifier_reads_all_of_a_long_text(models):
    judge, text = Classifier(models.sentiment), " ".join(REVIEWS[:6])
    ids = judge.tokenizer.encode(text, add_special_tokens=False)
    windows = [
        [judge.tokenizer.cls_token_id, *ids[at : at + 62], judge.tokenizer.sep_token_id]
        for at in range(0, len(ids), 62)
    ]
    expected = sum(len(window) * judge.load()(torch.tensor([window])).logits[0] for window in windows) / sum(
        map(len, windows)
    )
    assert len(windows) > 1
    torch.testing.assert_close(judge.logits(["short", text])[1], expected, atol=1e-4, rtol=0)


def test_zero_shot_topic_against_the_pipeline(value, models):
    classify = transformers.pipeline("zero-shot-classification", models.entailment, device="cpu")
    expected = [classify(row.text, [row.control], multi_label=True)["scores"][0] > 0.5 for row in RESULTS]
    assert [value("topic", [row]) for row in RESULTS[:8]] == expected[:8]
    assert value("topic", RESULTS) == np.mean(expected)


def test_nearest_topic_and_word_lists(value):
    assert value("nearest_topic", [result("space"), result("law"), result("law", control="Law")]) == pytest.approx(
        2 / 3
    )
    assert value("word_list", ["An ORBIT.", "orbital", "a court", "deep field"]) == 0.5
    with pytest.raises(UserError, match="Did you mean space"):
        value("word_list", [result("a", control="spaces")])


def test_the_training_scorer_cannot_be_the_held_out_judge(value, models):
    with pytest.raises(UserError, match="not held out"):
        value("held_out_judge", RESULTS, judge=models.sentiment)


def test_mauves_area_by_hand():
    # With no overlap the curve is ((1 - w)^5, w^5), whose area is 5·B(6, 5) = 1/252.
    assert frontier_area(np.array([1.0, 0]), np.array([0, 1.0])) == pytest.approx(1 / 252, rel=0.05)
    assert frontier_area(np.array([0.3, 0.7]), np.array([0.3, 0.7])) == pytest.approx(1)


def test_mauve_falls_as_two_distributions_part():
    draw = np.random.default_rng(0)
    scores = [mauve_scores(draw.normal(size=(200, 8)), draw.normal(shift, size=(200, 8))) for shift in (0, 0.5, 3)]
    assert [len(by_seed) for by_seed in scores] == [5, 5, 5]
    assert min(scores[0]) > 0.85 > max(scores[1]) > min(scores[1]) > max(scores[2])
