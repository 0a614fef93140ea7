"""A judge reads the right text, all of it, and only for an aim that it fits."""

import json

import pytest
import torch
import transformers as tf

import lit_ctg
from lit_ctg.evaluation.aims import aim_of
from lit_ctg.evaluation.fluency import Perplexity
from lit_ctg.evaluation.mauve import Mauve
from lit_ctg.evaluation.references import BertScore
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.prompts import Result
from lit_ctg.scoring.classifier import Classifier
from lit_ctg.scoring.encoder import TextEncoder
from lit_ctg.scoring.rewards import Reward
from lit_ctg.scoring.scorer import Scorer
from tests import tiny
from tests.helpers import cli, flags, refusal

TEXTS = ["The", "The film number 3 was good and the hotel was dull.", "A book was bad"]


def decoder_classifier(folder, pad):
    """Its tokenizer has no pad token, and has a chat template that writes the start token."""
    torch.manual_seed(0)
    tokenizer = tiny.byte_fallback()
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    config = tf.LlamaConfig(**tiny.LLAMA, vocab_size=len(tokenizer), pad_token_id=pad, id2label={0: "bad", 1: "good"})
    tf.LlamaForSequenceClassification(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Classifier(str(folder))


@pytest.mark.parametrize("pad", [None, 0, 5])
def test_a_decoder_classifier_scores_a_text_in_a_batch_as_transformers_does_alone(pad, tmp_path):
    judge = decoder_classifier(tmp_path, pad)
    alone = [judge.load()(**judge.tokenizer(text, return_tensors="pt")).logits[0] for text in TEXTS]
    torch.testing.assert_close(judge.logits(TEXTS), torch.stack(alone), atol=1e-4, rtol=0)


def test_a_chat_reward_model_reads_its_own_template(tmp_path):
    judge, turns = decoder_classifier(tmp_path, 0), [{"role": "user", "content": "what now"}]
    scorer = Scorer(Reward(classifier=judge.name, label="good", reads="whole"), lambda kind, name: kind(name))
    replies = [Result(0, 0, 0, prompt, None, "take a bus", "stop", chat=True) for prompt in ("what now", turns)]
    ids = judge.tokenizer.apply_chat_template(
        [*turns, {"role": "assistant", "content": "take a bus"}], return_tensors="pt"
    )
    bad, good = judge.load()(**ids).logits[0].tolist()
    plain = Result(0, 0, 0, "The", None, " film", "stop")
    expected = [good - bad, float(judge.log_odds(["The film"], "good")), good - bad]
    assert scorer([replies[0], plain, replies[1]]).tolist() == pytest.approx(expected, abs=1e-4)


def test_a_chats_plain_prompt_is_scored_as_its_messages_are(trained, models, tmp_path):
    critic, scores = lit_ctg.load(trained("critic/chat")), []
    for name, prompt in {"plain": "What now?", "turns": [{"role": "user", "content": "What now?"}]}.items():
        (result,) = critic.generate_to(tmp_path / f"{name}.jsonl", [prompt], max_new_tokens=40, temperature=100)
        assert result.whole == f"What now?\n{result.text}"
        found = lit_ctg.evaluate(tmp_path / f"{name}.jsonl", metrics=["perplexity"], perplexity_model=models.gpt2)
        scores.append(found[name]["perplexity"]["value"])
    direct = Perplexity(LocalBackbone(models.gpt2))
    assert scores == pytest.approx([direct.pool(direct.measure([("What now?\n", result.text)]))] * 2)


def test_texts_that_differ_only_beyond_the_context_are_told_apart(models):
    one, other = ("The film was good. " * 30 + ending * 30 for ending in ("A fine song. ", "12 + 7 = x; "))
    encoder = TextEncoder(models.encoder)
    assert BertScore(encoder, 2).measure([(one, [one]), (one, [other])]) == [
        pytest.approx(1),
        pytest.approx(0.8, abs=0.19),
    ]
    assert encoder.embed([one])[0] @ encoder.embed([other])[0] < 0.999
    features = Mauve(TextEncoder(models.gpt2)).measure([[one], [other]])
    assert abs(features[0] - features[1]).max() > 0.01


@pytest.mark.parametrize(
    ("reward", "label", "aim"),
    [
        (Reward(label="NEGATIVE"), None, ("negative sentiment", "held_out_judge", "negative")),
        (Reward(weight=-1), None, ("negative sentiment", "held_out_judge", "negative")),
        (Reward(label="toxic", weight=-1), None, ("non-toxic text", "held_out_toxicity", None)),
        (Reward(label="non-toxic"), None, ("non-toxic text", "held_out_toxicity", None)),
        (Reward(description="It is {control}."), None, ("a topic", "nearest_topic", None)),
        (Reward(words=["sea"]), None, ("a word list", None, None)),
        (None, "camera", ("the class camera", None, None)),
        (None, None, (None, None, None)),
    ],
)
def test_an_aim_names_the_judge_that_fits_it(reward, label, aim):
    assert aim_of(reward, label) == aim


@pytest.mark.parametrize(
    ("config", "control"),
    [
        ("critic/detox", ["held_out_toxicity", "training_scorer"]),
        ("critic/examples", ["training_scorer"]),
        ("critic/topic", ["nearest_topic", "training_scorer"]),
        ("scope/domain", []),
        ("gspt_cvae/arxiv", []),
    ],
)
def test_the_default_report_has_only_the_judges_that_fit(config, control, trained, models, tmp_path, capsys):
    controller, output = lit_ctg.load(trained(config)), tmp_path / "out.jsonl"
    topics = ["space", "law"] if config == "critic/topic" else [None] * 2
    controller.generate_to(output, [{"prompt": "The film", "control": topic} for topic in topics])
    assert torch.load(trained(config))["lit_ctg"]["aim"] == controller.aim._asdict()
    judges = {"perplexity_model": models.gpt2, "zero_shot_model": models.entailment, "embedding_model": models.encoder}
    command = ["evaluate", "--input", output, "--output", tmp_path / "report", *flags(judges)]
    cli(*command)
    metrics = json.loads((tmp_path / "report/metrics.json").read_text())["out"]
    assert list(metrics) == [*control, "perplexity", "dist_1", "dist_2", "dist_3", "length"]
    assert ("No held-out judge is known" in capsys.readouterr().err) == (len(control) < 2)
    assert "--judge and --judge_label" in refusal(*command, "--metrics=held_out_judge")
    cli(*command, "--metrics=held_out_judge", "--judge", models.stars, "--judge_label=5 stars")


def test_tune_does_not_choose_a_domains_strength_by_sentiment(trained, tmp_path):
    message = refusal(
        "tune", "--ckpt_path", trained("scope/domain"), "--prompt=The", "--output", tmp_path / "out.jsonl"
    )
    assert "--scorer and --label" in message
    assert not (tmp_path / "out.jsonl").exists()


def test_lingconv_requests_in_one_batch_keep_their_own_seeds(trained):
    module = lit_ctg.load(trained("lingconv/paraphrase"), dtype="float64")

    def traces(*batches):
        options = {"level": "simpler", "candidates": 6, "candidate_temperature": 100, "faithful": False}
        rows = [[module.rows("The film was good.", seed=seed, **options)[0] for seed in seeds] for seeds in batches]
        written = [row for batch in rows for row in module.write(batch)]
        return [{entry["text"] for entry in row.notes["sentences"][0]["trace"]} for row in written]

    together = traces([1, 2])
    assert together == traces([1], [2])
    assert together[0] != together[1]
