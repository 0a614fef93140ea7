"""One table, saved in every way that people save tables."""

import csv
import gzip
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_ctg import UserError
from lit_ctg.data.prompts import read_prompts
from lit_ctg.data.reader import Reader
from lit_ctg.data.records import MAX_ROW_CHARACTERS
from lit_ctg.data.source import Reading

TEXTS = [
    "NA",
    "null",
    "007",
    "1e5",
    " It’s “fine” – café, 5€ ",
    'He said "no"; twice',
    "two\nlines",
    '"Quoted" start',
    "=1+1",
]
TABLE = [{"text": text, "label": ["good", "bad"][at % 2]} for at, text in enumerate(TEXTS)]


def read(path, **options):
    return [record.values for record in Reader(path, Reading(**options))]


def saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def delimited(rows, header=("Review", "Sentiment"), **dialect):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n", **dialect).writerows([header, *(row.values() for row in rows)])
    return file.getvalue()


def workbook(rows, *more_sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    for cell in (cell for row in book.active for cell in row if cell.data_type == "f"):
        cell.data_type = "s"
    for name in more_sheets:
        book.create_sheet(name).append([f"A text on the sheet {name}."])
    book.save(file)
    return file.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file)
    return file.getvalue()


JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in TABLE)
TEXT_FORMS = {
    "a.jsonl": JSON_LINES,
    "lines.json": JSON_LINES + "\n\n",
    "json.txt": JSON_LINES,
    "array.json": json.dumps(TABLE, indent=2, ensure_ascii=False),
    "nested.jsonl": "\n".join(
        json.dumps({"review": {"body": row["text"]}, "meta": {"class": row["label"]}}) for row in TABLE
    ),
    "a.csv": delimited(TABLE),
    "semicolons.csv": delimited(TABLE, delimiter=";"),
    "hinted.csv": "sep=;\n" + delimited(TABLE, delimiter=";"),
    "tabs.csv": delimited(TABLE, delimiter="\t"),
    "a.tsv": delimited(TABLE, delimiter="\t"),
    "all-quoted.tsv": delimited(TABLE, delimiter="\t", quoting=csv.QUOTE_ALL),
    "excel-unicode.txt": delimited(TABLE, delimiter="\t"),
    "titled.csv": "Reviews\nExported in May,\n,\n" + delimited(TABLE).replace("\n007", "\n\n,\n007"),
    "titled-with-comma.csv": "Reviews, May 2026\n\n" + delimited(TABLE),
    "titled-semicolons.csv": "Reviews, May;\n" + delimited(TABLE, delimiter=";"),
    "titled-with-a-name.csv": "Reviews\n" + delimited(TABLE, delimiter=";"),
    "spaced-header.CSV": delimited(TABLE, header=(" review_text ", "LABEL")),
    "trailing-delimiter.csv": delimited([row | {"": ""} for row in TABLE], header=("text", "label", "")),
}


@pytest.mark.parametrize("name", TEXT_FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("line_end", "zipped"), [("\n", False), ("\r\n", False), ("\r", True)])
def test_every_text_form_gives_the_clean_table(name, encoding, line_end, zipped, tmp_path):
    content = TEXT_FORMS[name].replace("\n", line_end).encode(encoding)
    assert read(saved(tmp_path, name + ".gz" * zipped, gzip.compress(content) if zipped else content)) == TABLE


def test_parquet_and_xlsx_give_the_clean_table(tmp_path):
    assert read(saved(tmp_path, "a.parquet", parquet(TABLE))) == TABLE
    sheet = [["Reviews"], [], ["text", "label"], *([*row.values()] for row in TABLE)]
    assert read(saved(tmp_path, "a.xlsx", workbook(sheet))) == TABLE
    several = saved(tmp_path, "b.xlsx", workbook(sheet, "Notes"))
    with pytest.raises(UserError, match=r"Sheet, Notes.*subset"):
        read(several)
    assert read(several, subset="Sheet") == TABLE


def test_windows_1252_is_found_after_a_long_ascii_opening(tmp_path):
    assert read(saved(tmp_path, "a.txt", ("plain text\n" * 60_000 + "it’s").encode("cp1252")))[-1] == {"text": "it’s"}


def test_another_encoding_is_an_option(tmp_path):
    assert read(saved(tmp_path, "a.txt", "Привет, мир".encode("cp1251")), encoding="cp1251") == [
        {"text": "Привет, мир"}
    ]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Go," he said', 'a 5" nail', "plain"],
        ['"It opens here', "plain", 'and closes here"'],  # a CSV reader makes one row of these
        ['"Whole, and quoted"', "plain", "more"],
    ],
)
def test_bare_quotes_in_a_tsv_are_text(texts, tmp_path):
    for template in ("{}\t1\n", "1\t{}\n"):
        content = template.replace("1", "label").format("sentence") + "".join(map(template.format, texts))
        assert [row["text"] for row in read(saved(tmp_path, "a.tsv", content))] == texts


@given(st.lists(st.text('ab ,;|"\n\t', min_size=1).filter(str.strip), min_size=1, max_size=6), st.sampled_from(",;"))
def test_whatever_a_csv_writer_writes_reads_back(tmp_path_factory, texts, delimiter):
    rows = [{"text": text, "label": "x"} for text in texts]
    assert read(saved(tmp_path_factory.mktemp("csv"), "a.csv", delimited(rows, delimiter=delimiter))) == rows


def test_a_prompts_outer_spaces_are_kept_in_every_format(tmp_path):
    prompts = ["  The hotel ", "It was, ", " So"]
    rows = [{"prompt": prompt} for prompt in prompts]
    forms = {
        "a.txt": "\n".join(prompts),
        "a.json": json.dumps(prompts),
        "a.jsonl": "\n".join(map(json.dumps, rows)),
        "a.csv": delimited(rows, header=["prompt"]),
        "a.tsv": delimited(rows, header=["prompt"], delimiter="\t"),
        "a.parquet": parquet(rows),
        "a.xlsx": workbook([["prompt"], *([prompt] for prompt in prompts)]),
    }
    for name, content in forms.items():
        assert [prompt.content for prompt in read_prompts(saved(tmp_path, name, content))] == prompts, name


def test_a_table_with_no_header_keeps_its_first_row_and_its_extra_cells(tmp_path):
    rows = read(saved(tmp_path, "a.csv", "007\t1\tThe first of the texts.\n008\t1\tThe second text here.\tnote\n"))
    assert [(row["column_1"], row["text"], row.get("column_4")) for row in rows] == [
        ("007", "The first of the texts.", None),
        ("008", "The second text here.", "note"),
    ]


def test_a_first_row_that_may_be_a_header_is_a_question(tmp_path):
    path = saved(tmp_path, "a.csv", "The hotel was\nMy day began\nWe went\n")
    with pytest.raises(UserError, match="Set header"):
        read(path)
    assert (len(read(path, header=False)), len(read(path, header=True))) == (3, 2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b}\n{"text": "c"}', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n7\n{"text": "c"}', "line 2: a row must be"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}\n{"text": "c"}', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["b"]}\n{"text": "c"}', "line 2: text holds a list"),
        ("a.csv", 'text,label\n"a\na",x\nb, unquoted,y\nc,z', "a.csv, line 4: expected 2 cells and found 3"),
        ("a.csv", "text,label\na,x\nb\nc,z", "line 3: expected 2 cells and found 1"),
    ],
)
def test_a_broken_row_is_named_or_on_request_counted(name, content, message, tmp_path):
    path = saved(tmp_path, name, content)
    with pytest.raises(UserError, match=message):
        read(path)
    reader = Reader(path, Reading(skip_broken=True))
    assert len(list(reader)) == 2
    assert reader.report.skipped["broken rows"] == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\na,x\n"b,y\nc,z\n', "line 3: a quoted cell is not closed"),
        ("a.csv", "text,text\na,b", "two columns are named text"),
        ("a.json", '[{"text": "a"}, {"text": ', "item 2: not valid JSON"),
        ("a.json", '{\n "data": []\n}', "array of rows"),
        ("a.review", "<review>\n<asin>\nB0\n</asin>\n</review>", "Convert it to JSON Lines or CSV"),
        ("a.txt.gz", gzip.compress(b"some text\n" * 99, mtime=0)[:-9], "whole"),
        ("a.txt", b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not a text file"),
        ("a.parquet", "text", "whole"),
        ("a.xlsx", "text", "Save it again"),
        ("a.csv", "", "holds no rows"),
        ("a.jsonl", '{"a":' * 40 + "1" + "}" * 40, "nested deeper"),
        ("a.jsonl", '{"a":' * 100_000, "nested deeper"),
        ("a.json", "[" * 100_000, "nested deeper"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(saved(tmp_path, name, content), skip_broken=True)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.txt", "", "a"), ("a.json", '["', "a"), ("a.csv", 'text\n"', "a" * 999 + "\n")],
    ids=lambda value: value[:8],
)
def test_a_row_past_the_limit_is_refused(name, start, filler, tmp_path):
    with pytest.raises(UserError, match="longer than the limit"):
        read(saved(tmp_path, name, start + filler * ((MAX_ROW_CHARACTERS + 1_000_000) // len(filler))))


def test_a_space_after_every_delimiter_is_no_part_of_a_cell(tmp_path):
    spaced = saved(tmp_path, "a.csv", 'id, text\n1, plain\n2, " one, two"\n')
    assert [row["text"] for row in read(spaced)] == ["plain", " one, two"]
    assert read(saved(tmp_path, "b.csv", "id,text\n1, was good\n"))[0]["text"] == " was good"
