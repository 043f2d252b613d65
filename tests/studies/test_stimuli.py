"""Building stimuli from a corpus."""

import polars as pl
import pytest

from fastcloze import FastclozeError, stimuli
from fastcloze.studies.priming import stimuli as building
from tests.support.helpers import EXAMPLES, SMALL, fastcloze, largest_difference


def sample(tmp_path, lines, targets, cap=100, seed=0):
    (tmp_path / "corpus.txt").write_text("\n".join(lines), encoding="utf-8")
    return building.candidates(tmp_path / "corpus.txt", targets, cap, seed, None)


def test_a_sentence_must_hold_the_target_exactly_once_as_a_whole_word(tmp_path):
    lines = ["İ saw a Dog.", "dogs and a hotdog", "a dog, a dog", "the dog's bowl", "a dog ___ ran"]
    lines += [
        "dogs love a (dog)!",
        "an ice cream dog",
        "an ice-cream",
        "我的狗很大",
        "İ saw a Dog.",
    ]
    found = sample(tmp_path, lines, ["dog", "ice cream", "狗", "", "c++"])
    assert set(found["context"]) == {
        "İ saw a [MASK].",
        "dogs love a ([MASK])!",
        "an ice cream [MASK]",
        "an [MASK] dog",
        "我的[MASK]很大",
    }
    assert len(found) == 5


def test_the_sample_is_capped_seeded_and_from_the_whole_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr("fastcloze.tables.read.reader.BATCH_BYTES", 5000)
    lines = [f"{n} dog cat ." for n in range(3000)]
    found = sample(tmp_path, lines, ["dog", "cat"])
    numbers = found.with_columns(n=pl.col("context").str.extract(r"(\d+)").cast(int))
    dog, cat = (numbers.filter(target=target)["n"] for target in ("dog", "cat"))
    assert (len(dog), len(cat)) == (100, 100)
    assert 1200 < dog.mean() < 1800
    assert len(set(dog) & set(cat)) < 15
    assert found.filter(target="dog").equals(sample(tmp_path, lines[::-1], ["dog"]))
    assert not found.equals(sample(tmp_path, lines, ["dog", "cat"], seed=1))


def test_stimuli_and_then_prime_run_from_the_examples(tmp_path):
    inputs, file = (EXAMPLES / "triples.csv", EXAMPLES / "corpus.txt"), tmp_path / "stimuli.csv"
    built = fastcloze("stimuli", *inputs, "-o", file, "-m", SMALL)
    rows = pl.read_csv(file)
    assert not rows["target", "related", "sampled_bin"].is_duplicated().any()
    assert f"{40 - len(rows) // 2} bins of 4 targets could not be filled" in built.stderr
    assert list(tmp_path.iterdir()) == [file]

    fastcloze("prime", file, "-o", tmp_path / "out", "-m", SMALL)
    trials = pl.read_parquet(tmp_path / "out" / "trials.parquet").filter(added=False)
    assert len(trials) == 2 * len(rows)
    assert trials["bin"].to_list() == trials["sampled_bin"].cast(int).to_list()
    assert largest_difference(trials["constraint"], trials["sampled_constraint"].cast(float)) < 0.01
    assert (tmp_path / "out" / "primed.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(FastclozeError, match="overwrite=True"):
        stimuli(*inputs, file, models=SMALL)


def test_no_context_is_changed_by_spreadsheet_escaping(tiny, tmp_path):
    (tmp_path / "corpus.txt").write_text("- a dog ran.\nthe dog ran.\n")
    stimuli(EXAMPLES / "triples.csv", tmp_path / "corpus.txt", tmp_path / "s.csv", models=tiny)
    assert set(pl.read_csv(tmp_path / "s.csv")["context"]) == {"the [MASK] ran."}
