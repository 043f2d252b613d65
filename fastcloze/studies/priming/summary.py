"""Means, proportions and correlations with people, with 95% intervals clustered by target word."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import polars as pl
from scipy.special import stdtrit

from fastcloze.errors import Option, OptionError, log
from fastcloze.studies.common import human_ratings
from fastcloze.studies.priming.stimulus_file import StimulusColumns
from fastcloze.studies.statistics import (
    ALL,
    MIN_PAIRS,
    group_label,
    spearman_of,
    wilson_interval,
    with_intervals,
)
from fastcloze.tables.portable import for_polars
from fastcloze.tables.read.columns import find_column
from fastcloze.tables.read.source import Source

MEASURES = ["facilitation_bits", "primed"]
COLUMNS = ["n", "n_targets", *(m + end for m in MEASURES for end in ("", "_low", "_high"))]

_ROWS_PER_PASS = 1_500_000  # Nearly every trial may be a cluster of its own, held in memory.


def relation_of(trials: pl.LazyFrame) -> pl.Expr | None:
    if (name := find_column(trials.collect_schema().names(), "relation")) is None:
        return None
    return group_label(pl.col(name)).alias("relation")


def summarise(
    trials: pl.LazyFrame, columns: StimulusColumns, by: Sequence[str] = ()
) -> pl.DataFrame:
    """A row for each relation (and all), scenario, bin and value of `by`."""
    names = trials.collect_schema().names()
    groups = [pl.nth(names.index(name)).alias(f"\x01{name}") for name in by]
    relations = [pl.lit(ALL).alias("relation"), relation_of(trials)]
    tables = []
    for relation in (relation for relation in relations if relation is not None):
        keys = [relation, *groups, pl.col("scenario"), pl.col("bin")]
        key_names = [key.meta.output_name() for key in keys]
        sums = _cluster_sums(trials, columns.target_key().hash(), keys)
        sums = sums.sort(key_names, nulls_last=True)
        tables.append(sums[key_names].hstack(_estimates(sums)))
    renamed = {f"\x01{name}": f"input_{name}" if name in COLUMNS else name for name in by}
    return pl.concat(tables).rename(renamed)


def _cluster_sums(trials: pl.LazyFrame, target: pl.Expr, keys: list[pl.Expr]) -> pl.DataFrame:
    """With n a target's trials and s their sum: the sums over targets of 1, n, nn, s, sn and ss."""
    names = [key.meta.output_name() for key in keys]
    scored = trials.filter(status="ok").select(*keys, pl.col(MEASURES).cast(float), target=target)
    n, s = pl.col("n").cast(float), pl.col(MEASURES)
    sums = [pl.len().cast(int).alias("n_targets"), pl.col("n").sum(), (n * n).sum().alias("nn")]
    sums += [s.sum(), (s * n).sum().name.suffix("_sn"), (s * s).sum().name.suffix("_ss")]
    n_passes = trials.select(pl.len()).collect().item() // _ROWS_PER_PASS + 1
    passes = [
        scored.filter(pl.col("target") % n_passes == share)
        .group_by(*names, "target")
        .agg(s.sum(), n=pl.len().cast(int))
        .group_by(names)
        .agg(sums)
        .collect(engine="streaming")
        for share in range(n_passes)
    ]
    return pl.concat(passes).group_by(names).sum()


def _estimates(sums: pl.DataFrame) -> pl.DataFrame:
    n, n_targets = sums["n"].to_numpy(), sums["n_targets"].to_numpy()
    freedom = np.where(n_targets > 1, n_targets - 1, np.nan)
    t = stdtrit(freedom, 0.975)

    def mean_and_variance(measure: str) -> tuple[np.ndarray, np.ndarray]:
        s, sn, ss = (sums[measure + end].to_numpy() for end in ("", "_sn", "_ss"))
        mean = s / n
        squares = np.maximum(ss - 2 * mean * sn + mean**2 * sums["nn"].to_numpy(), 0)
        return mean, n_targets / freedom * squares / n.astype(float) ** 2

    mean, variance = mean_and_variance("facilitation_bits")
    margin = t * np.sqrt(variance)

    # Wilson's interval, at the effective sample size.
    share, variance = mean_and_variance("primed")
    spread = share * (1 - share)
    size = np.where(spread > 0, np.minimum(spread / np.maximum(variance, 1e-30), n), n_targets)
    low, high = wilson_interval(share, size, t)
    values = n, n_targets, mean, mean - margin, mean + margin, share, low, high
    return pl.DataFrame(dict(zip(COLUMNS, values, strict=True))).fill_nan(None)


def effects(source: Source, columns: StimulusColumns, measure: str) -> pl.DataFrame:
    """Each `triple` that has a value in this column, with the mean of its rows as `effect`."""
    parts = []
    for table, ratings in human_ratings(source.tables, measure, "row"):
        words = pl.DataFrame(for_polars(table.select(columns.triple)))
        rows = words.select(triple=columns.triple_key(), effect=ratings)
        parts.append(rows.fill_nan(None).drop_nulls().group_by("triple", "effect").len())
    effect, count = pl.col("effect"), pl.col("len")
    by_triple = (
        pl.concat(parts)
        .group_by("triple")
        .agg(mean=(effect * count).sum() / count.sum(), low=effect.min(), high=effect.max())
    )
    if not len(by_triple):
        raise OptionError(Option("human"), f"{measure!r} holds no numbers.", "Name another column.")
    varies = pl.col("low") < pl.col("high")
    if n_varying := len(by_triple.filter(varies)):
        log.warning(f"{n_varying:,} triples have several values of {measure!r}: the mean is used.")
    if (average := by_triple.select(pl.mean("mean")).item()) < 0:
        log.warning(
            f"{measure!r} is below 0 on average ({average:.3g}). If it is the related time less "
            "the unrelated one, a negative correlation means that the model agrees with people."
        )
    return by_triple.select("triple", effect=pl.when(varies).then("mean").otherwise("low"))


def correlate(
    trials: pl.LazyFrame,
    columns: StimulusColumns,
    measures: dict[str, pl.DataFrame],
    scenarios: Sequence[str],
    models: Sequence[str],
    *,
    by_model: bool,
) -> tuple[pl.DataFrame, list[pl.DataFrame]]:
    """Give the table of correlations, and the triples behind each of its rows.

    Pooled models are averaged, over the triples that all of them could score.
    """
    bits = pl.col("facilitation_bits")
    neutral = (
        trials.filter(status="ok", bin=0)
        .select("model", "scenario", bits, triple=columns.triple_key(), target=columns.target_key())
        .group_by("model", "scenario", "triple", "target")
        .agg(bits.mean())
        .collect(engine="streaming")
    )
    pools = [[model] for model in models] if by_model else [list(models)]
    rows, compared = [], []
    for measure, pooled, scenario in product(measures, pools, scenarios):
        triples = (
            neutral.filter(pl.col("model").is_in(pooled), scenario=scenario)
            .group_by("triple", "target")
            .agg(bits.mean(), pl.len())
            .filter(len=len(pooled))
            .join(measures[measure], "triple")
            .sort("triple")
        )
        labels = {"measure": measure, "scenario": scenario}
        if by_model:
            labels["model"] = pooled[0]
        rows.append(labels | {"n": len(triples)} | _spearman(triples))
        compared.append(triples)
    table = pl.DataFrame(rows).fill_nan(None)
    if table["spearman"].has_nulls():
        log.warning(
            f"Some correlations with people are empty. They need {MIN_PAIRS} targets that are "
            "scored in the neutral context, with values that differ."
        )
    return table, compared


def _spearman(triples: pl.DataFrame) -> dict[str, float]:
    """The bootstrap draws target words, each with all of its triples."""
    targets, target = np.unique(triples["target"].to_numpy(), return_inverse=True)
    spearman = spearman_of(triples["facilitation_bits"].to_numpy(), triples["effect"].to_numpy())
    return with_intervals(["spearman"], lambda drawn: [spearman(drawn[target])], len(targets), 0)
