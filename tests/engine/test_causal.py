"""Causal models against plain transformers (tests/reference) and published values."""

import math

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcloze import Engine, FastclozeError, prime
from tests.support.causal_variants import LONG_TEXT, NEO, TARGETS
from tests.support.helpers import (
    REFERENCE,
    assert_same_rows,
    largest_difference,
    reference,
    research_data,
)

GPT2 = "openai-community/gpt2"
CASES = pl.read_csv(REFERENCE / "causal.tsv", separator="\t")
STORED = reference("conventions")
(TEXT,) = STORED["text"]


@pytest.fixture(scope="module")
def gpt2():
    return Engine(GPT2, device="cpu", precision="fp32")


@pytest.fixture(scope="module")
def tiny_causal(checkpoint):
    return Engine(checkpoint("gpt2"), device="cpu", precision="fp32")


@pytest.mark.parametrize(
    "model",
    [
        m if m == GPT2 else pytest.param(m, marks=pytest.mark.full)
        for m in sorted(set(CASES["model"]))
    ],
)
def test_every_column_matches_transformers(model, gpt2):
    rows, tolerance = CASES.filter(model=model), 0.005 if "pythia" in model else 0.001
    engine = gpt2 if model == GPT2 else Engine(model, device="cpu", precision="fp32")
    found = engine.score(rows, correct_boundaries=True)
    for ours, theirs in {
        "surprisal_bits": "bits",
        "corrected_surprisal_bits": "corrected_bits",
        "n_pieces": "pieces",
        "rank": "rank",
        "top_prob": "top_prob",
        "entropy_bits": "entropy_bits",
    }.items():
        expected = rows[f"expected_{theirs}"].fill_null(-1)
        assert largest_difference(found[ours].fill_null(-1), expected) < tolerance, ours
    noted = found.filter(note="right_context_unused")["case"]
    assert noted.to_list() == ["text after the blank", "first word", "after a bracket"]


@pytest.mark.parametrize("n_rows", [110, pytest.param(None, marks=pytest.mark.full)])
def test_provo_matches_pimentel_and_meister_across_shards(gpt2, tmp_path, n_rows):
    """The file spells two characters as GPT-2's vocabulary does, in three cells. The authors scored
    the characters themselves, which the corpus's texts.txt has."""
    rows = pl.read_csv(
        research_data("provo/published_gpt2.tsv"), separator="\t", infer_schema=False
    )
    rows = rows[:n_rows].with_columns(pl.col("word").str.replace_many({"Ãĳ": "Ñ", "Ãķ": "Õ"}))
    options = {"text_column": "word", "by": "text_id", "correct_boundaries": True}
    found = gpt2.words(rows, out=tmp_path, shard_rows=n_rows and 40, **options).collect()
    assert len(found) == (n_rows or 2745)
    for ours, theirs in {"": "surprisal_buggy", "corrected_": "surprisal"}.items():
        expected = found[theirs].cast(float) / math.log(2)
        assert largest_difference(found[f"{ours}surprisal_bits"], expected) < 0.005


@pytest.mark.parametrize("case", STORED["tokens"], ids=lambda c: f"{c['bos']}-{c['window']}")
def test_tokens_words_and_texts_match_a_plain_loop_over_the_windows(gpt2, case):
    options = {name: case[name] for name in ("bos", "window", "stride")}
    expected = pl.Series(case["bits"], dtype=pl.Float64)
    tokens = gpt2.words([TEXT], per_token=True, **options)
    assert largest_difference(tokens["surprisal_bits"].fill_null(-1), expected.fill_null(-1)) < 1e-3
    assert [TEXT[start:end] for start, end in tokens["start", "end"].rows()] == list(
        tokens["token"]
    )
    assert (tokens["note"] == "windowed").sum() == max(
        len(expected) - case["window"] + case["bos"], 0
    )

    words = gpt2.words([TEXT], word_pattern=r"\S+", **options)
    assert words["status"][0] == ("ok" if case["bos"] else "no_context")
    assert words["surprisal_bits"].sum() == pytest.approx(expected.sum(), abs=2e-3)
    whole = gpt2.words([TEXT], per_text=True, **options).row(0, named=True)
    assert whole["log_prob_nats"] == pytest.approx(-expected.sum() * math.log(2), abs=2e-3)
    assert whole["n_pieces"] == expected.count()
    assert ("first_token_unscored" in (whole["note"] or "")) != case["bos"]


def test_vectors_match_transformers(gpt2):
    expected = pl.DataFrame(STORED["vectors"])
    found = gpt2.embed({"text": TEXT, "word": expected["word"]}, layers=6)["layer_6"].to_numpy()
    assert largest_difference(found[:, :8], expected["start_of_layer_6"].to_list()) < 1e-3


def test_a_long_context_keeps_its_end_and_a_written_start_token_counts_once(gpt2):
    contexts = [
        TEXT[:-1] + " and then",
        " lift alone and then",
        "<|endoftext|> lift alone and then",
    ]
    found = gpt2.score({"context": contexts, "target": "we"}, window=6, as_written=True)
    assert found["note"].to_list() == ["windowed", None, None]
    assert np.ptp(found["surprisal_bits"].to_numpy()) < 1e-4


WORDS = st.lists(
    st.sampled_from(["the", "dog", "cat", "saw", "a", "hummingbird"]), min_size=1, max_size=3
)


@settings(max_examples=15)
@given(rows=st.lists(st.tuples(WORDS, WORDS), min_size=2, max_size=10))
def test_a_row_scores_the_same_alone_as_among_rows_that_share_its_prefix(tiny_causal, rows):
    table = pl.DataFrame([{"context": " ".join(c), "target": " ".join(t)} for c, t in rows])
    options = {"correct_boundaries": True, "layers": "last"}
    alone = pl.concat(tiny_causal.score(row, **options) for row in table.iter_slices(1))
    together = tiny_causal.score(table, **options)
    assert_same_rows(together.drop("row", "rank"), alone.drop("row", "rank"))


def test_a_leading_space_and_a_written_start_token_mean_the_same_everywhere(tiny_causal):
    rows = {"context": ["he saw,___", "he saw,", "he saw, ___"], "target": " a"}
    assert tiny_causal.score(rows)["surprisal_bits"].n_unique() == 1
    tokens = tiny_causal.words(["the dog", "<|endoftext|>the dog"], per_token=True)
    plain, written = (tokens.filter(row=n, status="ok")["surprisal_bits"] for n in (0, 1))
    assert largest_difference(written, plain) < 1e-4
    cells = {"id": 1, "text": ["the", " dog"]}
    joined, spaced = (
        tiny_causal.words(cells, by="id", join=j)["surprisal_bits"] for j in ("", " ")
    )
    assert largest_difference(joined, spaced) < 1e-4


def test_prime_takes_both_kinds_of_model(tiny, tiny_causal):
    row = {"target": "dog", "related": "cat", "unrelated": "door", "context": "she saw a ___ ."}
    trials = prime([row], models=[tiny, tiny_causal], scenarios="word").trials.collect()
    assert trials["status"].to_list() == ["ok"] * 4
    expected = tiny_causal.score({"context": "cat. she saw a", "target": "dog"})["surprisal_bits"]
    assert trials["related_surprisal_bits"][2] == pytest.approx(expected.item(), abs=1e-4)


def test_options_for_the_other_kind_of_model_are_refused(tiny, tiny_causal):
    row = {"context": "a ___ .", "target": "dog"}
    with pytest.raises(FastclozeError, match="correct_boundaries=True is for causal models"):
        tiny.score(row, correct_boundaries=True)
    with pytest.raises(FastclozeError, match="`stride` must be less"):
        tiny_causal.words(["a dog"], stride=500)


@pytest.mark.full
def test_the_real_gpt_neo_matches_transformers_past_its_window():
    engine, expected = (
        Engine(NEO, device="cpu", precision="fp32"),
        reference("causal_networks")[NEO],
    )
    tokens = engine.words([LONG_TEXT], per_token=True)["surprisal_bits"]
    assert len(tokens) > 300
    assert largest_difference(tokens, expected["tokens"]) < 0.001
    in_a_tree = engine.score({"context": LONG_TEXT, "target": TARGETS})["surprisal_bits"]
    assert largest_difference(in_a_tree, expected["targets"]) < 0.001
