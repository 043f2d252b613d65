"""Vectors against plain transformers, and finding the word to embed."""

import numpy as np
import polars as pl
import pytest

from fastcloze import Engine, FastclozeError, scan
from tests.support.checkpoints import HIDDEN, KINDS
from tests.support.comparisons import TRICKY, assert_vectors_match
from tests.support.helpers import (
    EXAMPLES,
    assert_same_rows,
    fastcloze,
    large_ones_only_in_full,
    largest_difference,
    reference,
)

STORED = reference("vectors")


@pytest.mark.parametrize("model", large_ones_only_in_full(STORED))
def test_vectors_match_transformers(model, checkpoint):
    engine = Engine(checkpoint(model) if model in KINDS else model, device="cpu", precision="fp32")
    assert_vectors_match(engine, STORED[model])


def test_the_two_banks_part_as_the_layers_rise(base, sequences_run):
    text = "The bank raised rates while we sat on the river bank."
    found = base.embed({"text": [text] * 2, "start": [4, 48], "end": [8, 52]}, layers="0,8,12")
    assert [len(ids) for ids in sequences_run] == [1]
    for expected in reference("sentences")["banks"]:  # From plain transformers.
        a, b = found[f"layer_{expected['layer']}"].to_numpy()
        cosine = a @ b / np.linalg.norm(a) / np.linalg.norm(b)
        assert cosine == pytest.approx(expected["cosine"], abs=1e-4)


@pytest.mark.parametrize(
    ("combine", "join"),
    [("sum", sum), ("mean", lambda layers: np.mean(layers, axis=0)), ("concat", np.hstack)],
)
def test_layers_combine(tiny, combine, join):
    apart = tiny.embed(EXAMPLES / "spans.csv", layers="last3")
    found = tiny.embed(EXAMPLES / "spans.csv", layers="1-3", combine=combine)["vector"]
    expected = join([apart[f"layer_{n}"].to_numpy() for n in (1, 2, 3)])
    assert largest_difference(found.to_numpy(), expected) < 1e-5


def test_every_way_to_give_a_word_gives_the_same_vector(tiny):
    rows = [
        {"text": "é a dog, dogs ran.", "start": "4", "end": "7.0"},
        {"text": "é a<strong> dog</strong>, dogs ran.", "start": "NA", "word": "dog"},
        {"text": "é <strong>a</strong> <strong>dog</strong>, dogs ran.", "start": "4", "end": "7"},
        {"text": "é a dog, dogs ran.", "word": " Dog "},
        {"text": "[CLS] é a dog, dogs ran. [SEP]", "word": "dog"},
    ]
    found = tiny.embed(rows)
    assert found.select("start", "end", "word").rows() == [(4, 7, "dog")] * 4 + [(10, 13, "dog")]
    assert np.ptp(found["layer_3"].to_numpy(), axis=0).max() == 0


@pytest.mark.parametrize(
    ("row", "status"),
    [
        ({"text": "the dog saw the dog", "word": "dog"}, "ambiguous_span"),
        ({"text": "Dog saw the dog", "word": "dog"}, "ambiguous_span"),
        ({"text": "café cafe\u0301", "word": "café"}, "ambiguous_span"),
        ({"text": "he won't", "word": "won"}, "span_not_found"),
        ({"text": "the dogs", "word": "dog"}, "span_not_found"),
        ({"text": "cafe\u0301 a", "word": "cafe"}, "span_not_found"),
        ({"text": "the dog", "word": ""}, "missing_value"),
        ({"text": None, "word": "dog"}, "missing_value"),
        ({"text": "the dog"}, "span_not_found"),
        ({"text": "the <strong>dog"}, "span_not_found"),
        ({"text": "</strong>the<strong> dog"}, "span_not_found"),
        ({"text": "the<strong> </strong>dog"}, "span_not_found"),
        ({"text": "the dog", "start": 4, "end": 8}, "span_not_found"),
        ({"text": "the dog", "start": -3, "end": 7}, "span_not_found"),
        ({"text": "the dog", "start": 4.5, "end": 7}, "span_not_found"),
        ({"text": "the dog", "start": "x", "end": "7"}, "span_not_found"),
        ({"text": "[CLS] dog", "start": 0, "end": 5}, "span_not_found"),
        ({"text": "the dog a", "start": 5, "end": 7}, "target_not_aligned"),
        ({"text": "the <strong>🦩</strong>"}, "unknown_target"),
    ],
)
def test_a_word_that_cannot_be_placed_gets_a_status_and_leaves_other_rows_alone(tiny, row, status):
    good = {"text": "a <strong>cat</strong> ran"}
    found = tiny.embed([good, row, good])
    assert found["status"].to_list() == ["ok", status, "ok"]
    assert found["layer_3"].to_list() == [
        (v := tiny.embed([good])["layer_3"].to_list()[0]),
        None,
        v,
    ]


def test_null_vectors_keep_their_places_among_rows_of_many_lengths(tiny):
    """polars 1 cannot take a slice of an Arrow column of vectors that has nulls."""
    rows = TRICKY["context", "target"]
    found = tiny.score(rows, layers="last")
    assert 0 < found["layer_3"].null_count() < len(rows)
    assert found["layer_3"].is_null().to_list() == (found["status"] != "ok").to_list()


@pytest.mark.parametrize("layers", ["4", "last5", "last0", "2-1", "-1", "top", ""])
def test_layers_that_do_not_exist_are_refused(tiny, layers):
    with pytest.raises(FastclozeError, match=r'`layers`|layers="'):
        tiny.embed(EXAMPLES / "spans.csv", layers=layers)


def test_shards_of_many_spans_resume_and_hold_fixed_size_vectors(tiny, tmp_path, set_limits):
    texts = {
        "id": range(9),
        "text": [f"<strong>{'a ' * n}dog</strong> " * (n % 4) + "." for n in range(9)],
    }
    expected = tiny.embed(texts, layers="all")
    assert expected["span_index"].to_list()[:7] == [None, 0, 0, 1, 0, 1, 2]
    assert expected["id"].equals(expected["row"])
    assert expected.schema["layer_0"] == pl.Array(pl.Float32, HIDDEN)
    set_limits(tiny, slice_bytes=5000)
    tiny.embed(texts, layers="all", out=tmp_path, shard_rows=4)
    (tmp_path / "part-000001.parquet").unlink()
    assert_same_rows(tiny.embed(texts, layers="all", out=tmp_path), expected, 1e-5)


def test_the_command_writes_what_python_gives(tiny, tiny_model, tmp_path):
    options = ["--layers", "last2", "--combine", "mean", "--pool", "last", "--device", "cpu"]
    fastcloze(
        "embed",
        EXAMPLES / "spans.csv",
        "-m",
        tiny_model,
        "-o",
        tmp_path,
        *options,
        "--precision=fp32",
    )
    expected = tiny.embed(EXAMPLES / "spans.csv", layers=[2, 3], combine="mean", pool="last")
    assert_same_rows(scan(tmp_path), expected, 1e-5)
