"""Similarity on other tables than CoSimLex: one word across two texts, and other column names."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.spatial.distance import cosine

from fastcloze import FastclozeError, similarity
from tests.support.helpers import (
    EXAMPLES,
    SMALL,
    assert_same_rows,
    fastcloze,
    largest_difference,
    research_data,
)

SENSES = pl.read_csv(EXAMPLES / "senses.csv")
PAIRS = pl.read_csv(EXAMPLES / "pairs.tsv", separator="\t", quote_char=None)
TEXTS = ["sentence1", "sentence2"]


def test_raw_c_gives_the_reference_figures(base):
    options = {"word_column": "string", "gold": "mean_relatedness", "layers": ["last1", "last4"]}
    result = similarity(research_data("raw-c/raw-c.csv"), text_column=TEXTS, model=base, **options)
    assert result.statuses == {"ok": 672}
    # From plain transformers.
    assert largest_difference(result.metrics["rating_spearman"], [0.672, 0.663]) < 0.002


def test_each_row_is_rated_from_its_own_two_texts(small, tmp_path):
    """The two columns' shards end at different rows, and each has rows without a vector."""
    rows = SENSES.clone()
    rows[1, "sentence1"], rows[4, "sentence2"] = "No such word.", "Paper is paper."
    vectors = []
    for name, folder, size in ("sentence1", "context1", 3), ("sentence2", "context2", 5):
        options = {"text_column": name, "out": tmp_path / folder, "shard_rows": size}
        vectors.append(small.embed(rows, **options).collect()["layer_2"].to_list())
    options = {"text_column": TEXTS, "layers": "last", "gold": "relatedness"}
    result = similarity(rows, from_shards=tmp_path, **options)
    assert result.pairs.columns[:4] == ["row", "config", "sim", "status"]
    assert result.statuses == {"ok": 6, "span_not_found": 1, "ambiguous_span": 1}
    rated = result.pairs.filter(status="ok")
    expected = [1 - cosine(vectors[0][row], vectors[1][row]) for row in (0, 2, 3, 5, 6, 7)]
    assert largest_difference(rated["sim"], expected) < 1e-6
    correlations = [f(expected, rated["relatedness"])[0] for f in (stats.spearmanr, stats.pearsonr)]
    found = result.metrics["rating_spearman", "rating_pearson"].row(0)
    assert found == pytest.approx(correlations, abs=1e-5)
    assert_same_rows(similarity(rows, model=small, **options).pairs, result.pairs)


def test_tags_and_word_columns_agree_and_one_pair_of_offsets_is_not_used(small):
    def sims(rows, **options):
        return similarity(rows, text_column=TEXTS, model=small, **options).pairs["sim"].to_numpy()

    row = {
        "sentence1": "Two banks closed.",
        "sentence2": "A bank opened.",
        "a": "banks",
        "b": "bank",
    }
    expected = sims([row], word_column=["a", "b"])
    tagged = {"sentence1": "Two <strong>banks</strong> closed.", "start": 0, "end": 1}
    tagged["sentence2"] = "A <strong>bank</strong> opened."
    assert np.isfinite(expected).all()
    assert largest_difference(sims([tagged]), expected) < 1e-6


def test_two_word_contexts_may_have_any_names_and_may_stand_alone(small):
    expected = similarity(PAIRS, model=small)
    rows = PAIRS.rename({"context1": "x", "context2": "y", "sim1": "in x", "sim2": "in y"})
    both = similarity(rows, text_column=["x", "y"], gold=["in x", "in y"], model=small)
    assert_same_rows(both.metrics, expected.metrics)
    alone = similarity(rows, text_column="y", gold="in y", model=small)
    assert largest_difference(alone.pairs["sim"], expected.pairs["sim2"]) < 1e-6
    assert alone.metrics["n"].to_list() == [8, 8]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (SENSES.drop("word"), {"text_column": TEXTS}, "which word to compare"),
        (SENSES, {"text_column": TEXTS, "gold": "rating"}, "no column 'rating'"),
        (SENSES, {"text_column": TEXTS, "gold": "word"}, "word of pair 1 is 'bank'"),
        (SENSES, {"text_column": TEXTS, "submission": True}, "two words in each"),
        (SENSES, {"text_column": "sentence1", "word_column": "word"}, "in two texts"),
        (PAIRS, {"gold": "sim1"}, "`gold` twice"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(tiny, tmp_path, rows, options, message):
    with pytest.raises(FastclozeError, match=message):
        similarity(rows, tmp_path / "out", model=tiny, **options)
    assert not (tmp_path / "out").exists()


def test_the_command_on_the_example(tmp_path):
    options = "--text-column=sentence1", "--text-column=sentence2", "--gold=relatedness", "--sweep"
    done = fastcloze("similarity", EXAMPLES / "senses.csv", "-m", SMALL, "-o", tmp_path, *options)
    assert "rating_pearson" in done.stdout
    assert "Rating (Pearson)" in (tmp_path / "layers.svg").read_text()
    assert "last2: Spearman" in (tmp_path / "predictions.svg").read_text()


def test_a_causal_model_warns_and_equal_vectors_give_no_correlation(checkpoint, caplog):
    words = ["dog", "cat", "door", "key", "her"]
    rows = [
        {"a": f"the {word} ran", "b": f"the {word} saw", "word": word, "gold": rating}
        for rating, word in enumerate(words)
    ]
    result = similarity(rows, text_column=["a", "b"], gold="gold", model=checkpoint("gpt2"))
    assert "does not see the words after" in caplog.text
    assert set(result.pairs["sim"]) == {1}
    assert result.metrics["rating_spearman"].is_null().all()


def test_stored_vectors_of_other_words_are_refused(small, tmp_path):
    rows = [{"a": "the <strong>river</strong> bank", "b": "a <strong>city</strong> bank"}]
    rows = pl.DataFrame(rows).with_columns(word=pl.lit("bank"))
    similarity(rows, tmp_path, text_column=["a", "b"], word_column="word", model=small)
    with pytest.raises(FastclozeError, match="vectors of the words in tags"):
        similarity(rows, text_column=["a", "b"], from_shards=tmp_path)


def test_an_empty_table_gives_no_pairs(small):
    assert similarity(SENSES.clear(), text_column=TEXTS, model=small).pairs.is_empty()


def test_an_empty_logical_column_as_r_saves_it_means_no_ratings(small):
    empty = pl.lit(None, pl.Boolean)
    assert similarity(PAIRS.with_columns(sim1=empty, sim2=empty), model=small).metrics is None
    with pytest.raises(FastclozeError, match="holds true and false"):
        similarity(PAIRS.with_columns(sim1=True), model=small)
