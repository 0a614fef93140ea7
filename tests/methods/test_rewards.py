"""Each kind of reward against an outside reference, and what a bad one does to a run."""

import json
import math

import pytest
import torch
import transformers

import lit_ctg
from lit_ctg import UserError
from lit_ctg.generation.prompts import Result
from lit_ctg.scoring.rewards import Reward
from lit_ctg.scoring.scorer import Scorer
from lit_ctg.training.controller import Controller
from tests.helpers import VOWELS, cli, refusal, shell, tiny_recipe

TEXTS = [" good, GOOD and deep field.", " goodness", ""]
RESULTS = [
    Result(at, 0, 1, "It was great", topic, text, "length")
    for at, (text, topic) in enumerate(zip(TEXTS, "abc", strict=True))
]


def scores(**reward):
    return Scorer(Reward(**reward), lambda kind, name: kind(name))(RESULTS).tolist()


def test_a_word_list_counts_different_whole_words(tmp_path):
    words = ["good", "deep field", "great", "c++"]
    assert scores(words=words, reads="text") == pytest.approx([math.log(3), 0, 0])
    (tmp_path / "words.txt").write_bytes("\r\n".join([*words, "", " "]).encode("utf-8-sig"))
    assert scores(words=str(tmp_path / "words.txt")) == pytest.approx([math.log(4), math.log(2), math.log(2)])


def test_a_description_is_the_zero_shot_pipelines_score(models):
    pipeline = transformers.pipeline("zero-shot-classification", models.entailment)
    expected = [
        pipeline(result.whole, [result.control], hypothesis_template="It is {}.", multi_label=True)["scores"][0]
        for result in RESULTS
    ]
    found = scores(description="It is {control}.", zero_shot_model=models.entailment)
    assert torch.tensor(found).sigmoid().tolist() == pytest.approx(expected, abs=1e-4)


def test_rewards_add_by_their_weights(models):
    parts = [
        {"function": "tests.helpers.vowels", "reads": "text", "weight": -0.5},
        {"words": ["goodness"], "weight": 2},
    ]
    alone = scores(classifier=models.sentiment)
    expected = [3 * alone[0] - 0.5 * 7, 3 * alone[1] - 0.5 * 3 + 2 * math.log(2), 3 * alone[2]]
    assert scores(classifier=models.sentiment, weight=3, plus=parts) == pytest.approx(expected, abs=1e-4)


def crashes(texts):
    return [1 / len(text.partition("was")[2]) for text in texts]


def not_finite(texts):
    return [math.nan for _ in texts]


def too_few(texts):
    return [1.0]


def constant(texts):
    return [1.0] * len(texts)


@pytest.mark.parametrize("config", ["critic/sentiment", "critic/ppo"])
@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        ({"function": f"{__name__}.crashes"}, "ZeroDivisionError"),
        ({"function": f"{__name__}.not_finite"}, "not finite: nan"),
        ({"function": f"{__name__}.too_few"}, "1 numbers for 2 texts"),
        ({"function": f"{__name__}.constant"}, "same reward"),
        ({"function": "no_such_module.score"}, "Cannot import"),
        ({"words": "[a]", "description": "It is."}, "both description and words"),
        ({"description": "It is {control}."}, "{control}"),
    ],
)
def test_a_bad_reward_stops_the_run_with_the_cause(config, reward, cause, models, reviews, tmp_path):
    options = {f"model.reward.{key}": value for key, value in reward.items()}
    assert cause in refusal("fit", *tiny_recipe(config, models, reviews, tmp_path, **options))
    assert not list(tmp_path.rglob("*.ckpt"))


@pytest.mark.parametrize("config", ["critic/sentiment", "critic/ppo"])
def test_a_penalty_that_no_rollout_has_earned_yet_does_not_stop_the_run(config, models, reviews, tmp_path, capsys):
    options = {"model.reward.plus": '[{"words": ["zebra"], "weight": -1}]', "data.shard_size": 20}
    options = options if config == "critic/sentiment" else {"model.reward.plus": options["model.reward.plus"]}
    cli("fit", *tiny_recipe(config, models, reviews, tmp_path, **options))
    assert "same reward from the word list" in capsys.readouterr().err
    assert (tmp_path / "checkpoints/last.ckpt").exists()


def test_a_saved_function_runs_only_when_the_user_names_it(models, reviews, tmp_path):
    cli("fit", *tiny_recipe("critic/sentiment", models, reviews, tmp_path, **VOWELS))
    checkpoint, output = tmp_path / "checkpoints/last.ckpt", tmp_path / "out.jsonl"
    cli("generate", "--ckpt_path", checkpoint, "--prompt", "The", "--output", output)
    with pytest.raises(UserError, match=r"--plugin tests\.helpers"):
        Controller.load_from_checkpoint(checkpoint).scorer(RESULTS)
    given = Controller.load_from_checkpoint(checkpoint, reward={"function": "tests.helpers.vowels", "reads": "text"})
    assert given.scorer(RESULTS).tolist() == [7, 3, 0]
    evaluate = ["evaluate", "--input", output, "--metrics", "training_scorer", "--output", tmp_path / "report"]
    assert "--plugin tests.helpers" in refusal(*evaluate)
    shell(*evaluate, "--plugin", "tests.helpers")
    found = json.loads((tmp_path / "report/metrics.json").read_text())["out"]["training_scorer"]["value"]
    assert found == sum(map(json.loads(output.read_text())["text"].count, "aeiou"))


def test_labelled_examples_train_the_scorer_that_then_rewards(trained):
    checkpoint = trained("critic/examples")
    scorer = checkpoint.parents[1] / "stages/scorer"
    assert lit_ctg.load(checkpoint).reward.classifier == str(scorer / "model")
    exported = transformers.AutoModelForSequenceClassification.from_pretrained(scorer / "model")
    weights = torch.load(scorer / "checkpoints/last.ckpt")["state_dict"]
    torch.testing.assert_close(exported.classifier.weight, weights["model.classifier.weight"])


def test_a_later_stages_bad_option_is_refused_before_the_scorer_trains(models, reviews, tmp_path):
    recipe = tiny_recipe("critic/examples", models, reviews, tmp_path / "run", **{"model.reward.label": "nope"})
    assert "no label nope" in refusal("fit", *recipe)
    assert not (tmp_path / "run").exists()


def test_a_judge_that_was_a_reward_is_not_held_out(trained, models, tmp_path):
    output = tmp_path / "out.jsonl"
    cli("generate", "--ckpt_path", trained("critic/topic"), "--prompt", "The", "--control", "law", "--output", output)
    judge = ["--metrics", "held_out_toxicity", "--zero_shot_model", models.entailment]
    assert "not held out" in refusal("evaluate", "--input", output, *judge, "--output", tmp_path / "report")
