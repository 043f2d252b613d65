"""The most probable whole words, against stored values and against scoring every word."""

import itertools

import numpy as np
import polars as pl
import pytest

import fastcloze
from fastcloze import Engine, FastclozeError, predict
from fastcloze.engine.tasks import word_search
from tests.support import helpers
from tests.support.checkpoints import VOCABULARY
from tests.support.helpers import REFERENCE, assert_same_rows, largest_difference

CONTEXTS = [
    "she opened the door with her ___.",
    "the dog saw a",
    "___ ran",
    "a ___ and ___",
    "we (___",
]


@pytest.fixture(scope="module")
def gpt2():
    return Engine("openai-community/gpt2", device="cpu", precision="fp32")


@pytest.fixture(scope="module")
def causal(checkpoint):
    return Engine(checkpoint("gpt2"), device="cpu", precision="fp32")


def test_gpt2_gives_the_words_that_transformers_does(gpt2):
    expected = pl.read_csv(REFERENCE / "whole_words.tsv", separator="\t")
    found = predict(expected["context"].unique(maintain_order=True).to_list(), model=gpt2)
    assert (
        found["context", "rank", "word", "n_pieces"].rows()
        == expected.select("context", "rank", "word", "n_pieces").rows()
    )
    assert largest_difference(found["surprisal_bits"], expected["surprisal_bits"]) < 0.03
    assert largest_difference(found["probability"], 2 ** -found["surprisal_bits"]) < 1e-9
    assert found["note"].drop_nulls().unique().to_list() == ["right_context_unused"]


def test_a_word_is_its_tokens_and_then_its_end(gpt2):
    """`score` gives the tokens alone, so it is a little less surprised, whatever the script."""
    contexts = ["Раз, два, три. Раз, два, три. Раз, два, ___", 'She shouted, "___', "___ was late."]
    found = predict(contexts, top_k=3, model=gpt2)
    assert found["word"][0] == "три"
    assert found["word"][6] == "The"
    scored = gpt2.score(found.select("context", target="word"))
    assert scored["n_pieces"].to_list() == found["n_pieces"].to_list()
    gap = found["surprisal_bits"] - scored["surprisal_bits"]
    assert gap.min() >= 0
    assert gap[::3].max() < 1  # The best word of each context is likely to end there.


def test_a_longer_list_begins_with_the_shorter_one(causal):
    few, many = (predict(CONTEXTS, top_k=k, model=causal) for k in (3, 30))
    assert few["status"].to_list() == ["ok"] * 9 + ["multiple_blanks"] + ["ok"] * 3
    first = many.filter(pl.col("rank").fill_null(1) <= 3)
    assert_same_rows(few.drop("note"), first.drop("note"), 0.03)


def test_slices_shards_and_resuming_change_nothing(causal, tmp_path, set_limits):
    whole = predict(CONTEXTS, model=causal)
    set_limits(causal, slice_bytes=1)
    assert_same_rows(predict(CONTEXTS, out=tmp_path, model=causal, shard_rows=2), whole)
    (tmp_path / "part-000001.parquet").unlink()
    assert_same_rows(predict(CONTEXTS, out=tmp_path, model=causal), whole)


@pytest.mark.parametrize("bound", ["rounds", "tokens"])
def test_a_search_that_meets_its_bound_says_so(gpt2, monkeypatch, bound):
    if bound == "rounds":
        monkeypatch.setattr(word_search, "_MAX_ROUNDS", 1)
    else:
        monkeypatch.setattr(word_search, "n_next_tokens", lambda top_k: 1)
    found = predict(
        ["At the zoo we saw elephants, zebras and a very tall ___."], top_k=2, model=gpt2
    )
    assert "giraffe" not in found["word"]
    assert found["note"].to_list() == ["search_cut_short"] * 2


def test_a_context_longer_than_the_window_keeps_its_end(causal):
    words = list(itertools.islice(itertools.cycle(["the", "dog", "saw", "a", "cat"]), 90))
    long, cut = (predict([" ".join(["she", *own])], model=causal) for own in (words, words[10:]))
    assert long["note"].str.contains("windowed").all()
    assert_same_rows(long.drop("context"), cut.drop("context"))


def test_a_masked_models_words_are_its_best_tokens_that_are_words(tiny):
    words = [token for token in VOCABULARY if token.isalpha()]
    scored = tiny.score({"context": CONTEXTS[0], "target": words}).sort("surprisal_bits")
    found = predict(CONTEXTS[:1], top_k=len(words) + 2, model=tiny)
    assert found["word"].to_list() == [*scored["target"], None, None]
    assert largest_difference(found["surprisal_bits"][:-2], scored["surprisal_bits"]) < 1e-4


def test_the_command_and_its_check(checkpoint, causal, tmp_path):
    pl.DataFrame({"context": CONTEXTS}).write_csv(file := tmp_path / "rows.csv")
    options = [file, "-m", checkpoint("gpt2"), "--top-k", 2]
    helpers.fastcloze("predict", *options, "-o", tmp_path / "out.parquet")
    assert_same_rows(
        fastcloze.scan(tmp_path / "out.parquet"), predict(file, top_k=2.0, model=causal)
    )
    assert "multiple_blanks" in helpers.fastcloze("check", "--for", "predict", *options).stdout
    with pytest.raises(FastclozeError, match="from 1 to 1,000"):
        predict(file, top_k=np.int64(5000), model=causal)


def test_a_context_that_ends_in_an_opening_sign_needs_no_blank(causal):
    bare, written = (
        predict([f'she saw "{end}', f"a dog-{end}"], model=causal) for end in ("", "___")
    )
    assert_same_rows(bare.drop("context"), written.drop("context"))
    assert set(bare["status"]) == {"ok"}


def test_a_curly_apostrophe_that_gpt2_spells_in_two_tokens_does_not_end_a_word(gpt2):
    context = "I didn’t go. She didn’t go. We didn’t go. They didn’t go. He ___"
    found = gpt2.predict([context], top_k=1)
    assert found["word"].item() == "didn’t"


@pytest.mark.full
def test_an_apostrophe_that_is_a_token_of_its_own_continues_a_word():
    engine = Engine("HuggingFaceTB/SmolLM2-135M", device="cpu", precision="fp32")
    contexts = ["I’m sorry. I looked for it, but I ___", "He asked, ‘Yes or no?’ She said, ‘___"]
    words = predict(contexts, top_k=5, model=engine)["word"]
    assert "couldn’t" in words[:5]
    assert not {"couldn", "didn", "don"} & set(words)
    assert "Yes" in words[5:]
