"""Similarity by dependencies, with a real spaCy model."""

import gzip
import os
import sys
from importlib.util import find_spec

import numpy as np
import polars as pl
import pytest
import spacy

from fastcloze import FastclozeError, similarity
from fastcloze.studies.similarity.dce import read_vectors
from tests.support.helpers import EXAMPLES, fastcloze, largest_difference, research_data

# Uncentered Pearson and Spearman with en_core_web_lg 3.8.0, from an independent implementation.
REFERENCE = {
    "adj": (0.181, 0.370),
    "verb": (0.142, 0.313),
    "noun": (0.372, 0.418),
    "noun+adj": (0.400, 0.430),
    "noun+verb": (0.370, 0.371),
    "noun+verb+adj": (0.407, 0.399),
    "word-only": (0.018, 0.352),
}
WORDS = ["dog", "cat", "chase", "black", "farm", "small"]
ROW = {
    "context1": "The black <strong>dogs</strong> from the farm chased "
    "a small <strong>cat</strong>.",
    "context2": "The <strong>dog</strong> chased the <strong>cat</strong>.",
}


@pytest.fixture(scope="module")
def model():
    installed = [name for name in ("en_core_web_lg", "en_core_web_md") if find_spec(name)]
    if name := os.environ.get("FASTCLOZE_TEST_SPACY_MODEL") or next(iter(installed), None):
        return name
    pytest.skip("run python -m spacy download en_core_web_md, or set FASTCLOZE_TEST_SPACY_MODEL")


def as_text(vectors):
    return "".join(f"{w} {' '.join(map(str, v))}\n" for w, v in vectors.items()).encode()


def as_binary(vectors, end=b"\n"):
    return b"".join(f"{w} ".encode() + v.astype("<f4").tobytes() + end for w, v in vectors.items())


def test_each_config_averages_the_right_neighbours(model, tmp_path):
    """With one axis for each word, a cosine is shared words over the root of the two counts."""
    (tmp_path / "axes.txt").write_bytes(as_text(dict(zip(WORDS, np.eye(6), strict=True))))
    unknown = ROW | {"context2": "A <strong>horse</strong> and a <strong>cat</strong>."}
    options = {"method": "dce", "spacy_model": model, "vectors": tmp_path / "axes.txt"}
    result = similarity([ROW, unknown], **options)
    found = dict(result.pairs.filter(row=0)["config", "sim1"].rows())
    expected = dict.fromkeys(REFERENCE, 0) | {
        "verb": 1 / 2,
        "noun+verb": 1 / 2,
        "noun+verb+adj": 1 / 3,
    }
    assert found == pytest.approx(expected)
    assert result.statuses == {"ok": 1, "no_vector": 1}
    assert result.pairs.filter(row=1)["sim2"].is_null().all()
    linked = similarity([ROW], link_prepositions=True, **options).pairs
    assert linked.filter(config="noun+verb+adj")["sim1"].item() == pytest.approx(1 / 12**0.5)


def test_one_word_across_two_texts_differs_by_its_neighbours(model, tmp_path):
    (tmp_path / "axes.txt").write_bytes(as_text(dict(zip(WORDS, np.eye(6), strict=True))))
    row = {"a": "I saw a black dog.", "b": "I saw a small dog.", "word": "dog"}
    options = {"method": "dce", "spacy_model": model, "vectors": tmp_path / "axes.txt"}
    found = dict(similarity([row], text_column=["a", "b"], **options).pairs["config", "sim"].rows())
    assert (found["adj"], found["word-only"]) == pytest.approx((1 / 2, 1))


def test_word_only_is_the_cosine_of_the_two_words_whatever_their_neighbours(model, tmp_path):
    vectors = dict(zip(WORDS, np.eye(6), strict=True))
    vectors["cat"] = 3 * vectors["dog"] + 4 * vectors["cat"]  # Its cosine with dog is 3 / 5.
    (tmp_path / "slanted.txt").write_bytes(as_text(vectors))
    result = similarity([ROW], method="dce", spacy_model=model, vectors=tmp_path / "slanted.txt")
    found = result.pairs.filter(config="word-only")["sim1", "sim2"]
    assert found.row(0) == pytest.approx((3 / 5, 3 / 5))


def test_the_tagged_words_are_the_ones_rated(model, tmp_path):
    (tmp_path / "axes.txt").write_bytes(as_text(dict(zip(WORDS, np.eye(6), strict=True))))
    rows = [
        ROW | {"context1": "A <strong>farm dog</strong> saw a <strong>dog</strong>."},
        ROW | {"context1": "A <strong>dog</strong>house hid a <strong>cat</strong>."},
    ]
    found = similarity(rows, method="dce", spacy_model=model, vectors=tmp_path / "axes.txt").pairs
    assert found.filter(config="word-only")["sim1", "status"].rows() == [
        (pytest.approx(0.5**0.5), "ok"),
        (None, "target_not_aligned"),
    ]


def test_the_command_uses_the_models_own_vectors(model, tmp_path):
    done = fastcloze(
        "similarity",
        EXAMPLES / "pairs.tsv",
        "--method",
        "dce",
        "--spacy-model",
        model,
        "-o",
        tmp_path,
    )
    assert all(config in done.stdout for config in REFERENCE)
    expected = (vocab := spacy.load(model).vocab)["bank"].similarity(vocab["shore"])
    found = pl.read_parquet(tmp_path / "pairs.parquet").filter(config="word-only", row=0)
    assert found["sim1"].item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.full
def test_cosimlex_figures_match_the_reference(model):
    if "en_core_web_lg" not in model:
        pytest.skip("the reference is for en_core_web_lg")
    found = similarity(research_data("cosimlex/cosimlex_en.csv"), method="dce", spacy_model=model)
    figures = found.metrics["change_uncentered", "rating_spearman"]
    assert largest_difference(figures, list(REFERENCE.values())) < 0.02
    # The word-only change is so near zero that it needs a closer limit of its own.
    word_only = found.metrics.filter(config="word-only")["change_uncentered"].item()
    assert word_only == pytest.approx(REFERENCE["word-only"][0], abs=0.009)


@pytest.mark.parametrize(
    "write",
    [
        as_text,
        lambda v: b"3 4\r\n" + as_text(v).replace(b"\n", b" \r\n"),
        lambda v: b"3 4\n" + as_binary(v),
        lambda v: gzip.compress(b"3 4\n" + as_binary(v, end=b"")),
    ],
)
def test_vector_files_in_every_form(tmp_path, write):
    vectors = dict(zip(["the", "café", "7"], np.random.default_rng(0).random((3, 4)), strict=True))
    content = write(vectors)
    (path := tmp_path / ("v.gz" if content[:2] == b"\x1f\x8b" else "v")).write_bytes(content)
    found = read_vectors(path, ["café", "7", "absent"])
    assert list(found) == ["café", "7"]
    assert largest_difference(list(found.values()), list(vectors.values())[1:]) < 1e-6


@pytest.mark.parametrize(
    "content", [b"", b"word,x\n", b"a 1 2\nb 1\n", b"3 2\na 1 2\n", b"2 4\na \x00\x01"]
)
def test_a_broken_vector_file_is_refused(tmp_path, content):
    (tmp_path / "v").write_bytes(content)
    with pytest.raises(FastclozeError, match="word2vec"):
        read_vectors(tmp_path / "v", ["a"])


def test_what_is_missing_comes_with_the_command_that_fixes_it(tmp_path, monkeypatch):
    nlp = spacy.blank("en")
    nlp.add_pipe("parser").add_label("nsubj")
    nlp.initialize()
    nlp.to_disk(tmp_path)
    with pytest.raises(FastclozeError, match=r"no word vectors.*spacy download en_core_web_lg"):
        similarity([ROW], method="dce", spacy_model=tmp_path)
    with pytest.raises(FastclozeError, match="python -m spacy download xx_absent"):
        similarity([ROW], method="dce", spacy_model="xx_absent")
    monkeypatch.setitem(sys.modules, "spacy", None)
    with pytest.raises(FastclozeError, match=r'pip install "\.\[syntax\]"'):
        similarity([ROW], method="dce")
