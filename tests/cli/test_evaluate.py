import csv
import json
from html.parser import HTMLParser

import pytest

import lit_ctg
from lit_ctg.evaluation import legend
from lit_ctg.evaluation.tuning import Trial, strongest
from lit_ctg.models.pretrained import Pretrained
from lit_ctg.scoring.classifier import Classifier
from lit_ctg.training.module import BaseModule
from tests import tiny
from tests.helpers import EVERY_METRIC, cli, flags, judges, refusal, rows_of, shell, tiny_recipe, write_rows

MARKUP = '</div><script>alert(1)</script><img src="x">'


def report(folder, name="metrics"):
    return json.loads((folder / f"{name}.json").read_text())


def texts(path, *rows, **columns):
    return write_rows(path, [{"prompt": f"p{at}", "text": text, **columns} for at, text in enumerate(rows)])


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def prompts(tmp_path):
    rows = [
        {"prompt": row["text"][:18], "reference": row["text"][18:], "kind": row["label"]} for row in tiny.reviews(20)
    ]
    return write_rows(tmp_path / "prompts.jsonl", rows)


def test_every_metric_from_generate_to_report(checkpoint, prompts, models, tmp_path):
    cli(
        "generate",
        "--ckpt_path",
        checkpoint,
        "--input",
        prompts,
        "--strength",
        "0,30",
        "--max_new_tokens",
        40,
        "--output",
        tmp_path / "ours.jsonl",
    )
    options = flags(
        judges(models, tmp_path) | {"metrics": ",".join(EVERY_METRIC), "topic": "space", "group_by": "kind"}
    )
    printed = cli("evaluate", "--input", tmp_path / "ours.jsonl", *options, "--output", tmp_path / "report")
    metrics, details = report(tmp_path / "report"), report(tmp_path / "report", "details")
    assert list(metrics) == ["ours@0", "ours@30"]
    assert list(metrics["ours@30"]) == EVERY_METRIC
    assert all(
        figure["low"] <= figure["value"] + 1e-9 <= figure["high"] + 2e-9 for figure in metrics["ours@30"].values()
    )
    gain = metrics["ours@30"]["length"]["value"] - metrics["ours@0"]["length"]["value"]
    assert details["differences"]["ours@30"]["length"]["value"] == pytest.approx(gain)
    assert (details["judges"]["held_out_judge"]["model"], details["judges"]["held_out_judge"]["label"]) == (
        models.stars,
        "positive",
    )
    assert list(details["groups"]) == ["kind = negative", "kind = positive"]
    assert float(table(tmp_path / "report" / "table.csv")[1]["perplexity"]) == metrics["ours@30"]["perplexity"]["value"]
    assert "ours@30" in printed
    assert "<svg" in (tmp_path / "report" / "report.html").read_text()


def test_empty_and_failed_texts_are_counted_and_not_scored(tmp_path):
    rows = [{"text": "a b"}, {"text": "a b c d"}, {"text": " "}, {"text": None}, {"text": "a", "error": "timed out"}]
    other = tmp_path / "other.csv"
    other.write_text("Prompt;Completion\np;one\nq;\n")
    cli(
        "evaluate",
        "--input",
        write_rows(tmp_path / "a.jsonl", rows),
        other,
        "--metrics",
        "length",
        "--output",
        tmp_path / "out",
    )
    found = [
        [row[name] for name in ("length", "texts", "empty", "failed")] for row in table(tmp_path / "out" / "table.csv")
    ]
    assert found == [["3.0", "5", "1", "2"], ["1.0", "2", "1", "0"]]


def test_seeds_give_a_mean_and_a_spread(tmp_path):
    files = [texts(tmp_path / f"ours-seed{n}.jsonl", "a " * n) for n in (1, 2, 6)]
    cli("evaluate", "--input", *files, "--metrics", "length", "--output", tmp_path / "out")
    assert report(tmp_path / "out", "details")["seeds"] == {
        "ours": {"length": {"mean": 3, "sd": pytest.approx(7**0.5), "seeds": 3}}
    }


def test_a_new_system_costs_only_itself_and_one_model_is_loaded_at_a_time(models, tmp_path, monkeypatch):
    scored, loaded, logits, load = [], [], Classifier.logits, Pretrained.load

    def load_alone(self):
        assert not any("model" in vars(other) for other in loaded)
        loaded.append(self)
        return load(self)

    monkeypatch.setattr(
        Classifier, "logits", lambda self, texts, *more: scored.extend(texts) or logits(self, texts, *more)
    )
    monkeypatch.setattr(Pretrained, "load", load_alone)
    first, second = texts(tmp_path / "a.jsonl", "cache one", "cache two"), texts(tmp_path / "b.jsonl", "cache three")
    command = ["evaluate", *flags(judges(models, tmp_path)), "--output", tmp_path / "out"]
    cli(*command, "--metrics", "perplexity,held_out_judge,word_perplexity", "--input", first)
    assert len(loaded) == 2
    cli(*command, "--metrics", "held_out_judge", "--input", first, second)
    assert scored == ["cache one", "cache two", "cache three"]
    cli(*command, "--metrics", "held_out_judge", "--input", second, "--label", "negative")
    assert len(scored) == 4


def test_texts_and_names_stay_text_in_every_export(models, tmp_path):
    path = texts(tmp_path / "=1+1 <b>$a_b$&%.jsonl", MARKUP, "b", kind=MARKUP)
    options = flags(judges(models, tmp_path))
    cli("evaluate", "--input", path, *options, "--group_by", "kind", "--output", tmp_path / "out")
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed((tmp_path / "out" / "report.html").read_text())
    assert not {"script", "img", "b", "link"} & {tag for tag, _ in tags}
    assert all(
        value.startswith("#") for _, given in tags for name, value in given.items() if name.endswith(("src", "href"))
    )
    assert table(tmp_path / "out" / "table.csv")[0]["system"] == "'=1+1 <b>$a_b$&%"
    assert r"=1+1 $<$b$>$\$a\_b\$\&\% &" in (tmp_path / "out" / "table.tex").read_text()


def test_what_cannot_be_evaluated_is_refused(checkpoint, prompts, tmp_path):
    (tmp_path / "sub").mkdir()
    command = ["evaluate", "--input", texts(tmp_path / "a.jsonl", "a"), "--output", tmp_path / "out"]
    assert "Two inputs are named a" in refusal(*command, "--input", texts(tmp_path / "sub" / "a.jsonl", "b"))
    assert "`reference` column" in refusal(*command, "--metrics", "bleu")
    assert "Did you mean dist_2?" in refusal(*command, "--metrics", "dist2")
    assert "Unknown column" in refusal(*command, "--metrics", "length", "--group_by", "domain")
    (tmp_path / "sub" / "metrics.json").write_text("{}")
    assert "other than a report" in refusal(*command, "--output", tmp_path / "sub")
    cli("generate", "--ckpt_path", checkpoint, "--input", prompts, "--output", tmp_path / "cut.jsonl")
    write_rows(tmp_path / "cut.jsonl", rows_of(tmp_path / "cut.jsonl")[:3])
    assert "3 of its 20 rows" in refusal(*command, "--input", tmp_path / "cut.jsonl")
    assert not (tmp_path / "out").exists()


def test_ratings_go_out_blind_and_come_back_by_system(tmp_path):
    files = [
        texts(tmp_path / "ours.jsonl", *(f"good {n}" for n in range(9))),
        texts(tmp_path / "theirs.jsonl", *(f" =bad {n}" for n in range(9))),
    ]
    sheet = tmp_path / "sheet.csv"
    cli("ratings", "--input", *files, "--prompts", 6, "--output", sheet)
    rows = table(sheet)
    assert not any(name in sheet.read_text() for name in ("ours", "theirs"))
    assert sorted(row["text"][:3] for row in rows) == ["'=b"] * 6 + ["goo"] * 6
    assert len({row["text"][:3] for row in rows[:6]}) == 2
    assert "may hold ratings" in refusal("ratings", "--input", *files, "--output", sheet)

    def rate(name, good, bad):  # as a spreadsheet in Germany saves it
        with (tmp_path / name).open("w", encoding="cp1252", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=";")
            writer.writeheader()
            writer.writerows(row | {"fluency": good if "good" in row["text"] else bad} for row in rows[::-1])
        return tmp_path / name

    command = ["evaluate", "--input", *files, "--metrics", "length", "--output", tmp_path / "out", "--ratings"]
    cli(*command, rate("first.csv", "5", "1"), rate("second.csv", "4,5", ""))
    assert [values["rated_fluency"]["value"] for values in report(tmp_path / "out").values()] == [4.75, 1]
    assert "Give a number" in refusal(*command, rate("third.csv", "great", "1"))


def test_tuning_takes_the_most_control_that_is_allowed():
    trials = [Trial(0.5, 0.9, {}, True), Trial(1, 0.9, {}, True), Trial(2, 0.8, {}, True), Trial(4, 1, {}, False)]
    assert strongest(trials).strength == 1
    assert strongest(trials[3:]) is None


def test_tune_keeps_to_its_budget_and_saves_its_choice_as_strength_1(checkpoint, prompts, models, tmp_path):
    options = flags(
        judges(models, tmp_path) | {"ckpt_path": checkpoint, "input": prompts, "output": tmp_path / "trials.jsonl"}
    )
    command = ["tune", *options, "--strength", 0.5, 2, 40, "--max_boost", 1000, "--max_new_tokens", 30]
    assert "No strength" in refusal(*command, "--budget", 0.01)
    cli(
        *("evaluate", "--input", tmp_path / "trials.jsonl", "--metrics", "training_scorer,perplexity,dist_2,length"),
        *(*flags(judges(models, tmp_path)), "--output", tmp_path / "out"),
    )
    metrics = report(tmp_path / "out")
    ratios = {
        name: values["perplexity"]["value"] / metrics["trials@0"]["perplexity"]["value"]
        for name, values in metrics.items()
    }
    cli(*command, "--save", tmp_path / "usual.ckpt")
    usual = lit_ctg.load(tmp_path / "usual.ckpt").generation.strength_unit
    page = (tmp_path / "out/report.html").read_text()
    assert f"trials: strength {usual:g}." in page
    assert "@0 is no control" in page
    assert set(EVERY_METRIC) < legend.MEANINGS.keys()
    budget = 0.9999 * max(ratio for name, ratio in ratios.items() if name != "trials@0")
    cli(*command, "--budget", budget, "--save", tmp_path / "tuned.ckpt")
    chosen = (tuned := lit_ctg.load(tmp_path / "tuned.ckpt")).generation.strength_unit
    assert ratios[f"trials@{chosen:g}"] <= budget
    expected = [row["text"] for row in rows_of(tmp_path / "trials.jsonl") if row["strength"] == chosen]
    assert [result.text for result in tuned.generate(rows_of(prompts))] == expected
    assert "spoil" in refusal(*command, "--split", "test")


def test_the_grammar_recipe_gives_a_judge(trained, models, tmp_path):
    folder = trained("judges/grammar").parents[1] / "model"
    options = {"grammar_model": folder, "grammar_label": "positive", "metrics": "grammar", "output": tmp_path / "out"}
    cli("evaluate", "--input", texts(tmp_path / "a.jsonl", " good"), *flags(options))
    module = BaseModule.load_from_checkpoint(trained("judges/grammar"))
    expected = module.model(**module.reads_with.tokenizer("p0 good", return_tensors="pt")).logits.softmax(dim=1)[0, 1]
    assert report(tmp_path / "out")["a"]["grammar"]["value"] == pytest.approx(expected.item(), rel=1e-4)


def test_every_metric_is_the_same_in_test_under_two_processes_as_in_evaluate(
    checkpoint, prompts, reviews, models, tmp_path
):
    data = tmp_path / "data"
    data.mkdir()
    write_rows(data / "test.jsonl", rows_of(prompts)[:7])
    options = judges(models, tmp_path) | {"topic": "space"}
    evaluation = {f"model.evaluation.{name}": value for name, value in options.items()}
    changes = {
        "model.evaluation.metrics": json.dumps(EVERY_METRIC),
        "data.eval_prompts": 7,
        "model.generation.max_new_tokens": 40,
        "trainer.devices": 2,
    }
    args = tiny_recipe("critic/sentiment", models, data, tmp_path / "run", **evaluation, **changes)
    printed = shell("test", *args, "--ckpt_path", checkpoint).stdout
    tested = {
        cells[0].removeprefix("test/"): float(cells[1])
        for line in printed.splitlines()
        if "test/" in line
        for cells in [line.split()]
    }
    cli(
        "generate", "--ckpt_path", checkpoint, "--input", data, "--max_new_tokens", 40, "--output", tmp_path / "a.jsonl"
    )
    cli(
        "evaluate",
        "--input",
        tmp_path / "a.jsonl",
        *flags(options),
        "--metrics",
        *EVERY_METRIC,
        "--output",
        tmp_path / "out",
    )
    assert tested == pytest.approx(
        {name: figure["value"] for name, figure in report(tmp_path / "out")["a"].items()}, rel=1e-3
    )


def test_references_come_from_a_corpus_by_prompt_or_in_order(models, tmp_path):
    command = ["evaluate", "--input", texts(tmp_path / "a.jsonl", "a b", "c d", "e f"), "--output", tmp_path / "out"]
    pairs = [{"prompt": "p1", "text": "c d"}, {"prompt": "p0", "text": "a x"}, {"prompt": "p9", "text": "e f"}]
    cli(*command, "--metrics", "rouge_1", "--references", write_rows(tmp_path / "pairs.jsonl", pairs))
    assert report(tmp_path / "out")["a"]["rouge_1"]["value"] == 0.75
    assert report(tmp_path / "out", "details")["systems"]["a"]["unscored"] == {"rouge_1": 1}
    lines = tmp_path / "lines.txt"
    lines.write_text("a b\nx y\ne f\n")
    cli(*command, "--metrics", "rouge_1", "--references", lines)
    assert report(tmp_path / "out")["a"]["rouge_1"]["value"] == pytest.approx(2 / 3)
    lines.write_text("a b\nc d\ne f\n" * 2)
    assert "as many rows" in refusal(*command, "--metrics", "rouge_1", "--references", lines)
    cli(*command, "--metrics", "mauve", "--mauve_model", models.gpt2, "--references", lines)
    assert report(tmp_path / "out")["a"]["mauve"]["value"] == pytest.approx(1)
