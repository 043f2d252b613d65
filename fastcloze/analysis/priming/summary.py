"""Means and proportions, with 95% intervals clustered by target word."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from scipy.special import stdtrit

from fastcloze.analysis.priming.columns import StimulusColumns
from fastcloze.analysis.statistics import ALL, group_label, wilson_interval
from fastcloze.tables.read.columns import find_column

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
        sums = _cluster_sums(trials, columns.target_key().hash(), keys).sort(
            key_names, nulls_last=True
        )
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
