"""Scores against plain transformers."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from fastcloze import Engine, FastclozeError
from tests.support.checkpoints import KINDS
from tests.support.comparisons import TRICKY, assert_scores_match, assert_tricky_rows
from tests.support.helpers import (
    REFERENCE,
    assert_same_rows,
    cloze_rows,
    large_ones_only_in_full,
    reference,
)
from tests.support.internals import encoder_of

STORED = reference("scores")
DIRECT = [model for model in TRICKY["model"].unique() if "albert" not in model]


@pytest.mark.parametrize("model", large_ones_only_in_full(STORED))
def test_every_column_matches_transformers(model, checkpoint):
    engine = Engine(checkpoint(model) if model in KINDS else model, device="cpu", precision="fp32")
    assert_scores_match(engine, STORED[model])


@pytest.mark.parametrize("model", large_ones_only_in_full(DIRECT))
def test_tricky_rows_match_transformers(model):
    assert_tricky_rows(Engine(model, device="cpu", precision="fp32"), model)


def test_unscorable_rows_get_their_status_and_nulls(base):
    found = base.score(REFERENCE / "unscorable.tsv", top_k=2)
    assert found["status"].to_list() == found["expected_status"].to_list()
    for column in found.columns[found.columns.index("surprisal_bits") :]:
        assert found[column].is_null().to_list() == (found["status"] != "ok").to_list()


@pytest.mark.parametrize(
    ("context", "target", "status", "note"),
    [
        (None, "key", "missing_value", None),
        ("the ___ .", None, "missing_value", None),
        (" \u00a0", "key", "missing_value", None),
        ("the ___ .", " \t", "missing_value", None),
        ("the __ .", "key", "no_blank", None),
        ("the <mask> and ____ .", "key", "multiple_blanks", None),
        ("the ___ .", "[SEP]", "unknown_target", None),
        ("the ___ .", "\u200b", "missing_value", None),
        ("the k___ .", "ey", "target_not_aligned", None),
        ("the ___ .", "dog " * 70, "too_long", None),
        ("the ___", "key", "blank_at_end", None),
        ("[CLS] the ___ [SEP]", "key", "blank_at_end", None),
        ("a " * 70 + "___ 🦩.", "key", "ok", "windowed,unknown_context"),
    ],
)
def test_status_and_note(tiny, context, target, status, note):
    found = tiny.score({"context": [context], "target": [target]})
    assert found.select("status", "note").row(0) == (status, note)


def test_spellings_of_one_context_score_alike(tiny):
    contexts = [
        "the ___ ran.",
        "the [MASK] ran.",
        "<s> the <mask> ran. </s>",
        " [CLS]the ______ ran.[SEP]\n",
    ]
    found = tiny.score({"context": contexts, "target": ["dog", " dog", "dog\u00a0", "dog"]})
    assert found["surprisal_bits"].null_count() == 0
    assert found["surprisal_bits"].n_unique() == 1


def test_underscores_do_not_join_across_rows(tiny):
    found = tiny.score(
        {"context": ["the dog __", "_ ran", "the ___", "___ ran"], "target": ["a"] * 4}
    )
    assert found["status"].to_list() == ["no_blank", "no_blank", "blank_at_end", "ok"]


def test_a_row_scores_the_same_alone_shuffled_and_in_any_batch(tiny, tiny_model):
    rows = cloze_rows(300).with_row_index("id")
    together = tiny.score(rows).drop("row")
    assert_same_rows(
        tiny.score(rows.sample(fraction=1, shuffle=True, seed=1)).sort("id").drop("row"), together
    )
    assert_same_rows(pl.concat(tiny.score(rows[i]) for i in range(20)).drop("row"), together[:20])
    one_by_one = Engine(tiny_model, device="cpu", precision="fp32", max_batch_tokens=1)
    assert_same_rows(one_by_one.score(rows).drop("row"), together)


def test_surprisal_only_gives_the_same_surprisal(tiny):
    rows = cloze_rows(40)
    found = tiny.score(rows, surprisal_only=True)
    assert found.columns == [
        "row",
        "context",
        "target",
        "status",
        "note",
        "surprisal_bits",
        "n_pieces",
    ]
    assert_same_rows(found, tiny.score(rows).select(found.columns))


def test_a_context_with_thousands_of_targets_has_consistent_ranks(small):
    words = [w for w in encoder_of(small).tokenizer.get_vocab() if w.isascii() and w.isalpha()]
    found = small.score({"context": ["He saw the ___."] * len(words), "target": words})
    by_rank = found.sort("rank")
    assert by_rank["surprisal_bits"].is_sorted()
    assert by_rank["target"][0] == by_rank["top_token"][0]
    assert 0.9 < np.exp2(-found["surprisal_bits"].to_numpy()).sum() <= 1


def test_each_distinct_sequence_runs_once(tiny, sequences_run):
    targets = ["key", "dog", "cat", "hummingbird"] * 50
    tiny.score({"context": ["the ___ ran ."] * len(targets), "target": targets})
    # One mask, then the two l2r passes of the two-piece target.
    assert sorted(ids.shape for ids in sequences_run) == [(1, 6), (2, 7)]


def test_tables_of_every_library_give_the_same(tiny):
    rows = cloze_rows(5)
    expected = tiny.score(rows)
    as_pandas = pd.DataFrame(rows.to_dict(as_series=False))
    for table in rows.lazy(), rows.to_arrow(), as_pandas, rows.to_dicts():
        assert_same_rows(tiny.score(table), expected)
    categorical = tiny.score(rows.cast(pl.Categorical))
    assert categorical["surprisal_bits"].to_list() == expected["surprisal_bits"].to_list()
    assert tiny.score(rows.clear()).schema == expected.schema


def test_a_column_with_a_result_name_is_kept(tiny, caplog):
    found = tiny.score(cloze_rows(2).with_columns(rank=pl.lit("mine"), input_rank=1, Row=7))
    assert found.select("input_input_rank", "input_rank", "input_Row").row(0) == ("mine", 1, 7)
    assert "'rank'" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"multi_piece": "r2l"}, "l2r, original, joint"),
        ({"top_k": 10**6}, "at most"),
        ({"top_k": 2, "surprisal_only": True}, "Drop one"),
        ({"context_column": "sentence"}, "'context', 'target'.*`context_column`"),
    ],
)
def test_bad_options_name_the_cure(tiny, options, message):
    with pytest.raises(FastclozeError, match=message):
        tiny.score(cloze_rows(1), **options)
