import datasets
import pytest

from lit_ctg import UserError
from lit_ctg.data.reader import Reader
from lit_ctg.data.source import Reading
from tests.data.test_formats import read


@pytest.fixture
def folder(tmp_path):
    def make(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode())
        return tmp_path

    return make


LABELLED = [{"text": "a", "label": "neg"}, {"text": "b", "label": "neg"}, {"text": "c", "label": "pos"}]
PAIRS = [{"prompt": "A", "text": "a b"}, {"prompt": "B", "text": "c"}]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"neg/1.txt": "a\r\n", "neg/2.txt": "b", "POS/1.txt": "c", "README.TXT": "x", "neg/.DS_Store": "x"}, LABELLED),
        ({"rt-polarity.neg": "a\nb\n", "rt-polarity.pos": "c\n"}, LABELLED),
        ({"neg_reviews.csv": "text\na\nb\n", "pos_reviews.csv": "text\nc\n"}, LABELLED),
        ({"texts.txt": "a\nb\nc\n\n", "labels.txt": "neg\nNEG \npos"}, LABELLED),
        ({"ai 1_title.txt": "A\nB\n", "ai 1_abs.txt": "a b\nc\n"}, PAIRS),
        ({"titles": "A\nB\n", "plots": "a\nb\n<EOS>\nc\n<EOS>\n"}, PAIRS),
        ({"x.wp_source": "A\n", "x.wp_target": "a <newline> <newline> b\n"}, [{"prompt": "A", "text": "a\n\nb"}]),
        ({"x.src": "a\n\nc", "x.tgt": "A\nB\nC"}, [{"source": s, "target": t} for s, t in ["aA", ("", "B"), "cC"]]),
        ({"1.txt": "a\nb", "2.txt": "c", "night train 3.txt": "d"}, [{"text": "a\nb"}, {"text": "c"}, {"text": "d"}]),
        ({"part-0.jsonl": '{"text": "a"}', "part-1.jsonl": '{"text": "b"}'}, [{"text": "a"}, {"text": "b"}]),
    ],
)
def test_layouts(folder, files, expected):
    assert sorted(read(folder(files)), key=lambda row: sorted(row.items())) == sorted(
        expected, key=lambda row: sorted(row.items())
    )


def test_splits_may_be_files_folders_or_pairs(folder):
    files = {
        "train/pos/1.txt": "a",
        "train/neg/1.txt": "b",
        "dev.csv": "text,label\nc,pos",
        "test.pos": "d",
        "test.neg": "e",
    }
    reader = Reader(folder(files | {"imdb.vocab": "word"}))
    assert [(record.values["text"], record.split) for record in reader] == [
        ("b", "train"), ("a", "train"), ("c", "validation"), ("e", "test"), ("d", "test"),
    ]  # fmt: skip
    assert reader.report.skipped == {"files outside the splits": 1}


def test_files_may_differ_in_the_order_and_case_of_their_columns(folder):
    path = folder({"train.csv": "Text,Label\na,x", "test.csv": "label,text\ny,b"})
    assert read(path) == [{"text": "a", "label": "x"}, {"text": "b", "label": "y"}]


def test_aligned_files_of_unequal_length_are_refused_with_both_counts(folder):
    with pytest.raises(UserError, match=r"x.src has 3 and .*x.tgt has 2"):
        read(folder({"x.src": "a\nb\nc\n", "x.tgt": "A\nB\n"}))


def test_files_with_several_readings_are_a_question(folder):
    path = folder({"sport.txt": "a\nb", "tech.txt": "c\nd"})
    with pytest.raises(UserError, match="set layout"):
        read(path)
    assert [row["label"] for row in read(path, layout="classes")] == ["sport", "sport", "tech", "tech"]
    assert read(path, layout="documents") == [{"text": "a\nb"}, {"text": "c\nd"}]
    assert read(path, layout="aligned", source_column="sport", target_column="tech")[1] == {
        "source": "b",
        "target": "d",
    }


def test_a_hugging_face_data_set_gives_its_splits_and_class_names(monkeypatch):
    features = datasets.Features(
        {"sentence": datasets.Value("string"), "label": datasets.ClassLabel(names=["Neg", "Pos"])}
    )

    def part(label):
        return datasets.Dataset.from_dict({"sentence": ["a"], "label": [label]}, features)

    hub = {("owner/reviews", "small"): {"train": part(1), "test": part(-1), "unsupervised": part(-1)}}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: datasets.DatasetDict(hub[name]))
    reader = Reader("owner/reviews", Reading(subset="small"))
    assert [(record.values, record.split) for record in reader] == [
        ({"text": "a", "label": "pos"}, "train"),
        ({"text": "a", "label": None}, "test"),
    ]
    assert reader.report.skipped == {"rows of the split unsupervised": 1}
    with pytest.raises(UserError, match="does not load"):
        read("owner/other")
    with pytest.raises(UserError, match="There is no file"):
        read("owner/private-notes.csv")
