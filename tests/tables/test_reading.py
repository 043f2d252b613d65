"""Files are read as they were meant, or refused with the line and the hint."""

import gzip

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from fastcloze import FastclozeError
from fastcloze.tables.read.reader import find_encoding
from tests.support.helpers import read

ROWS = pl.DataFrame(
    {
        "context": ['"Stop," said the ___.', "Café; a\tb ___", "two\nlines ___", "2020-01-02"],
        "target": ["007", "NA", "null", ""],
    }
)


def text_file(tmp_path, text, name="rows.tsv", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", pl.DataFrame.write_parquet),
        ("a.arrow", pl.DataFrame.write_ipc),
        ("a.arrows", pl.DataFrame.write_ipc_stream),
        ("a.jsonl", pl.DataFrame.write_ndjson),
        ("a.csv", pl.DataFrame.write_csv),
        ("a.tsv", lambda rows, path: rows.write_csv(path, separator="\t")),
        ("tabs.csv", lambda rows, path: rows.write_csv(path, separator="\t", quote_style="always")),
        ("semi.csv", lambda rows, path: rows.write_csv(path, separator=";", include_bom=True)),
        ("crlf.csv", lambda rows, path: rows.write_csv(path, line_terminator="\r\n")),
        ("wide.csv", lambda rows, path: path.write_bytes(rows.write_csv().encode("utf-16"))),
        ("a.csv.gz", lambda rows, path: path.write_bytes(gzip.compress(rows.write_csv().encode()))),
        ("title.csv", lambda rows, path: path.write_text(f"Study 1\n\n{rows.write_csv()},\n \n")),
    ],
)
def test_every_format_gives_the_same_text(tmp_path, name, write):
    write(ROWS, tmp_path / name)
    assert read(tmp_path / name).equals(ROWS)


def test_several_files_are_one_input(tmp_path):
    ROWS.write_csv(tmp_path / "a.csv")
    ROWS.select("target", "context").write_parquet(tmp_path / "b.parquet")
    assert read([tmp_path / "a.csv", tmp_path / "b.parquet"]).equals(pl.concat([ROWS, ROWS]))


@pytest.mark.parametrize(
    "contexts",
    [
        ['"Stop," said ___.', "b"],
        ['"An open ___', "b"],
        ['He said "___".', '"Go ___."'],
        ['5" ___', "b"],
    ],
)
def test_quote_marks_in_unquoted_tsv_are_text(tmp_path, contexts):
    path = text_file(tmp_path, "context\ttarget\n" + "".join(f"{c}\tx\n" for c in contexts))
    assert read(path)["context"].to_list() == contexts


@pytest.mark.parametrize("body", ['"Go ___."\tx\n', '"Go on\tx\nand ___."\ty\n'])
def test_ambiguous_quote_marks_ask_for_the_option(tmp_path, body):
    path = text_file(tmp_path, "context\ttarget\n" + body)
    with pytest.raises(FastclozeError, match=r"line 2.*quote=.none"):
        read(path)
    assert read(path, quote="none")["context"][0].startswith('"Go')
    assert read(path, quote='"')["context"][0].startswith("Go")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "context,target\na,b\nwell, ___,c\n", "line 3: 3 cells"),
        ("a.csv", 'context,target\n"Stop" he ___,b\n', "line 2.*quote=.none"),
        ("a.csv", 'context,target\n"never closed,b\nc,d\n', "line 2.*quote mark"),
        ("a.csv", "sentence,target\na,b\n", "'sentence', 'target'.*`context_column`"),
        ("a.csv", "context,target,target\na,b,c\n", "Rename one"),
        ("a.csv", "context,target\n", "no rows"),
        ("a.csv", "sentence,word,role\na,b,target\n", "It has: 'sentence'"),
        ("a.tsv", 'context\ttarget\n"a ""b"" c"\tx\n"Stop," she\tx\n', "line 2.*quote=.none"),
        ("a.tsv", 'context\ttarget\n"a"\t"x"\n"b \\" c"\t"x"\n', "line 2.*quote=.none"),
        ("a.jsonl", '{"context": "a", "target": ["b"]}\n', "'target' holds a list"),
        ("a.csv", "", "is empty"),
        ("a.parquet", "context,target\na,b\n", "Cannot read"),
        ("a.jsonl", '{"context": "a", "target": "b"}\n{"context": \n', "line 2"),
    ],
)
def test_a_broken_file_is_refused_with_the_place(tmp_path, name, text, message):
    with pytest.raises(FastclozeError, match=f"(?s){message}"):
        read(text_file(tmp_path, text, name))


@pytest.mark.parametrize(
    ("encoding", "context"),
    [
        ("cp1252", "Après la journée d’été, les élèves étaient très fatigués et déjà à la ___."),
        ("cp1251", "Вчера вечером мы долго гуляли по парку и потом пошли в ___."),
        ("cp932", "昨日の夜、私たちは公園を散歩してから___へ行きました。"),
    ],
)
def test_an_older_encoding_is_found(tmp_path, encoding, context):
    path = text_file(tmp_path, f"context\ttarget\n{context}\tx\n", encoding=encoding)
    assert read(path)["context"].item() == context
    assert find_encoding(path, None) == encoding  # Stored fingerprints have this spelling.


@pytest.mark.parametrize(
    ("encoding", "cell"),
    [("cp1252", "She didn’t like the"), ("cp1251", "Мама мыла раму"), ("cp1250", "Zażółć gęślą")],
)
@pytest.mark.parametrize("n_others", [1, 30])
def test_a_few_cells_beyond_ascii_are_read_right_or_not_at_all(tmp_path, encoding, cell, n_others):
    text = f"context,target\n{cell},soup\n" + "The dog chased the,cat\n" * n_others
    try:
        assert read(text_file(tmp_path, text, "a.csv", encoding))["context"][0] == cell
    except FastclozeError as error:
        assert "is hard to tell" in str(error)


def test_a_doubtful_encoding_is_asked_for(tmp_path):
    path = text_file(tmp_path, "context\ttarget\nHe didn’t ___.\tknow\n", encoding="cp1252")
    with pytest.raises(FastclozeError, match=r"encoding=.* hard to tell. As .* 'He didn.t ___"):
        read(path)
    assert read(path, encoding="cp1252")["context"].item() == "He didn’t ___."


def test_json_keys_and_types_may_first_appear_late(tmp_path):
    early = '{"context": "a", "target": 7, "n": 1}\n' * 9000
    late = '{"context": "b", "target": "x", "n": 1.5, "extra": [1]}\n'
    table = read(text_file(tmp_path, early + late, "a.jsonl"))
    assert (table.row(0), table.row(-1)) == (("a", "7", 1.0, None), ("b", "x", 1.5, [1]))


def test_a_space_after_each_comma_does_not_hide_quoting(tmp_path):
    path = text_file(tmp_path, 'context, target\n"Well, ___.", "sat"\n', "a.csv")
    assert read(path).rows() == [("Well, ___.", "sat")]


def test_json_targets_keep_their_spelling(tmp_path):
    lines = [f'{{"context": "č", "target": {t}, "x": [{{}}]}}\n' for t in ("2.50", "3.0", "NaN")]
    table = read(text_file(tmp_path, "".join(lines), "a.jsonl", "cp1250"), encoding="cp1250")
    assert table.rows() == [("č", target, "[{}]") for target in ("2.50", "3.0", None)]


@pytest.mark.parametrize("cells", [[["a"]], [3.0], [True], pa.array([b"\xe9"]).view(pa.string())])
def test_a_column_that_is_not_text_is_named(tiny, cells):
    with pytest.raises(FastclozeError, match="'target' holds"):
        tiny.score(pa.table({"context": ["a ___"], "target": cells}))


def test_pandas_index_bins_and_nan(tiny, tmp_path):
    frame = pd.DataFrame({"item": [7, 8], "context": "a ___ .", "target": ["dog", float("nan")]})
    frame = frame.assign(band=pd.cut([1, 9], [0, 5, 10]), mixed=[1, "a"]).set_index("item")
    found = tiny.score(frame, out=tmp_path, top_k=np.int64(2), shard_rows=np.int64(1)).collect()
    assert found.select("item", "band", "mixed", "status").rows() == [
        (7, "(0, 5]", "1", "ok"),
        (8, "(5, 10]", "a", "missing_value"),
    ]


@pytest.mark.parametrize(
    "cell", ["é", '", \\€', "É’ 0=_#" * 900, "😀" * 3000, "x" + "😀" * 3000], ids=len
)
@pytest.mark.parametrize(
    ("mark", "written", "name"),
    [
        ("", "utf-8", "utf-8"),
        ("\ufeff", "utf-8", "utf-8"),
        ("\ufeff", "utf-16-le", "utf-16"),
        ("\ufeff", "utf-16-be", "utf-16"),
        ("\ufeff", "utf-32-le", "utf-32"),
        ("\ufeff", "utf-32-be", "utf-32"),
    ],
)
def test_encodings_keep_the_names_in_released_fingerprints(tmp_path, cell, mark, written, name):
    """The expected names are those that commit 9ca3d5d gives the same files."""
    (tmp_path / "a.txt").write_bytes(f"{mark}a{cell}é\n".encode(written, "ignore"))
    assert find_encoding(tmp_path / "a.txt", None) == name


@pytest.mark.parametrize("name", ["utf-16-le", "utf-16-be", "utf-8"])
@pytest.mark.parametrize("word", ["key", "café"])
def test_a_table_without_a_byte_order_mark_keeps_its_name_too(tmp_path, name, word):
    (tmp_path / "a.csv").write_bytes(f"context,target\nThe ___.,{word}\n".encode(name))
    assert find_encoding(tmp_path / "a.csv", None) == name


def test_utf16_that_is_cut_short_is_refused(tmp_path):
    (tmp_path / "a.csv").write_bytes("context,target\na ___,b\nc ___,d".encode("utf-16")[:-1])
    with pytest.raises(FastclozeError, match=r"encoding=.*is not utf-16 text"):
        read(tmp_path / "a.csv")
