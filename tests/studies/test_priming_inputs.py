"""The priming study on tables as they come: other names, bare triples, and people's effects."""

import re

import numpy as np
import polars as pl
import pytest
from scipy import stats

from fastcloze import FastclozeError, prime
from fastcloze.studies.options import NEUTRAL_CONTEXT
from fastcloze.studies.priming import figures
from tests.support.helpers import SMALL, assert_same_rows, fastcloze, research_data

WORDS = ["dog", "cat", "door", "key", "her", "saw", "ran"]
TRIPLES = pl.DataFrame(
    [
        (target, WORDS[at - step], WORDS[at - 3])
        for at, target in enumerate(WORDS)
        for step in (1, 2)
    ],
    ["target", "related", "unrelated"],
    orient="row",
).with_columns(effect=np.random.default_rng(0).normal(20, 50, 14).round())


def test_columns_may_have_any_names(tiny, tmp_path):
    rows = TRIPLES[:3].with_columns(context=pl.lit("she saw a ___ ."))
    expected = prime(rows, models=tiny)
    names = {"target": "status", "related": "Unrelated", "unrelated": "related", "context": "s"}
    renamed = rows.rename(names).with_columns(target=pl.lit("decoy"))
    options = {f"{role}_column": name for role, name in names.items()}
    found = prime(renamed, tmp_path, models=tiny, **options)
    assert_same_rows(found.summary, expected.summary, 1e-4)
    assert found.trials.collect()["input_status"].equals(expected.trials.collect()["target"])
    swapped = options | {"related_column": "related", "unrelated_column": "Unrelated"}
    with pytest.raises(FastclozeError, match="differs in: input"):
        prime(renamed, tmp_path, models=tiny, **swapped)


def test_bare_triples_run_once_each_in_the_neutral_context(tiny, caplog):
    rows = TRIPLES[[0, 0, 1, 0, 2, 2]].with_columns(list=pl.Series(list("abcaee")))
    rows[5, "related"] = None
    result = prime(rows, models=tiny, scenarios="word")
    found = result.trials.collect()
    assert found["row", "list", "status"].rows() == [
        *((0, None, "ok"), (2, "c", "ok"), (4, "e", "ok"), (5, "e", "missing_value"))
    ]
    assert "differ in 'list'" in caplog.text
    written = TRIPLES[:3].with_columns(context=pl.lit(NEUTRAL_CONTEXT))
    assert_same_rows(result.summary, prime(written, models=tiny, scenarios="word").summary, 1e-4)


@pytest.mark.parametrize("has_contexts", [False, True])
def test_each_triple_counts_once_against_people(tiny, small, tmp_path, has_contexts):
    rows = pl.concat([TRIPLES, TRIPLES[:4]]).with_columns(pl.col("effect").cast(str))
    rows[13, "effect"] = "NA"
    if has_contexts:
        rows = rows.with_columns(context=pl.Series([f"a {'cat ' * n}___ ." for n in range(18)]))
    options = {"models": [tiny, small], "human": "effect"}
    result = prime(rows, tmp_path, **options)
    apart = prime(rows, tmp_path, by="model", **options).human
    for scenario in "word", "sentence":
        neutral = result.trials.filter(bin=0, scenario=scenario).collect()
        bits = neutral["facilitation_bits"].to_numpy().reshape(2, 14)[:, :13]
        expected = [stats.spearmanr(x, TRIPLES["effect"][:13])[0] for x in (bits.mean(0), *bits)]
        (pooled,) = result.human.filter(scenario=scenario).to_dicts()
        found = [pooled["spearman"], *apart.filter(scenario=scenario)["spearman"]]
        assert (pooled["n"], found) == (13, pytest.approx(expected))
        assert -1 < pooled["spearman_low"] < pooled["spearman"] < pooled["spearman_high"] < 1
    assert "n = 13" in (tmp_path / "human.svg").read_text()
    prime(rows, tmp_path, models=tiny)
    assert not list(tmp_path.glob("human.*"))


@pytest.mark.parametrize("sign", [1, -1])
def test_effects_that_are_negative_on_average_draw_a_warning(tiny, caplog, sign):
    prime(TRIPLES.with_columns(pl.col("effect").abs() * sign), models=tiny, human="effect")
    assert ("a negative correlation means" in caplog.text) == (sign < 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"human": "speed"}, "no column 'speed'"),
        ({"human": "target"}, "target of row 1 is 'dog'"),
        ({"context_column": "context"}, "no column 'context'"),
        ({"add_neutral": False}, "nothing to score"),
        ({"related_column": "Target"}, "four columns"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(tiny, tmp_path, options, message):
    with pytest.raises(FastclozeError, match=message):
        prime(TRIPLES, tmp_path / "out", models=tiny, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("bin_number", [0, 3])
def test_a_tiny_group_does_not_stretch_the_axis_and_is_marked_at_its_edge(tmp_path, bin_number):
    means, margins = np.array([1.0, 0.8, 9.0]), np.array([0.3, 0.4, 12.0])
    estimates = {"": means, "_low": means - margins, "_high": means + margins}
    summary = pl.DataFrame(
        {"relation": ["all", "synonym", "rare"], "scenario": "word", "bin": bin_number}
        | {"n_targets": [25, 23, 2]}
        | {f"facilitation_bits{end}": values for end, values in estimates.items()}
        | {f"primed{end}": 0.6 for end in estimates}
    )
    figures.draw(tmp_path, summary, {"all": 25, "synonym": 23, "rare": 2}, ["word"])
    texts = re.findall(r">([^<]+)</text>", (tmp_path / "facilitation.svg").read_text())
    ticks = [float(t.replace("−", "-")) for t in texts if re.fullmatch(r"−?[\d.]+", t)]
    assert min(ticks) >= -0.5
    assert max(ticks) < 2
    assert "beyond the axis" in texts
    assert any(text.startswith("all, pooled") for text in texts)


def test_the_pooled_interval_is_shown_whole(tmp_path):
    estimates = {"": 1.0, "_low": -3.0, "_high": 5.0}
    summary = pl.DataFrame(
        {"relation": "all", "scenario": "word", "bin": 0, "n_targets": 5}
        | {f"facilitation_bits{end}": value for end, value in estimates.items()}
        | {f"primed{end}": 0.6 for end in estimates}
    )
    figures.draw(tmp_path, summary, {"all": 5}, ["word"])
    texts = re.findall(r">([^<]+)</text>", (tmp_path / "facilitation.svg").read_text())
    assert {"−2", "4"} <= set(texts)
    assert "beyond the axis" not in texts


def test_bare_targets_that_differ_in_case_are_both_run(tiny):
    rows = {"target": ["Dog", "dog", "dog"], "related": ["cat"] * 3, "unrelated": ["key"] * 3}
    trials = prime(pl.DataFrame(rows), models=tiny, scenarios="word", human=None).trials.collect()
    assert trials["target"].to_list() == ["Dog", "dog"]


def test_the_semantic_priming_project_runs_as_distributed(tmp_path):
    measures = "--human=delta_ldt_200ms", "--human=delta_nt_200ms"
    options = "--related-column=prime", "--scenario=word", "-m", SMALL, "-o", tmp_path
    fastcloze("prime", research_data("priming/spp.csv"), *measures, *options)
    assert pl.read_csv(tmp_path / "summary.csv").filter(relation="all")["n"].item() == 3322
    assert pl.read_csv(tmp_path / "human.csv")["n"].to_list() == [3320, 3313]  # The others are NA.
