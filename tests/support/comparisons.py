"""Hold an engine's results against rows made by `tests.reference.make`."""

import numpy as np
import polars as pl

from tests.support.helpers import REFERENCE, largest_difference

METHODS = ["l2r", "original", "joint"]
TRICKY = pl.read_csv(REFERENCE / "cloze.tsv", separator="\t")


def assert_scores_match(engine, stored):
    expected = pl.DataFrame(stored)
    for method in METHODS:
        found = engine.score(expected.select("context", "target"), multi_piece=method, top_k=3)
        assert largest_difference(found["surprisal_bits"], expected[method]) < 1e-3
        assert largest_difference(found["entropy_bits"], expected["entropy_bits"]) < 1e-3
        assert (
            largest_difference(found["top_probs"].to_list(), expected["top_probs"].to_list()) < 1e-4
        )
        for name in "n_pieces", "rank", "top_tokens":
            assert found[name].to_list() == expected[name].to_list()
        assert found["top_token"].to_list() == expected["top_tokens"].list.first().to_list()
    is_long = expected["context"].str.len_chars() > 1000
    notes = found["note"].fill_null("")
    assert notes.str.contains("windowed").to_list() == is_long.to_list()
    assert (notes == "inner_separator").equals(expected["context"].str.contains(r"\[SEP]"))
    assert set(notes) <= {"", "windowed", "inner_separator"}


def assert_tricky_rows(engine, model):
    rows = TRICKY.filter(model=model)
    assert len(rows)
    for method in METHODS:
        found = engine.score(rows, multi_piece=method, as_written=True)
        assert largest_difference(found["surprisal_bits"], rows[f"expected_{method}_bits"]) < 1e-3
        assert largest_difference(found["entropy_bits"], rows["expected_entropy_bits"]) < 1e-3
        assert largest_difference(found["top_prob"], rows["expected_top_prob"]) < 1e-4
        assert found["n_pieces"].to_list() == rows["expected_pieces"].to_list()
        assert found["rank"].to_list() == rows["expected_rank"].to_list()


def digests(table, layers):
    vectors = np.stack([table[f"layer_{n}"].to_numpy() for n in layers], axis=1)
    ends = vectors[..., 0], vectors[..., -1]
    return np.stack([*ends, vectors[..., ::2].mean(-1), vectors[..., 1::3].mean(-1)], axis=-1)


def assert_vectors_match(engine, stored):
    rows, layers = pl.DataFrame(stored), stored[0]["layers"]
    tolerance = 2e-4 * max(np.abs(rows["mean"].to_list()).max() / 5, 1)  # Some layers are large.
    start = pl.col("before").str.len_chars()
    given = rows.select(
        text=pl.concat_str("before", "word", "after"),
        start=start,
        end=start + pl.col("word").str.len_chars(),
    )
    for pool in "mean", "first", "last":
        found = engine.embed(given, layers=layers, pool=pool)
        assert largest_difference(digests(found, layers), rows[pool].to_list()) < tolerance
        assert found["word"].equals(rows["word"])
    assert found["note"].eq_missing("windowed").equals(given["text"].str.len_chars() > 1000)
    for highest in range(1, len(layers)):  # The graph ends at the highest layer that is asked for.
        lower = digests(engine.embed(given, layers=layers[:highest]), layers[:highest])
        assert largest_difference(lower, np.array(rows["mean"].to_list())[:, :highest]) < tolerance

    cloze = rows.select(context=pl.format("{}___{}", "before", "after"), target="word")
    for only in False, True:
        found = engine.score(cloze, layers=layers, surprisal_only=only)
        assert largest_difference(digests(found, layers), rows["mask"].to_list()) < tolerance
