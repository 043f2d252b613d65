"""The similarity study with a masked language model, and its metrics."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

from fastcloze import Engine, FastclozeError, change_metrics, rating_metrics, similarity
from fastcloze.studies.similarity.metrics import METRICS, metrics_table
from tests.support.helpers import (
    BASE,
    EXAMPLES,
    assert_same_rows,
    fastcloze,
    largest_difference,
    research_data,
)

PAIRS = EXAMPLES / "pairs.tsv"
# Pearson and Spearman for the last 1, 2 and 4 layers, from plain transformers.
REFERENCE = {
    "en": [(0.7600, 0.6771), (0.7623, 0.6871), (0.7628, 0.6897)],
    "hr": [(0.6668, 0.5805), (0.6680, 0.5441), (0.6705, 0.5646)],
    "sl": [(0.6545, 0.5541), (0.6305, 0.5220), (0.6353, 0.5183)],
    "fi": [(0.5421, 0.1821), (0.5361, 0.1599), (0.5574, 0.2254)],
}


def read_tsv(path):
    return pl.read_csv(path, separator="\t", quote_char=None)


@pytest.mark.full
@pytest.mark.parametrize("language", REFERENCE)
def test_cosimlex_figures_match_the_reference(language):
    model = BASE if language == "en" else "google-bert/bert-base-multilingual-cased"
    data = research_data(f"cosimlex/cosimlex_{language}.csv")
    found = similarity(data, model=Engine(model, device="cpu", precision="fp32")).metrics
    assert (
        largest_difference(found["change_pearson", "rating_spearman"], REFERENCE[language]) < 0.002
    )


def test_the_organisers_baseline_gets_its_official_scores():
    gold = read_tsv(research_data("cosimlex/cosimlex_en.csv"))
    changes = read_tsv(research_data("cosimlex/baseline_subtask1_en.tsv"))["change"]
    ratings = read_tsv(research_data("cosimlex/baseline_subtask2_en.tsv"))
    found = change_metrics(changes, gold["sim2"] - gold["sim1"])
    found |= rating_metrics(ratings, gold["sim1", "sim2"])
    assert (round(found["change_uncentered"], 4), round(found["rating_harmonic"], 4)) == (
        0.7125,
        0.5731,
    )


def test_the_task_kit_is_read_as_distributed(small):
    kit = similarity(research_data("cosimlex/kit_data_en.tsv"), model=small)
    gold = similarity(research_data("cosimlex/cosimlex_en.csv"), model=small)
    assert kit.metrics is None
    assert kit.statuses == {"ok": 340}
    assert largest_difference(kit.pairs["change"], gold.pairs["change"]) < 1e-5


def test_metrics_and_intervals_match_scipy_with_ties():
    random = np.random.default_rng(0)
    human = random.integers(0, 6, (150, 2)).astype(float)
    x = (human + random.normal(1, 2, human.shape)).round()

    def by_scipy(rows):
        a, b, da, db = (
            x[rows].ravel(),
            human[rows].ravel(),
            np.diff(x[rows]).ravel(),
            np.diff(human[rows]).ravel(),
        )
        rho = stats.spearmanr(a, b)[0]
        uncentered = da @ db / np.linalg.norm(da) / np.linalg.norm(db)
        return (
            stats.pearsonr(da, db)[0],
            uncentered,
            rho,
            stats.hmean([rho, stats.pearsonr(a, b)[0]]),
        )

    pairs = pl.DataFrame({"row": range(150), "config": "c", "sim1": x[:, 0], "sim2": x[:, 1]})
    found = metrics_table(pairs, human, seed=1)
    assert largest_difference(found[METRICS].row(0), by_scipy(np.arange(150))) < 1e-12
    bounds = np.percentile(
        [by_scipy(random.integers(150, size=150)) for _ in range(1000)], [2.5, 97.5], axis=0
    )
    for end, expected in zip(("_low", "_high"), bounds, strict=True):
        assert largest_difference(found[[m + end for m in METRICS]].row(0), expected) < 0.02
    assert found.equals(metrics_table(pairs, human, seed=1))
    assert not found.equals(metrics_table(pairs, human, seed=2))


def test_ratings_are_cosines_of_summed_layers(tiny):
    found = similarity(PAIRS, model=tiny, layers=["1,3"]).pairs
    for number in "12":
        vectors = tiny.embed(PAIRS, text_column=f"context{number}", layers="1,3", combine="sum")
        units = vectors["vector"].to_numpy() / np.linalg.norm(vectors["vector"], axis=1)[:, None]
        assert largest_difference(found[f"sim{number}"], (units[::2] * units[1::2]).sum(1)) < 1e-5
    assert found["change"].equals(found["sim2"] - found["sim1"])
    assert found["input_sim1"][0] == 8.5


def test_the_command_writes_tables_figures_and_submissions(tiny_model, tmp_path):
    done = fastcloze(
        "similarity", PAIRS, "-m", tiny_model, "-o", tmp_path, "--sweep", "--submission"
    )
    metrics, pairs = (
        pl.read_csv(tmp_path / "metrics.csv"),
        pl.read_parquet(tmp_path / "pairs.parquet"),
    )
    assert metrics["config"].to_list() == [
        "last1",
        "last2",
        "last4",
        *(f"layer_{n}" for n in range(4)),
    ]
    assert f"{metrics['rating_spearman'][0]:.4f}" in done.stdout
    submitted = read_tsv(tmp_path / "submission" / "last2_subtask2.tsv")
    assert submitted["sim_context2"].equals(pairs.filter(config="last2")["sim2"])
    for name in "predictions", "layers":
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert "last4: Spearman" in (tmp_path / "predictions.svg").read_text()


def test_stored_layers_are_used_again_and_missing_ones_computed(tiny, tmp_path, sequences_run):
    similarity(PAIRS, tmp_path, model=tiny, layers="last2")
    sequences_run.clear()
    similarity(PAIRS, tmp_path, model=tiny, layers="2")
    assert not sequences_run
    found = similarity(PAIRS, tmp_path, model=tiny, layers="0").pairs
    assert sum(map(len, sequences_run)) == 16
    assert_same_rows(found, similarity(PAIRS, model=tiny, layers="0").pairs, 1e-6)


def test_embed_shards_are_enough_without_the_model(tiny, tmp_path):
    for context in "context1", "context2":
        tiny.embed(PAIRS, text_column=context, layers="last2", out=tmp_path / context, shard_rows=3)
    found = similarity(PAIRS, from_shards=tmp_path, layers="last2", model="./no-such-model")
    assert_same_rows(found.pairs, similarity(PAIRS, model=tiny, layers="last2").pairs, 1e-5)
    with pytest.raises(FastclozeError, match="lacks layer_0"):
        similarity(PAIRS, from_shards=tmp_path)
    with pytest.raises(FastclozeError, match="this input"):
        similarity(read_tsv(PAIRS).reverse(), from_shards=tmp_path, layers="last2")


def test_pairs_without_two_words_or_without_gold_are_left_out_and_counted(tiny):
    rows = read_tsv(PAIRS).with_columns(
        pl.col("sim1").cast(pl.String).str.replace(".", ",", literal=True)
    )
    rows[0, "context1"] = "Only <strong>one</strong>."
    rows[1, "context2"] = "<strong>a</strong> " * 3
    rows[2, "sim1"] = "NA"
    found = similarity(rows, model=tiny, layers="last")
    assert found.pairs["status"].to_list()[:3] == ["span_not_found", "ambiguous_span", "ok"]
    assert found.pairs["change"].is_null().to_list()[:3] == [True, True, False]
    assert_same_rows(
        found.metrics, similarity(read_tsv(PAIRS)[3:], model=tiny, layers="last").metrics
    )
    rows[2, "sim1"] = "high"
    with pytest.raises(FastclozeError, match="sim1 of pair 3 is 'high'"):
        similarity(rows, model=tiny)


def test_other_results_are_not_replaced_unasked(tiny, tmp_path):
    (tmp_path / "metrics.csv").write_text("mine")
    with pytest.raises(FastclozeError, match="overwrite=True"):
        similarity(PAIRS, tmp_path, model=tiny)
    assert (tmp_path / "metrics.csv").read_text() == "mine"
