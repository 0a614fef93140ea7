import json

import pytest

from lit_ctg import UserError
from lit_ctg.data.prompts import read_prompts
from lit_ctg.data.roles import find_roles
from lit_ctg.data.source import Reading
from tests.data.test_formats import read, saved
from tests.helpers import cli, refusal, write_rows


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (["reviewText", "overall", "summary"], {"text": "reviewText", "label": "overall"}),
        (["SENTENCE", "Label", "rating"], {"text": "SENTENCE", "label": "Label"}),
        (
            ["question1", "question2", "is_duplicate"],
            {"source": "question1", "target": "question2", "label": "is_duplicate"},
        ),
        (["#1 String", "#2 String", "Quality"], {"source": "#1 String", "target": "#2 String", "label": "Quality"}),
        (["prompt.text", "continuation.text"], {"prompt": "prompt.text"}),
        (["text", "source"], {"text": "text"}),
        (["tweet", "target"], {"text": "tweet", "label": "target"}),
    ],
)
def test_usual_names(columns, expected):
    assert find_roles([dict.fromkeys(columns, "1")], Reading()).assigned == expected


def test_two_readings_stop_and_name_the_option(tmp_path):
    path = saved(tmp_path, "a.csv", "review,comment,stars\na,b,4")
    with pytest.raises(UserError, match=r"review or comment. Set --text_column.*review, comment, stars"):
        read_prompts(path)
    assert read_prompts(path, Reading(text_column="COMMENT"))[0].content == "b"


def test_a_column_named_for_a_role_that_it_does_not_play_is_not_used_as_it(tmp_path):
    (prompt,) = read_prompts(write_rows(tmp_path / "a.jsonl", [{"text": "The hotel", "source": "web"}]))
    assert (prompt.content, prompt.columns) == ("The hotel", {"input_source": "web"})


def test_a_row_with_no_prompt_does_not_fall_back_on_its_reference(tmp_path):
    with pytest.raises(UserError, match="line 2: the row has no prompt"):
        read_prompts(write_rows(tmp_path / "a.jsonl", [{"prompt": "", "text": "a"}, {"text": "b"}]))


def test_labels_that_differ_in_case_or_spaces_are_one(tmp_path):
    path = write_rows(
        tmp_path / "a.jsonl", [{"text": "a", "label": label} for label in ["Good", " good ", 4, 4.0, "4.0", "007"]]
    )
    assert [row["label"] for row in read(path)] == ["good", "good", "4", "4", "4", "007"]


RATED = "text;domain;rating;class\na;Camera;5;1\nb;camera ;3,5;0\nc;books;10;1\nd;books;;0\n"


@pytest.mark.parametrize(
    ("where", "kept"),
    [("domain = camera", "ab"), ("rating ≥ 4", "ac"), ("label=1", "ac"), (["Domain!=books", "rating<4"], "b")],
)
def test_filters(where, kept, tmp_path):
    assert "".join(row["text"] for row in read(saved(tmp_path, "a.csv", RATED), where=where)) == kept


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("domain=toys", "rows that fail domain=toys: 4"),
        ("stars>3", "no column stars"),
        ("domain>3", "line 2"),
        ("camera", "Write it as"),
    ],
)
def test_a_filter_that_cannot_work_says_why(where, message, tmp_path):
    assert message in refusal("preview", saved(tmp_path, "a.csv", RATED), "--where", where)


def test_preview(tmp_path):
    path = saved(tmp_path, "a.csv", "My export\n" + RATED + "\n")
    summary = json.loads(cli("preview", path, "--json"))
    assert (summary["rows"], summary["columns"]) == (4, ["text", "domain", "rating", "class"])
    assert summary["first"][0] == {"text": "a", "domain": "Camera", "rating": "5", "label": "1"}
    printed = cli("preview", path, "--where", "rating>3")
    for fact in (
        "csv",
        "label = class",
        "1 2, 0 1",
        "rows above the header: 1",
        "empty rows: 1",
        "fail rating>3",
        "line 6",
    ):
        assert fact in printed
