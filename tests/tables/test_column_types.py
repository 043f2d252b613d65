"""Lists, keys, huge integers and ordered categories keep their meaning from input to result."""

import json

import pandas as pd
import polars as pl
import pytest

import fastcloze
from fastcloze import FastclozeError
from fastcloze.tables.read.columns import WantedColumn
from fastcloze.tables.read.source import open_source
from tests.support.helpers import cloze_columns

LIST, KEY = [WantedColumn("a", kind="list")], [WantedColumn("a", kind="key")]
REGIONS = [{"item": n // 2, "text": word} for n, word in enumerate(["the", "dog", "a", "cat"])]


def json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def column_a(folder, wanted, *files):
    for number, values in enumerate(files):
        json_lines(folder / f"{number}.jsonl", [{"a": value} for value in values])
    return open_source(folder, wanted).read_all()["a"].to_pylist()


def test_words_can_be_listed_in_json(tiny, tmp_path):
    path = json_lines(tmp_path / "a.jsonl", [{"text": "the dog ran", "w": ["the dog", "ran"]}])
    assert tiny.words(path, words_column="w")["word"].to_list() == ["the dog", "ran"]


def test_options_can_be_listed_in_json(tiny, tmp_path):
    path = json_lines(tmp_path / "a.jsonl", [{"all": ["the dog ran", "a cat"]}])
    choices = fastcloze.choose(path, options_column="all", models=tiny).choices.collect()
    assert choices["option"].to_list() == ["the dog ran", "a cat"]


def test_the_items_of_a_list_are_text(tmp_path):
    lists = column_a(tmp_path, LIST, [None], [[1, 2.5, "x", None], []])
    assert lists == [None, ["1", "2.5", "x", None], []]


@pytest.mark.parametrize("files", [[[["x"], "y"]], [[[["x"]]]], [[{"x": 1}]], [[["x"]], ["y"]]])
def test_lists_among_other_values_are_refused(tmp_path, files):
    with pytest.raises(FastclozeError, match="lists"):
        column_a(tmp_path, LIST, *files)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([[1, -2], [None]], [1, -2, None]),
        ([[1], ["2"]], ["1", "2"]),
        ([[1, 1.5]], ["1", "1.5"]),
        ([[2**63 + 5]], [str(2**63 + 5)]),
    ],
)
def test_a_json_key_is_an_integer_only_if_all_its_values_are(tmp_path, files, expected):
    assert column_a(tmp_path, KEY, *files) == expected


def test_an_integer_of_over_63_bits_keeps_its_digits(tiny):
    result = tiny.score(cloze_columns(2) | {"id": [2**63 + 5, -1]})
    assert result["id"].to_list() == ["9223372036854775813", "-1"]


def test_a_mixed_pandas_column_with_na_is_kept_as_text(tiny):
    frame = pd.DataFrame(cloze_columns(4)).assign(mixed=[1, "a", pd.NA, float("nan")])
    assert tiny.score(frame)["mixed"].to_list() == ["1", "a", None, None]


@pytest.mark.parametrize("out", [None, "shards", "one.parquet"])
def test_an_ordered_category_keeps_its_order(tiny, tmp_path, out):
    levels, cells = ["low", "unused", "mid", "high"], [None, None, "high", "low", "mid"]
    frame = pd.DataFrame(cloze_columns(5)).assign(level=pd.Categorical(cells, levels, ordered=True))
    result = tiny.score(frame, out=out and tmp_path / out, shard_rows=2).lazy().collect()
    assert result["level"].dtype == pl.Enum(levels)
    assert result["level"].to_list() == cells
    assert result["level"].to_pandas().cat.ordered


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([7, 7, 2]),
        pd.Index([*"cab"], name="id"),
        pd.MultiIndex.from_arrays([[1, 1, 0], [*"aab"]], names=["x", "y"]),
    ],
)
def test_a_result_goes_back_on_a_pandas_frame_by_its_row_column(tiny, index):
    frame = pd.DataFrame({"text": ["the dog", "cat", "a dog ran"]}, index=index)
    result = tiny.words(frame).to_pandas()
    joined = frame.iloc[result["row"]].assign(word=result["word"].array)
    assert joined["word"].tolist() == ["the", "dog", "cat", "a", "dog", "ran"]
    assert joined["text"].tolist() == ["the dog", "the dog", "cat", *["a dog ran"] * 3]
    assert joined.index.equals(index[[0, 0, 1, 2, 2, 2]])


def test_an_ordered_category_keeps_its_order_in_a_study(tiny):
    level = pd.Categorical(["high", "low"], ["low", "high"], ordered=True)
    words = {"target": "dog", "related": "cat", "unrelated": "the", "context": "a ___ ran ."}
    frame = pd.DataFrame(words | {"level": level})
    trials = fastcloze.prime(frame, models=tiny, by="level").trials
    choices = fastcloze.choose(frame, option_columns=["target", "related"], models=tiny).choices
    for result in trials, choices:
        assert result.collect()["level"].dtype == pl.Enum(["low", "high"])


def test_a_json_key_for_by_stays_an_integer(tiny, tmp_path):
    path = json_lines(tmp_path / "a.jsonl", REGIONS)
    assert tiny.words(path, by="item")["item"].to_list() == [0, 0, 1, 1]


def test_keys_that_differ_in_case_are_one_column_unless_an_object_has_both(tmp_path):
    rows = [{"Target": "a", "n": 1, "N": 2}, {"target": "b", "n": 3}, {" TARGET": 4}]
    table = open_source(json_lines(tmp_path / "a.jsonl", rows), [WantedColumn("target")]).read_all()
    assert table.to_pydict() == {"Target": ["a", "b", "4"], "n": [1, 3, None], "N": [2, None, None]}


def test_a_json_text_that_looks_like_a_date_stays_text(tmp_path):
    assert column_a(tmp_path, [], ["2020-01-01"]) == ["2020-01-01"]


def test_a_json_integer_that_no_float_holds_keeps_its_digits(tmp_path):
    path = json_lines(tmp_path / "a.jsonl", [{"id": 2**53 + 1}, {"ID": 1.5}])
    assert open_source(path).read_all()["id"].to_pylist() == [str(2**53 + 1), "1.5"]
