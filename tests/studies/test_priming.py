"""The priming study."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

from fastcloze import Engine, FastclozeError, prime
from fastcloze.studies.priming import summary
from fastcloze.studies.priming.stimulus_file import StimulusColumns
from fastcloze.studies.priming.trials import bin_of
from tests.support.helpers import (
    BASE,
    assert_same_rows,
    largest_difference,
    reference,
    research_data,
)
from tests.support.internals import bundle_of

ROW = {"target": "dog", "related": "cat", "unrelated": "door", "context": "she saw a ___ ."}
WORD = {"scenarios": "word", "add_neutral": False}


def neutral_stimuli():
    rows = pl.read_csv(research_data("priming/stimuli.csv"), infer_schema=False)
    return rows.filter(pl.col("context").str.contains("last word of this sentence"))


def test_instrument_primes_give_the_reference_figures(base):
    found = prime(neutral_stimuli().filter(relation="instrument"), models=base).summary
    found = found.filter(relation="instrument")["facilitation_bits", "primed"]
    expected = pl.DataFrame(reference("instrument")[BASE])  # From plain transformers.
    assert largest_difference(found, expected["facilitation_bits", "primed"]) < 0.001


@pytest.mark.full
def test_base_and_large_pooled_give_the_published_neutral_table():
    found = prime(neutral_stimuli(), models=[BASE, "google-bert/bert-large-uncased"]).summary
    for row in pl.read_csv(research_data("priming/published_neutral_table.csv")).rows(named=True):
        for scenario in "word", "sentence":
            ours = found.filter(relation=row["relation"].lower(), scenario=scenario)
            mean = float(row[f"f_{scenario}"].partition("$")[0])
            percent = float(row[f"facilitated_{scenario}"].rstrip("%"))
            assert ours["facilitation_bits"].item() == pytest.approx(mean, abs=0.01)
            assert 100 * ours["primed"].item() == pytest.approx(percent, abs=0.3)


def test_each_scenario_scores_the_text_that_it_names(tiny, sequences_run):
    templates = ["we saw {prime},", "{context} a {prime}!"]
    row = ROW | {"context": "[CLS] she saw a [MASK] . [SEP]"}
    found = prime([row], models=tiny, templates=templates, add_neutral=False).trials.collect()
    assert sum(map(len, sequences_run)) == 1 + 4 * 2
    texts = ["{}. she saw a ___ .", "the next word is {}. she saw a ___ ."]
    texts += ["we saw {}, she saw a ___ .", "she saw a ___ . a {}!"]
    assert found["scenario"].to_list() == ["word", "sentence", *templates]
    for column in "related", "unrelated":
        expected = tiny.score([ROW | {"context": text.format(ROW[column])} for text in texts])
        ours = found[f"{column}_surprisal_bits", f"{column}_rank"]
        assert largest_difference(ours, expected["surprisal_bits", "rank"]) < 1e-4
    gain = found["unrelated_surprisal_bits"] - found["related_surprisal_bits"]
    assert found["facilitation_bits"].equals(gain)
    assert found["primed"].equals(gain > 0)


def test_constraint_is_the_mean_over_models_and_models_can_be_grouped(tiny, small):
    result = prime([ROW], models=[tiny, small], by="Model", **WORD)
    mean = np.mean([engine.score([ROW])["top_prob"] for engine in (tiny, small)])
    assert largest_difference(result.trials.collect()["constraint"], [mean] * 2) < 1e-6
    assert set(result.summary["model"]) == {bundle_of(tiny).model, bundle_of(small).model}


def test_bins_are_closed_on_the_right():
    values = pl.Series([0.0, 0.1, 0.1000001, 0.3, 0.7, 0.95, 1.0, None])
    assert pl.select(bin_of(pl.lit(values))).to_series().to_list() == [1, 1, 2, 3, 7, 10, 10, None]


def test_the_neutral_context_is_recognised_and_added_where_it_lacks(tiny):
    rows = [
        ROW | {"context": "The last word of this sentence is ____.", "id": 1, "band": "high"},
        ROW | {"id": 2, "band": "high", "target": "dog "},
        ROW | {"related": "bird", "id": 3, "band": "low"},
    ]
    rows = pd.DataFrame(rows).assign(list=pd.Categorical([1, 1, 2]))
    alone = prime(rows[2:], models=tiny, scenarios="word").trials.collect()
    assert alone["band"].to_list() == ["low", None]
    found = prime(rows, models=tiny, scenarios="word").trials.collect()
    assert found["list"].to_list() == [1, 1, 2, 2]
    assert found.select("related", "id", "band", "added", pl.col("bin") == 0).rows() == [
        ("cat", 1, "high", False, True),
        ("cat", 2, "high", False, False),
        ("bird", 3, "low", False, False),
        ("bird", None, "low", True, True),
    ]


def test_trials_that_cannot_be_scored_are_counted_and_left_out(tiny, caplog):
    faults = {
        "too_long": {"context": "a " * 61 + "___ ."},  # It fits only without the prime.
        "missing_value": {"unrelated": " "},
        "unknown_prime": {"related": "🦩"},
        "no_blank": {"context": "a dog", "related": "___"},
        "multiple_blanks": {"context": "___ ___ ."},
    }
    result = prime([ROW] + [ROW | fault for fault in faults.values()], models=tiny, **WORD)
    found = result.trials.collect()
    assert found["status"].to_list() == ["ok", *faults]
    assert found["facilitation_bits", "related_surprisal_bits"].count().row(0) == (1, 1)
    assert result.summary["n"].to_list() == [1]
    assert "1 too_long" in caplog.text


def test_intervals_are_clustered_by_target(monkeypatch):
    """With clusters of one size, the interval is the t interval of the clusters' means."""
    monkeypatch.setattr(summary, "_ROWS_PER_PASS", 70)
    random = np.random.default_rng(0)
    values = random.normal(0.5, 1, (40, 1)) + random.normal(0, 0.5, (40, 5))
    trials = pl.LazyFrame({"target": np.repeat(np.arange(40), 5), "F": values.ravel()}).select(
        "target",
        facilitation_bits="F",
        primed=pl.col("F") > 0,
        scenario=pl.lit("word"),
        bin=1,
        status=pl.lit("ok"),
    )
    (found,) = summary.summarise(trials, StimulusColumns()).rows(named=True)
    expected = stats.ttest_1samp(values.mean(axis=1), 0).confidence_interval()
    assert [found[f"facilitation_bits_{end}"] for end in ("low", "high")] == pytest.approx(expected)
    shares = stats.ttest_1samp((values > 0).mean(axis=1), 0).confidence_interval()
    assert (found["primed_low"], found["primed_high"]) == pytest.approx(shares, abs=0.03)
    assert (found["n"], found["n_targets"]) == (200, 40)


def test_another_grouping_does_not_run_the_model(tiny, tmp_path, sequences_run):
    labels = [("$a_b$", "x"), ("NA", "y")]
    rows = [ROW | {"relation": r, "related": n, "n": n, "bin": 3} for r, n in labels]
    first = prime(rows, tmp_path, models=tiny).trials.collect()
    sequences_run.clear()
    again = prime(rows, tmp_path, models=tiny, by=["n", "bin"])
    assert not sequences_run
    assert_same_rows(again.trials, first, 0)
    assert set(again.summary.filter(pl.col("bin") > 0)["input_bin"]) == {3}
    written = pl.read_csv(tmp_path / "summary.csv").filter(pl.col("bin") > 0)
    assert set(written["relation", "input_n"].rows()) == {
        *(("all", "x"), ("all", "y"), ("$a_b$", "x"), ("NA", "y"))
    }
    for name in "facilitation", "primed":
        texts = re.findall(r">([^<]+)</text>", (tmp_path / f"{name}.svg").read_text())
        assert {"$a_b$", "(1 triple)", "neutral context"} <= set(texts)
        assert "NA" not in texts
    with pytest.raises(FastclozeError, match="overwrite=True"):
        prime(rows[:1], tmp_path, models=tiny)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"templates": "no prime"}, "needs {prime}"),
        ({"templates": "{prime} {target}."}, "no other placeholder"),
        ({"scenarios": "phrase"}, "`scenarios`"),
        ({"by": "age"}, "no column 'age'"),
        ({"neutral": "no blank"}, "one blank"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(tiny_model, tmp_path, options, message):
    with pytest.raises(FastclozeError, match=message):
        prime([ROW], tmp_path / "out", models=Engine(tiny_model), **options)
    assert not (tmp_path / "out").exists()
