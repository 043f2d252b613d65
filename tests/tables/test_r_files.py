"""Tables as R and spreadsheets write them are read, and no column of numbers stays text unsaid."""

import pytest

from fastcloze import FastclozeError, ReadOptions
from fastcloze.tables.read.columns import WantedColumn
from fastcloze.tables.read.source import open_source
from tests.support.helpers import read

WORD = [WantedColumn("word")]


@pytest.fixture
def file(tmp_path):
    def write(*lines, end="\n"):
        (tmp_path / "a.txt").write_bytes("".join(line + end for line in lines).encode())
        return tmp_path / "a.txt"

    return write


@pytest.mark.parametrize("separator", "\t,; ")
@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("names", [("1", "2"), ("first item", "7.1"), ()])
@pytest.mark.parametrize("text", ["Well, ___; no.", 'He said "___", in C:\\a.', '"___"'])
def test_write_table_is_read(file, caplog, separator, end, names, text):
    rows = [(text, "good"), ("He is ___.", "no")]
    if names:
        rows = [(name, *row) for name, row in zip(names, rows, strict=True)]
    lines = (
        separator.join('"' + cell.replace('"', '\\"') + '"' for cell in row)
        for row in [("context", "target"), *rows]
    )
    table = read(file(*lines, end=end), parse_numbers=False)
    assert table.rows() == rows
    assert table.columns[-2:] == ["context", "target"]
    assert ("row name, into the column 'column_1'" in caplog.text) == bool(names)


@pytest.mark.parametrize("separator", "\t,; ")
def test_row_names_are_read_without_quotes(file, separator):
    rows = [("item", "word"), ("1", "7", "The"), ("3", "7", 'dog"')]
    table = open_source(file(*map(separator.join, rows)), WORD).read_all()
    assert table.to_pydict() == {"column_1": [1, 3], "item": [7, 7], "word": ["The", 'dog"']}


def test_quote_marks_are_text_below_an_unquoted_header(file):
    path = file("context\ttarget", 'a\t"Stop," said ___.\the', 'b\t"Go ___."\ton')
    assert read(path)["context"].to_list() == ['"Stop," said ___.', '"Go ___."']


@pytest.mark.parametrize("separator", "\t,; ")
def test_one_column_with_row_names(file, separator):
    path = file('"word"', f'"1"{separator}"The"', f'"2"{separator}"big dog"')
    assert open_source(path, WORD).read_all()["word"].to_pylist() == ["The", "big dog"]


@pytest.mark.parametrize(
    "lines",
    [
        ["id,context,target", "1,Well, ___.,good", "2,Oh, ___.,no"],
        ['"context","target"', "Well, ___.,good"],
        ["id\tcontext\ttarget", "1\tIt is ___.\tgood\t", "2\tHe is ___.\tno\t"],
        ["context\ttarget", "It is ___.\tgood\ta note"],
        ["context\ttarget", "1\tIt is ___.\tgood", "1\tHe is ___.\tno"],
        ["context target", "1 It is ___. good"],
    ],
    ids=[
        "commas",
        "no quotes",
        "closing tabs",
        "unnamed last column",
        "repeated",
        "unquoted sentences",
    ],
)
def test_other_extra_cells_are_not_taken_for_row_names(file, lines):
    with pytest.raises(FastclozeError, match=r"line 2: \d cells"):
        read(file(*lines))


def test_a_sentence_with_a_columns_name_is_no_header(file):
    with pytest.raises(FastclozeError, match="one text a line"):
        open_source(file("A word is short", "The dog ran far"), WORD)


def test_escapes_that_cannot_be_read_are_named(file):
    with pytest.raises(FastclozeError, match=r"write\.csv"):
        read(file('"context"\t"target"', '"a \\"___\\" b"\t"c\\"'))


@pytest.mark.parametrize(
    ("cells", "blamed"),
    [
        (["300,5", "NA"], "300,5"),
        (["300.5", "NaN", "#N/A"], "NaN"),
        (["1", ".", ".", "."], "."),
        (["1 200", "5"], "1 200"),
        (["1", "\u22122"], "\u22122"),
        (["1", "007"], None),
        ([*["250"] * 20_000, "timeout"], "timeout"),
        (["300.5", "", "NA"], None),
        (["one", "two", "3"], None),
        (["NaN", "NA"], None),
    ],
)
def test_a_column_of_mostly_numbers_that_stays_text_is_named(file, caplog, cells, blamed):
    path = file("word;rt", *(f"1,5;{cell}" for cell in cells))
    table = open_source(path, WORD, ReadOptions(parse_numbers=True)).read_all()
    assert caplog.text.count("stays text") == bool(blamed)
    if blamed:
        assert f"'rt' stays text, because its cell {blamed!r}" in caplog.text
        assert table["rt"].to_pylist() == cells


@pytest.mark.parametrize(
    ("cells", "is_numeric"),
    [
        (["1.1", *["2"] * 20_000, "1.10"], False),
        (["2.0", "2.00"], False),
        (["0", "-0.0"], False),
        (["1.10", "2.0", "3", "1.10", "NA", ""], True),
    ],
)
def test_a_column_stays_text_if_two_of_its_cells_are_one_number(file, caplog, cells, is_numeric):
    path = file("word,x", *(f"a,{cell}" for cell in cells))
    assert (open_source(path, WORD).schema.field("x").type == "double") == is_numeric
    assert ("spells one number in two ways" in caplog.text) != is_numeric
    assert (
        open_source(path, WORD, ReadOptions(parse_numbers=True)).schema.field("x").type == "double"
    )


@pytest.mark.parametrize("word", ["cafe", "café"])
@pytest.mark.parametrize("control", "\x01\x0b\x0c\x1a\x1b\x1f\x7f\x85")
def test_a_control_character_is_no_sign_of_another_encoding(file, caplog, word, control):
    context = f"The {word}{control} was ___."
    assert read(file("context,target", f"{context},open")).rows() == [(context, "open")]
    assert not caplog.text
