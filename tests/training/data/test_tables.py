"""A table gives the same examples however it is saved, or an error that names the place and the cause."""

import json
import unicodedata
from pathlib import Path

import duckdb
import pytest

from text_models import ROWS, table
from tracefold import TracefoldError
from tracefold.options.training import DataOptions
from tracefold.training.data.tables import read_rows


def rows(path, **options):
    return [(row.text, row.label) for row in read_rows(Path(path), DataOptions(**options), reads_labels=True)]


def written(name, text):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\r\n", 3),
        lambda text: text.replace("text", " TEXT ", 1).replace("label", "Labels", 1),
        lambda text: text.replace("\n", "\n\n") + "  \n",
        lambda text: "Reviews, as of May; by text\n\n" + text,
        lambda text: text.rstrip(),
        lambda text: unicodedata.normalize("NFD", text),
    ],
)
def test_a_table_as_people_save_it(delimiter, change):
    clean = Path(table("clean.csv", delimiter=delimiter, lineterminator="\n")).read_text(encoding="utf-8")
    assert rows(written("saved.CSV", change(clean))) == ROWS


def test_quoted_line_breaks_other_columns_and_rows_of_empty_cells():
    text = 'id,Target,Sentence,\n1,a,"one\r\ntwo",\n,,,\n2,b,"say ""hi""",\n'
    found = list(read_rows(Path(written("t.csv", text)), DataOptions(), reads_labels=True))
    assert found == [("t.csv, line 2", "one\ntwo", "a"), ("t.csv, line 5", 'say "hi"', "b")]


def test_a_single_column_keeps_its_commas():
    assert rows(written("t.csv", "text\na, b; c\n")) == [("a, b; c", None)]


def test_plain_text_has_an_example_on_each_line_unless_it_has_a_header():
    assert rows(written("t.txt", 'He said, "no\n\nand left.\n')) == [('He said, "no', None), ("and left.", None)]
    assert rows(table("t.txt", delimiter="\t")) == ROWS


@pytest.mark.parametrize("name", ["t.jsonl", "t.json", "t[1].parquet"])
def test_other_formats(name):
    records = [{"Label": label, "more": [1], "text": text} for text, label in ROWS]
    written("t.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, records)))
    written("t.json", json.dumps(records))
    duckdb.read_json("t.json").write_parquet("t[1].parquet")
    assert rows(name) == ROWS


def test_columns_by_flag():
    path = table("t.csv", [("x", "y", "z")], header=("text", "Review", "Stars"))
    assert rows(path, text_column="review", label_column="STARS") == [("y", "z")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "text,label\na,b\nc,\n", "line 3: 'label' is empty"),
        ("t.csv", 'text,label\n"a\nb",c\n,d\n', "line 4: 'text' is empty"),
        ("t.csv", "title\ntext,label\na\n", "line 3: 'label' is empty"),
        ("t.csv", "text,label\na, b,c\n", "line 2: has 3 cells, and the header names 2"),
        ("t.csv", 'text,label\na,b\n"c,d\ne,f\n', "line 3: has a stray quote"),
        ("t.csv", "text,label\na,b\ncafé,b\n".encode("latin-1"), "line 3: is not UTF-8"),
        ("t.csv", "text,label\na,b\n".encode("utf-16"), "line 1: is not UTF-8"),
        ("t.csv", "review;stars\na;b\n", "no column called 'text' or 'sentence', only .*review.*stars"),
        ("t.csv", "text,sentence,label\na,b,c\n", "Name one with --text-column"),
        ("t.csv", "text,label,label\na,b,c\n", "Name one with --label-column"),
        ("t.csv", "text,label\n", "has no examples"),
        ("t.csv", "", "has no examples"),
        ("t.jsonl", '\n{"label": 1}', "line 2: has no column called 'text'"),
        ("t.jsonl", '{"text": "a"}\n{"text": \n', "line 2: is not JSON"),
        ("t.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}\n', "line 2: 'label' is empty"),
        ("t.jsonl", '{"text": ["a"]}\n', "line 1: 'text' is a list"),
        ("t.json", '[{"text": "a", "label": 1}, {"text": null, "label": null}]', "row 2: 'text' is empty"),
        ("t.parquet", "text,label\n", "cannot be read"),
    ],
)
def test_a_bad_row_is_named(name, text, message):
    with pytest.raises(TracefoldError, match=message):
        rows(written(name, text))
