"""Set each triple's facilitation in the neutral context beside people's priming effects."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from fastcloze.analysis.common import human_ratings
from fastcloze.analysis.priming.columns import StimulusColumns
from fastcloze.analysis.statistics import MIN_PAIRS, spearman_of, with_intervals
from fastcloze.errors import FastclozeError, log, option
from fastcloze.tables.portable import for_polars
from fastcloze.tables.read.source import Source


@dataclass(frozen=True)
class Comparison:
    labels: dict[str, str]  # `measure`, `scenario` and perhaps `model`.
    triples: pl.DataFrame  # The `target`, `facilitation_bits` and `effect` of each.


def effects(source: Source, columns: StimulusColumns, measure: str) -> pl.DataFrame:
    """Each `triple` that has a value in this column, with the mean of its rows as `effect`."""
    parts = []
    for table, ratings in human_ratings(source.tables, measure, "row"):
        keys = pl.DataFrame(for_polars(table.select(columns.triple))).select(
            triple=columns.triple_key()
        )
        rows = keys.with_columns(effect=ratings)
        parts.append(rows.fill_nan(None).drop_nulls().group_by("triple", "effect").len())
    effect, count = pl.col("effect"), pl.col("len")
    by_triple = (
        pl.concat(parts)
        .group_by("triple")
        .agg(mean=(effect * count).sum() / count.sum(), low=effect.min(), high=effect.max())
    )
    if not len(by_triple):
        raise FastclozeError(
            f"{option('human')} {measure!r} holds no numbers. Name another column."
        )
    varies = pl.col("low") < pl.col("high")
    if n_varying := len(by_triple.filter(varies)):
        log.warning(f"{n_varying:,} triples have several values of {measure!r}: the mean is used.")
    if (average := by_triple.select(pl.mean("mean")).item()) < 0:
        log.warning(
            f"{measure!r} is below 0 on average ({average:.3g}). If it is the related time less "
            "the unrelated one, a negative correlation means that the model agrees with people."
        )
    return by_triple.select("triple", effect=pl.when(varies).then("mean").otherwise("low"))


def comparisons(
    trials: pl.LazyFrame,
    columns: StimulusColumns,
    measures: dict[str, pl.DataFrame],
    scenarios: Sequence[str],
    models: Sequence[str],
    *,
    by_model: bool,
) -> list[Comparison]:
    """Pooled models are averaged, over the triples that all of them could score."""
    if not measures:
        return []
    bits = pl.col("facilitation_bits")
    neutral = (
        trials.filter(status="ok", bin=0)
        .select("model", "scenario", bits, triple=columns.triple_key(), target=columns.target_key())
        .group_by("model", "scenario", "triple", "target")
        .agg(bits.mean())
        .collect(engine="streaming")
    )
    compared = []
    for measure, known in measures.items():
        for pooled in [[model] for model in models] if by_model else [list(models)]:
            for scenario in scenarios:
                triples = (
                    neutral.filter(pl.col("model").is_in(pooled), scenario=scenario)
                    .group_by("triple", "target")
                    .agg(bits.mean(), pl.len())
                    .filter(len=len(pooled))
                    .join(known, "triple")
                    .sort("triple")
                )
                labels = {"measure": measure, "scenario": scenario}
                compared.append(
                    Comparison(labels | ({"model": pooled[0]} if by_model else {}), triples)
                )
    return compared


def correlations(compared: Sequence[Comparison]) -> pl.DataFrame:
    rows = [each.labels | {"n": len(each.triples)} | _spearman(each.triples) for each in compared]
    table = pl.DataFrame(rows).fill_nan(None)
    if table["spearman"].has_nulls():
        log.warning(
            f"Some correlations with people are empty. They need {MIN_PAIRS} targets that are "
            "scored in the neutral context, with values that differ."
        )
    return table


def _spearman(triples: pl.DataFrame) -> dict[str, float]:
    """The bootstrap draws target words, each with all of its triples."""
    targets, target = np.unique(triples["target"].to_numpy(), return_inverse=True)
    spearman = spearman_of(triples["facilitation_bits"].to_numpy(), triples["effect"].to_numpy())
    return with_intervals(["spearman"], lambda drawn: [spearman(drawn[target])], len(targets), 0)
