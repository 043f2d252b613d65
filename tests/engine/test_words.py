"""Per-word surprisal, and the pseudo-log-likelihood of whole texts."""

import math
import unicodedata

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastcloze import Engine, FastclozeError, scan
from fastcloze.ragged import Strings
from fastcloze.text.spans import at_white_space
from tests.support.helpers import (
    EXAMPLES,
    assert_same_rows,
    fastcloze,
    large_ones_only_in_full,
    largest_difference,
    reference,
)

PASSAGE = "the dog saw a hummingbird, and we ran. " * 20


def test_the_hummingbird_sentence(base):
    found = base.words({"text": ["We watched a hummingbird at the feeder."]})
    expected = pl.DataFrame(reference("sentences")["hummingbird"])  # From plain transformers.
    assert found["word"].to_list() == expected["word"].to_list()
    assert largest_difference(found["surprisal_bits"], expected["surprisal_bits"]) < 0.001


@pytest.mark.parametrize("method", ["l2r", "original", "joint"])
def test_each_word_is_scored_as_in_a_blank(tiny, method):
    texts = ['"We (saw) a dog\'s hummingbird-key," - she', "[CLS] é 🦩 cat [SEP]", PASSAGE]
    found = tiny.words({"text": texts}, multi_piece=method, top_k=2)
    assert found["word"][:6].to_list() == ["We", "saw", "a", "dog's", "hummingbird-key", "she"]
    places = found["row", "start", "end"].rows()
    cloze = {
        "context": [f"{texts[row][:start]}___{texts[row][end:]}" for row, start, end in places],
        "target": [texts[row][start:end] for row, start, end in places],
    }
    expected = tiny.score(cloze, multi_piece=method, top_k=2).drop("row", "context", "target")
    assert set(expected["note"]) >= {"windowed", "unknown_context"}
    assert_same_rows(found[expected.columns], expected, 1e-4)


@given(st.lists(st.text("ab é.,'“ \n\u00a0東$", max_size=12), min_size=1, max_size=5))
def test_words_are_split_at_white_space_and_lose_their_edge_punctuation(texts):
    marks = "".join(c for c in set("".join(texts)) if unicodedata.category(c)[0] == "P")
    expected = [(n, w.strip(marks)) for n, text in enumerate(texts) for w in text.split()]
    strings = Strings.from_arrow(pl.Series(texts).to_arrow())
    spans = at_white_space(strings)
    words = strings.gather(spans.start, spans.end).to_arrow().to_pylist()
    assert list(zip(spans.row, words, strict=True)) == [pair for pair in expected if pair[1]]


def test_a_text_with_nothing_to_score_still_gets_a_row(tiny):
    texts = {"text": [None, "...", "a ___ ran", "dog ran.", " "]}
    assert tiny.words(texts)["row", "word", "status"].rows() == [
        (0, None, "missing_value"),
        (1, None, "span_not_found"),
        (2, None, "multiple_blanks"),
        (3, "dog", "ok"),
        (3, "ran", "ok"),
        (4, None, "missing_value"),
    ]
    texts["text"].append("a 🦩")
    statuses = ["missing_value", "ok", "multiple_blanks", "ok", "missing_value", "unknown_target"]
    assert tiny.words(texts, per_text=True)["status"].to_list() == statuses


@pytest.mark.parametrize(
    ("words", "starts"),
    [
        ("saw a|dog.", [0, 6]),
        ("saw a dog", [0, 4, 6]),
        (["saw", "a dog", "."], [0, 4, 9]),
        ("a dog", [None]),  # Which `a`, if words could be skipped?
        ("saw a", [None]),
    ],
)
def test_the_users_own_words(tiny, words, starts):
    found = tiny.words({"text": ["saw a dog."], "mine": [words]}, words_column="mine")
    assert found["start"].to_list() == starts


def test_a_pattern_gives_the_words(tiny):
    found = tiny.words({"text": ["é, a dog."]}, word_pattern=r"\S*")
    assert found["word"].to_list() == ["é,", "a", "dog."]
    with pytest.raises(FastclozeError, match="regular expression"):
        tiny.words({"text": ["a"]}, word_pattern="(")


@pytest.mark.parametrize("model", large_ones_only_in_full(reference("per_text")))
def test_per_text_agrees_with_minicons(model):
    engine, rows = (
        Engine(model, device="cpu", precision="fp32"),
        pl.DataFrame(reference("per_text")[model]),
    )
    for method in "original", "l2r":
        found = engine.words(rows["text"].to_frame(), per_text=True, multi_piece=method)
        assert found["n_pieces"].to_list() == rows["n_pieces"].to_list()
        assert largest_difference(found["pll_nats"], rows[method]) < 0.001
        assert largest_difference(found["surprisal_bits"], rows[method] / -math.log(2)) < 0.001


@pytest.mark.parametrize("per_text", [False, True])
def test_a_long_passage_streams_within_the_budget(
    tiny, tiny_model, per_text, tmp_path, set_limits, sequences_run
):
    texts = {"text": ["", PASSAGE, "a dog", PASSAGE[4:], None]}
    expected = tiny.words(texts, per_text=per_text)
    sequences_run.clear()
    engine = Engine(tiny_model, device="cpu", precision="fp32", max_batch_tokens=200)
    set_limits(engine, slice_bytes=9000)
    found = engine.words(texts, per_text=per_text, out=tmp_path, shard_rows=2)
    assert_same_rows(found, expected)
    assert max(ids.size for ids in sequences_run) <= 200


def test_the_command_writes_what_python_gives(tiny, tiny_model, tmp_path):
    fastcloze(
        "words",
        EXAMPLES / "texts.csv",
        "-m",
        tiny_model,
        "-o",
        tmp_path,
        "--device=cpu",
        "--precision=fp32",
    )
    assert_same_rows(scan(tmp_path), tiny.words(EXAMPLES / "texts.csv"))


CORPUS = {"item": [1, 1, 1, 1, 2, 2], "word": ["we", "saw", None, " a dog.", "she", "ran."]}
BY = {"text_column": "word", "by": "item"}


@pytest.mark.parametrize("shard_rows", [1, 3, 50])
def test_rows_that_are_words_are_scored_in_their_texts(tiny, tmp_path, shard_rows):
    found = tiny.words(CORPUS, out=tmp_path, shard_rows=shard_rows, **BY).collect()
    assert found.select(list(CORPUS)).to_dict(as_series=False) == CORPUS
    assert found["status"][2] == "missing_value"
    texts = {"text": ["we saw a dog.", "she ran."], "own": ["we|saw|a dog.", "she|ran."]}
    expected = tiny.words(texts, words_column="own")["surprisal_bits"]
    assert largest_difference(found["surprisal_bits"].drop_nulls(), expected) < 1e-4
    with pytest.raises(FastclozeError, match="differs in: join"):
        tiny.words(CORPUS, out=tmp_path, join="", **BY)


def test_a_text_whose_rows_are_apart_is_an_error_even_as_written(tiny):
    with pytest.raises(
        FastclozeError, match=r"Row 5 .* item 1, which began in row 0.*participant.$"
    ):
        tiny.words(CORPUS | {"item": [1, 1, 1, 2, 2, 1]}, as_written=True, **BY)


def test_the_tokens_of_a_text_add_up_to_it(tiny, set_limits):
    texts = {"text": [None, "[CLS] é hummingbird. [SEP]", "a ___", PASSAGE, "a 🦩"]}
    set_limits(tiny, slice_bytes=9000)
    tokens = tiny.words(texts, per_token=True)
    assert tokens["token", "start", "status"].rows()[:6] == [
        (None, None, "missing_value"),
        *[("e", 6, "ok"), ("humming", 8, "ok"), ("##bird", 15, "ok"), (".", 19, "ok")],
        (None, None, "multiple_blanks"),
    ]
    assert tokens["status", "note"].rows()[-2:] == [
        ("ok", "unknown_context"),
        ("unknown_target", None),
    ]
    sums = [tokens.filter(row=row)["surprisal_bits"].sum() for row in (1, 3)]
    expected = tiny.words(texts, per_text=True)["surprisal_bits"].drop_nulls()
    assert largest_difference(sums, expected) < 1e-2
