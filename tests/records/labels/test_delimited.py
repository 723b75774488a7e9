import csv
import io
import random

import pytest

from streamkit.errors import LabelError
from streamkit.records.labels import delimited
from streamkit.records.labels.delimited import cut_into_columns


def read(text):
    try:
        table = delimited.read_delimited(text, "t")
    except LabelError as error:
        return str(error)
    return table.header, [list(column) for column in table.columns]


def test_cutting_gives_what_parsing_does(monkeypatch):
    monkeypatch.setattr(delimited, "_TEXT_AT_ONCE", 16)
    chance, texts = random.Random(0), []
    usual = ["a", "1.5", "", "two words", "\xe9\u732b", "#x"]
    odd = [" a", "a ", '"q"', "\xa0a", "a\r", "a,b", "\n", "\x1c", "\t"]
    for _ in range(600):
        mark, width = chance.choice(",;\t|"), chance.randrange(1, 4)
        cells = usual * 12 + odd * chance.randrange(2)
        rows = [["id", "b", "c"][:width], *(chance.choices(cells, k=width) for _ in range(8))]
        end = chance.choice(["\n", "\r\n", "\r"])
        texts.append(end.join(map(mark.join, rows)) + end * chance.randrange(3))
    cut = list(map(read, texts))
    monkeypatch.setattr(delimited, "cut_into_columns", lambda *_: None)
    assert cut == list(map(read, texts))


def test_plain_rows_are_cut():
    assert cut_into_columns("a,,b c\r\n\xe9,2,\r\n", ",", 3) == [
        ["a", "\xe9"],
        ["", "2"],
        ["b c", ""],
    ]


@pytest.mark.parametrize("padding", ["", "  "])
def test_quoted_text_is_kept_whole(padding):
    captions = ['A sign says "stop" , in red', 'It says "go" \nand no more', '"', "", "plain"]
    quoted = [caption.replace('"', '""') for caption in captions]
    text = "id,caption\n" + "\n".join(f'"a"{padding},"{one}"{padding}' for one in quoted)
    assert read(text) == (["id", "caption"], [["a"] * 5, captions])


def test_a_long_table_of_quoted_cells(monkeypatch):
    monkeypatch.setattr(delimited, "_CELLS_AT_ONCE", 5)
    columns = [[f"{name}, {n}" for n in range(10)] for name in "ab"]
    csv.writer(file := io.StringIO()).writerows([["id", "b"], *zip(*columns, strict=True)])
    assert read(file.getvalue()) == (["id", "b"], columns)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_comment_ends_with_its_line(end):
    assert read(end.join(["# a, b", "id,y", "1,x", ""])) == (["id", "y"], [["1"], ["x"]])
