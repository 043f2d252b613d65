"""Files as people save them: workbooks, folders, odd headers, limits, and generated tables."""

import csv
import gzip
import io
import json

import openpyxl
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fastcloze import FastclozeError, ReadOptions
from fastcloze.tables.read.columns import MAX_CELL_BYTES, WantedColumn
from fastcloze.tables.read.reader import MAX_LINE_CHARACTERS
from fastcloze.tables.read.source import open_source
from tests.support.helpers import assert_same_rows, cloze_rows, read

ROWS = cloze_rows(6)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_is_read_as_a_text_file_is(tmp_path):
    rows = [["Study 1"], [], [None, " Context", "TARGET", "n"], [1, "a\n___", "007", 0.1 + 0.2]]
    rows += [[], [2, "b ___", 7, None]]
    found = read(workbook(tmp_path / "a.xlsx", notes=[["by the lab"]], items=rows))
    assert found.columns == ["column_1", "Context", "TARGET", "n"]
    assert found.rows() == [(1, "a\n___", "007", 0.3), (2, "b ___", "7", None)]


def test_only_a_workbooks_own_escapes_are_undone(tmp_path):
    rows = [["context", "target"], ["pos_x1024_y768", "a_x000D_b_xD83D__xDE00_"]]
    assert read(workbook(tmp_path / "a.xlsx", one=rows)).row(0) == ("pos_x1024_y768", "a\rb😀")


def test_two_sheets_need_the_option(tmp_path):
    header = ["context", "target"]
    path = workbook(tmp_path / "a.xlsx", one=[header, ["a", "b"]], two=[header, ["c", "d"]])
    with pytest.raises(FastclozeError, match=r"'one', 'two'.*sheet="):
        read(path)
    assert read(path, sheet="two").rows() == [("c", "d")]


def test_a_formula_without_a_value_is_refused_and_an_error_is_a_missing_value(tiny, tmp_path):
    with pytest.raises(FastclozeError, match=r"row 2.*no stored results"):
        read(workbook(tmp_path / "a.xlsx", one=[["context", "target"], ["a ___", "=A1"]]))
    path = workbook(tmp_path / "b.xlsx", one=[["context", "target"], ["a ___ .", "#N/A"]])
    assert tiny.score(path)["status"].item() == "missing_value"


@pytest.mark.parametrize(
    ("text", "expected"),
    [('1,"He left; she baked."\n2,"a; b"', "He left; she baked."), ("0.5 we\n1.5 ran", "we"),
     ('1   "we"\n20  "ran"', "we")],
)  # fmt: skip
def test_the_separator_of_a_table_with_no_header(tmp_path, text, expected):
    (path := tmp_path / "a.csv").write_text(text)
    table = open_source(path, [WantedColumn("column_2")], ReadOptions(header=False)).read_all()
    assert table["column_2"][0].as_py() == expected


def test_a_table_may_lack_its_header(tmp_path):
    rows, unnamed = [["a, b", "1.5"], ["c", "2"]], ReadOptions(header=False)
    texts = {
        "a.csv": '"a, b",1.5\nc,2',
        "b.csv": "a, b;1.5\r\nc;2",
        "c.txt": "\na, b   1.5\nc        2",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text, newline="")
    for path in *map(tmp_path.joinpath, texts), workbook(tmp_path / "a.xlsx", one=rows):
        table = open_source(path, [WantedColumn("column_1")], unnamed).read_all()
        assert table.to_pydict() == {"column_1": ["a, b", "c"], "column_2": [1.5, 2]}


@pytest.mark.parametrize("pattern", ["", "*.*v", "**/list*"])
def test_folders_and_patterns_are_read_in_natural_order(tmp_path, pattern):
    ROWS[:2].write_csv(tmp_path / "list2.csv")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    ROWS.write_csv(tmp_path / ".ipynb_checkpoints" / "list2.csv")
    ROWS[2:].rename(str.title).write_csv(tmp_path / "list10.tsv", separator="\t")
    for name in ".hidden.csv", "~$open.xlsx", "notes.md":
        (tmp_path / name).write_text("x")
    assert read(tmp_path / pattern).equals(ROWS)


def test_inputs_that_would_double_or_lose_rows_are_refused(tmp_path):
    ROWS.write_parquet(tmp_path / "part-000000.parquet")
    with pytest.raises(FastclozeError, match="twice"):
        read([tmp_path, tmp_path / "*.parquet"])
    with pytest.raises(FastclozeError, match="no table"):
        read(tmp_path / "*.csv")
    (tmp_path / "INCOMPLETE").touch()
    with pytest.raises(FastclozeError, match="unfinished"):
        read(tmp_path / "*.parquet")


def test_a_lost_file_or_an_output_among_the_inputs_is_refused(tiny, tmp_path):
    tiny.score(ROWS, out=tmp_path / "out", shard_rows=2)
    for name, out in {"out": "out/again.parquet", "**/*.parquet": "deep/er"}.items():
        with pytest.raises(FastclozeError, match="would become part of"):
            tiny.score(tmp_path / name, out=tmp_path / out)
    (tmp_path / "out" / "part-000001.parquet").unlink()
    with pytest.raises(FastclozeError, match="incomplete"):
        read(tmp_path / "out")
    (tmp_path / "a.csv").symlink_to(tmp_path / "unmounted.csv")
    with pytest.raises(FastclozeError, match=r"Cannot read.*a\.csv"):
        read(tmp_path / "*.csv")


def test_the_same_scores_from_r_style_headers_and_from_arrow_types(tiny, tmp_path):
    lines = [f'"{n}","{context}","{target}"' for n, (context, target) in enumerate(ROWS.rows())]
    (tmp_path / "r.csv").write_text("\n".join(['""," Context ","TARGET"', *lines]))
    kinds = {"context": pa.large_string(), "target": pa.dictionary(pa.int8(), pa.string())}
    pq.write_table(
        pa.table(ROWS.to_dict(as_series=False), pa.schema(kinds)), tmp_path / "d.parquet"
    )
    (tmp_path / "z.parquet.gz").write_bytes(gzip.compress((tmp_path / "d.parquet").read_bytes()))
    expected = tiny.score(ROWS)["surprisal_bits", "status"]
    for name in "r.csv", "d.parquet", "z.parquet.gz":
        assert_same_rows(tiny.score(tmp_path / name)[expected.columns], expected, 0)


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (b"caf\xe9 ___,x", "café ___"),
        (b"a,b,c", "line 50,002: 3 cells"),
        (b"\x81,x", "encoding="),
    ],
)
def test_the_first_odd_byte_may_come_after_ten_megabytes(tmp_path, last, expected):
    row = b"a " * 96 + b"___ .,b\n"
    (tmp_path / "a.csv").write_bytes(b"context,target\n" + row * 50_000 + last)
    try:
        found = read(tmp_path / "a.csv")["context"][50_000]
    except FastclozeError as error:
        found = str(error)
    assert expected in found


def test_lines_and_cells_past_the_limits_are_refused(tiny, tmp_path):
    long = "a" * MAX_LINE_CHARACTERS
    (tmp_path / "a.csv").write_text(f"context,target\n{long},b\n")
    (tmp_path / "a.jsonl").write_text("\n" + json.dumps({"context": long, "target": "b"}))
    for name in "a.csv", "a.jsonl":
        with pytest.raises(FastclozeError, match=r"line 2.*limit of 4,000,000"):
            read(tmp_path / name)
    with pytest.raises(FastclozeError, match=r"'context'.*over the limit"):
        tiny.score({"context": ["a" * (MAX_CELL_BYTES + 1)], "target": ["b"]})


CELL = st.lists(st.sampled_from([*"ab ,;\t\n\"'é€\\0=", "\r\n", "NA"]), max_size=6).map("".join)
TABLES = st.lists(st.tuples(CELL.map("x{}".format), CELL, CELL), min_size=1, max_size=5)
HEADER = "id", "context", "target"


@settings(max_examples=250)
@given(
    rows=TABLES,
    separator=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_delimited_tables_round_trip(tmp_path_factory, rows, separator, quoting, encoding, pack):
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "generated.txt"
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([HEADER, *rows])
    path = path if pack is bytes else path.with_suffix(".txt.gz")
    path.write_bytes(pack(text.getvalue().encode(encoding)))
    assert read_or_settle(path, separator, quote='"').rows() == rows


@settings(max_examples=150)
@given(rows=TABLES)
def test_unquoted_tsv_round_trips(tmp_path_factory, rows):
    rows = [tuple(" ".join(cell.split()) for cell in row) for row in rows]
    path = tmp_path_factory.getbasetemp() / "generated.tsv"
    path.write_text("\n".join(map("\t".join, [HEADER, *rows])), encoding="utf-8")
    # What a quoting writer could have left, and nothing else, is read as quoted.
    marked = [cell for row in rows for cell in row if '"' in cell]
    assume(not marked or not all(cell[0] == '"' == cell[-1] for cell in marked))
    assert read_or_settle(path, "\t", quote="none").rows() == rows


def read_or_settle(path, separator, quote):
    """A tab-separated file may be refused as ambiguous, but never misread."""
    try:
        return read(path, parse_numbers=False)
    except FastclozeError as error:
        assert (separator, "quote=" in str(error)) == ("\t", True), error
        return read(path, quote=quote, parse_numbers=False)


@given(rows=TABLES, encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_json_lines_round_trip(tmp_path_factory, rows, encoding):
    path = tmp_path_factory.getbasetemp() / "generated.jsonl"
    path.write_bytes(pl.DataFrame(rows, HEADER, orient="row").write_ndjson().encode(encoding))
    assert read(path).rows() == rows
