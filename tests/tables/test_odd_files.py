"""No column is lost or retyped, and memory and output follow the data, however it is stored."""

import bz2
import gzip
import json
import lzma
import pickle
import subprocess
import sys
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from fastcloze import FastclozeError, ReadOptions
from fastcloze.errors import Option
from fastcloze.options import USUAL_LIMITS
from fastcloze.tables.portable import periods_as_text
from fastcloze.tables.read.columns import WantedColumn
from fastcloze.tables.read.source import blocks, open_source
from fastcloze.tables.write.shards import ParquetFile
from tests.support.helpers import cloze_columns, read, research_data
from tests.support.internals import write_rows

ROWS = pd.DataFrame(cloze_columns(4))
TEXT = [WantedColumn("text", Option("text_column"))]
MONTHS = pd.period_range("2020-01", periods=4, freq="M")


def written(path, text):
    path.write_bytes(text.encode())
    return path


def json_lines(path, *rows):
    lines = [json.dumps({"context": "a ___", "target": "b"} | row) + "\n" for row in rows]
    return written(path, "".join(lines))


def partitioned(folder, rows, *keys):
    for values, part in rows.groupby(list(keys)):
        inner = folder.joinpath(*(f"{k}={v}" for k, v in zip(keys, values, strict=True)))
        inner.mkdir(parents=True)
        part.drop(columns=list(keys)).to_parquet(inner / "part.parquet", index=False)
    return folder


@pytest.mark.parametrize("form", ["parquet", "feather", "table"])
def test_a_named_range_index_is_a_column(tmp_path, form):
    table = pa.Table.from_pandas(ROWS.set_axis(pd.RangeIndex(10, 2, -2, name="item")))
    assert "item" not in table.column_names
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=3)
    with pa.ipc.new_file(tmp_path / "a.feather", table.schema) as writer:
        writer.write_table(table, 3)
    assert read(table if form == "table" else tmp_path / f"a.{form}")["item"].to_list() == [
        10,
        8,
        6,
        4,
    ]
    assert "item" not in read(table[:2]).columns  # The note no longer fits the rows.


@pytest.mark.parametrize("pattern", ["", "*/*/*.parquet", "**/*.parquet", "expanded"])
def test_partition_keys_are_columns(tmp_path, pattern):
    keys = {"cond": ["007", "007", "a%2Fb", "b"], "list": [2, 10, 1, "__HIVE_DEFAULT_PARTITION__"]}
    folder = partitioned(tmp_path / "hive", ROWS.assign(**keys).astype(str), "cond", "list")
    files = [
        folder / f"cond={c}/list={n}/part.parquet" for c, n in zip(*keys.values(), strict=True)
    ]
    found = read(files if pattern == "expanded" else folder / pattern)
    assert found["context"].to_list() == list(ROWS["context"])
    assert found["cond", "list"].rows() == [("007", 2), ("007", 10), ("a/b", 1), ("b", None)]


def test_a_worker_reads_the_keys_and_index_of_its_own_rows(tmp_path):
    for name, start in ("a", 1), ("b", 11):
        (tmp_path / f"cond={name}").mkdir()
        rows = ROWS.set_axis(pd.RangeIndex(start, start + 4, name="item"))
        rows.to_parquet(tmp_path / f"cond={name}" / "x.parquet", row_group_size=2)
    sent = pickle.loads(pickle.dumps(open_source(tmp_path).parquet))
    found = pa.concat_tables(sent.tables(3, 7)).select(["item", "cond"]).to_pydict()
    assert found == {"item": [4, 11, 12, 13], "cond": ["a", "b", "b", "b"]}


@pytest.mark.parametrize("key", ["cond", "target"])
def test_a_renamed_partition_is_another_input(tiny, tmp_path, key):
    folder = partitioned(tmp_path / "hive", ROWS.assign(**{key: ["a", "a", "cat", "cat"]}), key)
    assert tiny.score(folder, out=tmp_path / "out").collect()[key][3] == "cat"
    (folder / f"{key}=cat").rename(folder / f"{key}=dog")
    with pytest.raises(FastclozeError, match="differs in"):
        tiny.score(folder, out=tmp_path / "out")
    with pytest.raises(FastclozeError, match="would become part of"):
        tiny.score(folder, out=folder / f"{key}=out")


@pytest.mark.parametrize("form", ["file", "frame"])
def test_periods_stay_periods_and_are_spelled_out_for_polars(tiny, tmp_path, form):
    frame = ROWS.assign(month=MONTHS, span=pd.interval_range(0, 4))
    frame.to_parquet(tmp_path / "in.parquet")
    data = frame if form == "frame" else tmp_path / "in.parquet"
    for out in None, tmp_path / "shards", tmp_path / "one.parquet":
        found = tiny.score(data, out=out).lazy().collect()
        assert found["month"].to_list() == ["2020-01", "2020-02", "2020-03", "2020-04"]
        assert not out or list(pd.read_parquet(out)["month"]) == list(MONTHS)
        assert found["span"][1] == {"left": 1, "right": 2}
    write_rows(tiny, data, tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["month"][0] == "2020-01"


def test_periods_are_kept_by_a_process_that_has_no_pandas(tiny_model, tmp_path):
    ROWS.assign(month=MONTHS).to_parquet(tmp_path / "in.parquet")
    code = (
        "import sys, fastcloze; engine = fastcloze.Engine(sys.argv[1], device='cpu');"
        "print(engine.score('in.parquet', out='out.parquet').collect()['month'][0])"
    )
    command = [sys.executable, "-c", code, tiny_model]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == "2020-01", done.stderr
    assert list(pd.read_parquet(tmp_path / "out.parquet")["month"]) == list(MONTHS)


@pytest.mark.parametrize("frequency", ["Y", "Q", "Q-MAR", "2M", "W", "W-WED", "D", "h", "min", "s"])
def test_periods_are_spelled_as_pandas_spells_them(frequency):
    periods = [pd.Period(day, frequency) for day in ("1931-05-17 09:30", "2024-12-31")]
    table = pa.table({"p": pa.array(pd.Series([*periods, None], dtype=f"period[{frequency}]"))})
    assert periods_as_text(table)["p"].to_pylist() == [*map(str, periods), None]


def test_a_categorical_and_a_plain_file_are_one_input(tmp_path):
    ROWS.astype("category").to_parquet(tmp_path / "a.parquet")
    ROWS.to_parquet(tmp_path / "b.parquet")
    assert read(tmp_path)["target"].to_list() == 2 * list(ROWS["target"])
    ROWS.assign(target=1.5).to_parquet(tmp_path / "c.parquet")
    with pytest.raises(FastclozeError, match=r"column 'target'.*double in .*c\.parquet"):
        read(tmp_path)


def test_a_categorical_column_is_written_in_about_the_bytes_of_plain_text(tmp_path):
    texts = pa.array([f"story number {n * 7919 % 100_003} goes on" for n in range(40_000)])
    sizes = []
    for column in texts, texts.dictionary_encode():
        table, path = pa.table({"context": column}), tmp_path / f"{len(sizes)}.parquet"
        file = ParquetFile(path, table.schema)
        for first in range(0, len(table), 4096):
            file.write(table.slice(first, 4096))
        file.commit({})
        assert pq.read_table(path)["context"].to_pylist() == texts.to_pylist()
        sizes.append(path.stat().st_size)
    assert sizes[1] < 1.5 * sizes[0]


def test_a_factor_keeps_its_levels_and_their_order(tiny, tmp_path):
    levels = pd.Categorical(["high", "high", "low", "high"], ["low", "unused", "high"], True)
    tiny.score(ROWS.assign(level=levels), out=tmp_path, shard_rows=2)
    assert pd.read_parquet(tmp_path)["level"].array.equals(levels)


@pytest.mark.parametrize("form", ["dictionary", "category", "list", "struct", "delta", "jsonl"])
def test_long_rows_are_read_in_batches_of_bounded_size(tmp_path, form):
    document, n_rows, path = (
        "word " * 8600,
        1000 if form == "jsonl" else 2000,
        tmp_path / "rows.parquet",
    )
    documents = pa.repeat(document, n_rows)
    column = {
        "category": documents.dictionary_encode(),
        "list": pa.ListArray.from_arrays(range(n_rows + 1), documents),
        "struct": pa.StructArray.from_arrays([documents], ["text"]),
    }.get(form, documents)
    delta = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    if form == "jsonl":
        json_lines(path := path.with_suffix(".jsonl"), *[{"doc": document}] * n_rows)
    else:
        pq.write_table(pa.table({"doc": column}), path, **(delta if form == "delta" else {}))
    source = open_source(path)
    lengths = [len(table) for table in source.tables()]
    assert sum(lengths) == n_rows
    assert max(lengths) * len(document) < 2.1 * USUAL_LIMITS.block_bytes
    assert (
        max(len(b.table) for b in blocks(source, n_rows)) * len(document)
        < 1.1 * USUAL_LIMITS.block_bytes
    )


def test_json_files_with_optional_keys_are_one_input(tmp_path):
    json_lines(tmp_path / "a.jsonl", {"only_a": True, "late": None, "mixed": True, "n": 1})
    json_lines(tmp_path / "b.jsonl", {"late": [1], "mixed": 2.0, "n": 0.5, "only_b": "x"})
    assert read(tmp_path).drop("context", "target").to_dict(as_series=False) == {
        "only_a": [True, None],
        "late": [None, [1]],
        "mixed": ["true", "2.0"],
        "n": [1, 0.5],
        "only_b": [None, "x"],
    }
    ROWS.to_csv(tmp_path / "c.csv", index=False)
    with pytest.raises(FastclozeError, match=r"c\.csv differ in the columns only_a"):
        read(tmp_path)


@pytest.mark.full
def test_blimp_is_one_input(tmp_path):
    """BLiMP has 67 paradigms of 1,000 pairs (Warstadt et al., 2020)."""
    with zipfile.ZipFile(research_data("blimp/BLiMP.zip")) as archive:
        archive.extractall(tmp_path)
    table = open_source(tmp_path / "data", [WantedColumn("sentence_good")]).read_all()
    assert len(table) == 67_000
    assert 0 < table["one_prefix_prefix"].null_count < 67_000


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_read(tmp_path, indent):
    text = ROWS.to_json(orient="records", indent=indent)
    assert read(written(tmp_path / "a.json", text)).rows() == list(ROWS.itertuples(index=False))
    for broken in text[:-1], text[:-9], text + text:
        with pytest.raises(FastclozeError, match=r"line \d+.*one array"):
            read(written(tmp_path / "a.json", broken))


@pytest.mark.parametrize("suffix", ["csv.zst", "csv.bz2", "csv.lz4", "jsonl.zst"])
def test_compressed_text_is_read_unless_it_is_cut_short(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    text = (
        ROWS.to_csv(index=False) if "csv" in suffix else ROWS.to_json(orient="records", lines=True)
    )
    with pa.output_stream(path) as file:
        file.write(text.encode())
    assert read(tmp_path).rows() == list(ROWS.itertuples(index=False))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(FastclozeError, match="Cannot read"):
        read(path)


def test_a_stray_cell_in_a_workbook_adds_one_column(tmp_path):
    book = openpyxl.Workbook()
    for row in ["context", "target"], ["a ___", "b"], ["c ___", "d"]:
        book.active.append(row)
    book.active["XFD3"] = "oops"
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx").rows() == [("a ___", "b", ""), ("c ___", "d", "oops")]


def test_a_csv_file_of_one_column_may_have_line_breaks_in_quotes(tmp_path):
    path = written(tmp_path / "a.csv", 'text\n"We sat.\nThey ran."\nThe end.\n')
    assert open_source(path, TEXT).read_all()["text"].to_pylist() == [
        "We sat.\nThey ran.",
        "The end.",
    ]


@pytest.mark.parametrize(
    "sentences",
    [
        ["The dog barked.", "Well, the cat slept."],
        ["Well, the cat slept.", "The dog barked."],
        ['"Stop," she said.', '{"a": 1}', "a\tb"],
        ["The dog barked.", "A cat slept.", "Text", "The end came."],
        ["The dog barked.", "Text, she said.", "Well, no."],
    ],
)
def test_a_file_of_sentences_loses_no_line(tmp_path, sentences):
    path = written(tmp_path / "a.txt", "\ufeff" + "\r\n".join([*sentences, "", " "]))
    with pytest.raises(FastclozeError) as refusal:
        open_source(path, TEXT)
    assert "lines=True" in refusal.value.hint
    found = open_source(path, [WantedColumn("sentence")], ReadOptions(lines=True)).read_all()
    assert found.to_pydict() == {"sentence": sentences}


def test_lines_are_refused_where_a_table_is_needed_or_given(tmp_path):
    with pytest.raises(FastclozeError, match="gives one column"):
        read(written(tmp_path / "a.txt", "a ___\n"), lines=True)
    ROWS.to_parquet(tmp_path / "a.parquet")
    with pytest.raises(FastclozeError, match="is a table"):
        open_source(tmp_path / "a.parquet", TEXT, ReadOptions(lines=True))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_arrows_threads_are_given_no_python_object(tmp_path, monkeypatch, encoding):
    """One that is released on such a thread while Python exits aborts the process."""
    open_csv = pyarrow.csv.open_csv

    def checked(stream, read_options, parse_options, convert_options):
        assert parse_options.invalid_row_handler is None
        assert read_options.encoding == "utf8"  # Any other is decoded by a Python object.
        assert not isinstance(stream, pa.PythonFile)
        return open_csv(stream, read_options, parse_options, convert_options)

    monkeypatch.setattr(pyarrow.csv, "open_csv", checked)
    (tmp_path / "a.csv").write_bytes("context,target\n \ncafé ___,b\n,,,\n".encode(encoding))
    assert read(tmp_path / "a.csv", encoding=encoding).rows() == [("café ___", "b")]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ('1, "target": "dog"', "'target' stands twice"),
        ('{"a": 1, "a": 2}', "'a' stands twice"),
        ("[" * 200_000 + "]" * 200_000, "nested too deeply"),
        ('"\\ud800"', "surrogates"),
    ],
    ids=["twice", "twice inside", "very many lists", "half a pair"],
)
@pytest.mark.parametrize(("form", "place"), [("{}\n{}\n", "line 2"), ("[{},\n{}]", "a.json")])
def test_json_that_cannot_be_kept_is_refused(tmp_path, form, place, value, message):
    rows = [f'{{"context": "a ___", "target": "key", "m": {v}}}' for v in ("null", value)]
    with pytest.raises(FastclozeError, match=f"{place}: .*{message}"):
        read(written(tmp_path / "a.json", form.format(*rows)))


def test_deeply_nested_json_is_written(tiny, tmp_path):
    texts = ["[" * n + "1" + "]" * n for n in (40, 41)] + ['{"a": ' * 200 + "1" + "}" * 200]
    path = json_lines(tmp_path / "a.jsonl", dict(zip("abc", map(json.loads, texts), strict=True)))
    found = tiny.score(path, out=tmp_path / "out").collect()
    assert found["a", "b", "c"].row(0) == (json.loads(texts[0]), *texts[1:])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv.xz", lzma.compress(b"context,target\n")),
        ("a.csv", gzip.compress(b"context,target\n", mtime=0)),
        ("a.pkl", pickle.dumps([1])),
        ("a.rds.bz2", bz2.compress(b"X\n\0\0\0\3")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_format_is_told_the_suffixes(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FastclozeError, match=r"is not a text file.*\.parquet.*\.gz"):
        read(tmp_path / name)


def test_a_csv_file_is_read_whatever_stands_at_the_place_of_a_tar_mark(tmp_path):
    start = "context,target\n"
    context = "a" * (255 - len(start)) + " gustar ___"
    path = written(tmp_path / "a.csv", f"{start}{context},b\n")
    assert path.read_bytes()[257:263] == b"ustar "
    assert read(path).rows() == [(context, "b")]
