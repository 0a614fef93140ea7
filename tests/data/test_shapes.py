"""Files in the shapes that other tools save."""

import json
import unicodedata

import pytest

from lit_ctg import UserError
from lit_ctg.data.prompts import read_prompts
from tests.data.test_formats import read, saved
from tests.helpers import cli, refusal, write_rows

ASKED, ANSWERED = {"role": "user", "content": "Is it far?"}, {"role": "assistant", "content": "Two miles."}
TEXTS = ["The gate is shut.", "A dog barks.", "Rain is near."]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, ANSWERED]},
        {"prompt": [ASKED], "completion": [ANSWERED], "label": True},
        {"conversations": [{"from": "human", "value": "Is it far?"}, {"from": "gpt", "value": "Two miles."}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Is it far?"}]}, ANSWERED]},
    ],
    ids=["OpenAI", "KTO", "ShareGPT", "parts"],
)
def test_a_chats_last_answer_is_its_reference(row, tmp_path):
    (prompt,) = read_prompts(write_rows(tmp_path / "chat.jsonl", [row]))
    assert (prompt.content, prompt.columns["reference"]) == ([ASKED], "Two miles.")


@pytest.mark.parametrize(("given", "answer"), [("input", "output"), ("context", "response")])
def test_an_instruction_is_followed_by_its_input(given, answer, tmp_path):
    rows = [{"instruction": "Shorten it.", given: text, answer: "Shut."} for text in ("The gate is shut.", "")]
    prompts = read_prompts(write_rows(tmp_path / "tasks.jsonl", rows))
    assert [prompt.content for prompt in prompts] == ["Shorten it.\n\nThe gate is shut.", "Shorten it."]
    assert prompts[0].columns["reference"] == "Shut."


@pytest.mark.parametrize(
    ("row", "shared"),
    [
        ({"prompt": "Is it far?", "chosen": "Two miles.", "rejected": "Two what?"}, "Is it far?"),
        ({"chosen": [ASKED, ANSWERED], "rejected": [ASKED, ANSWERED | {"content": "Two what?"}]}, [ASKED]),
        (
            {
                side: f"\n\nHuman: Far?\n\nAssistant: Two {end}"
                for side, end in [("chosen", "miles."), ("rejected", "what?")]
            },
            "\n\nHuman: Far?\n\nAssistant:",
        ),
    ],
    ids=["strings", "turns", "transcripts"],
)
def test_a_preference_pair_has_its_shared_prompt(row, shared, tmp_path):
    assert read(write_rows(tmp_path / "pairs.jsonl", [row])) == [
        {"prompt": shared, "chosen": "Two miles.", "rejected": "Two what?"}
    ]


@pytest.mark.parametrize("indent", [None, 1])
def test_an_object_that_wraps_the_rows_gives_them(indent, tmp_path):
    wrapped = {"version": "2", "data": [{"text": text} for text in TEXTS]}
    assert read(saved(tmp_path, "rows.json", json.dumps(wrapped, indent=indent))) == wrapped["data"]
    both = saved(tmp_path, "both.json", json.dumps(wrapped | {"more": [{"text": "No."}]}, indent=indent))
    assert "subset" in refusal("preview", both)
    assert read(both, subset="more") == [{"text": "No."}]


@pytest.mark.parametrize(
    "table",
    [
        {"text": dict(enumerate(TEXTS)), "label": dict(enumerate("aba"))},
        {at: {"text": text} for at, text in enumerate(TEXTS)},
        {"columns": ["text"], "index": [0, 1, 2], "data": [[text] for text in TEXTS]},
        [[text, "a"] for text in TEXTS],
    ],
    ids=["columns", "index", "split", "values"],
)
def test_pandas_other_orientations_are_refused_with_the_one_to_use(table, tmp_path):
    assert 'orient="records"' in refusal("preview", saved(tmp_path, "frame.json", json.dumps(table)))


@pytest.mark.parametrize(("form", "labels"), [("{} {}\n", "010"), ("__label__{} {}\n", ["neg", "pos", "neg"])])
def test_a_label_before_each_line_leaves_the_text(form, labels, tmp_path):
    path = saved(tmp_path, "lines.txt", "".join(map(form.format, labels, TEXTS, strict=True)))
    assert read(path) == [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)]


def test_numbers_that_may_be_labels_are_asked_about(tmp_path):
    path = saved(tmp_path, "lines.txt", "3 dogs bark\n5 gates shut\n3 cats sleep\n")
    assert "labelled or text" in refusal("preview", path)
    assert read(path, format="text")[0] == {"text": "3 dogs bark"}
    assert read(path, format="labelled")[0] == {"text": "dogs bark", "label": "3"}


def test_label_studios_choices_are_a_column(tmp_path):
    result = {"from_name": "tone", "type": "choices", "value": {"choices": ["Calm"]}}
    tasks = [{"id": 1, "data": {"text": TEXTS[0]}, "annotations": [{"result": [result]}]}]
    (row,) = read(saved(tmp_path, "tasks.json", json.dumps(tasks)), label_column="tone")
    assert (row["text"], row["label"]) == (TEXTS[0], "calm")


def test_two_spellings_of_an_accent_are_one_label(tmp_path):
    rows = "".join(f"A dog barks.,{unicodedata.normalize(form, 'agité')}\n" for form in ("NFC", "NFD"))
    assert {row["label"] for row in read(saved(tmp_path, "rows.csv", "text,label\n" + rows))} == {"agité"}


@pytest.mark.parametrize(
    ("name", "head", "form"),
    [("a.txt", "", "{}\n"), ("a.csv", "text\n", "{}\n"), ("a.jsonl", "", '{{"text": "{}"}}\n')],
)
def test_one_stray_byte_spoils_only_its_line(name, head, form, tmp_path):
    good = form.format("It didn’t open.").encode()
    path = saved(tmp_path, name, head.encode() + good + form.format("Caf\xe9 shut.").encode("cp1252") + good)
    with pytest.raises(UserError, match=f"line {2 + bool(head)}"):
        read(path)
    assert read(path, skip_broken=True) == [{"text": "It didn’t open."}] * 2
    assert "utf-8" in cli("preview", path, "--skip_broken")


@pytest.mark.parametrize(
    "rows",
    [
        [{"id": 1, "text": "A dog barks."}, {"id": 1, "text": "Rain is near."}],
        [{"messages": [{"role": "user"}]}],
        [{"first": "A dog barks at me.", "second": "Rain is near us."}],
    ],
    ids=["equal ids", "no content", "two texts"],
)
def test_preview_fails_where_generate_would(rows, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(UserError) as failure:
        read_prompts(path)
    assert str(failure.value)[-25:] in refusal("preview", path)
