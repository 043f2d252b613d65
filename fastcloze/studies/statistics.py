"""Correlations, intervals and groups, as all of the studies use them.

A correlation takes a weight for each value, so a bootstrap's resample is only a vector of counts.
"""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

ALL = "all"
MIN_PAIRS = 3
_RESAMPLES = 2000

Statistics = Callable[[np.ndarray], list[float]]


def group_label(values: pl.Expr) -> pl.Expr:
    """A user's value as the name of a group, which is never empty and never the pooled group's."""
    text = values.cast(pl.String).str.strip_chars().fill_null("")
    return text.replace({"": "(none)", ALL: f"input_{ALL}"})


def wilson_interval(
    share: np.ndarray, size: np.ndarray, critical: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """It stays in [0, 1], and has a width even for a share of 0 or 1."""
    pull = critical**2 / size
    half = np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = (((share + pull / 2 + side * half) / (1 + pull)).clip(0, 1) for side in (-1, 1))
    return low, high


def with_intervals(
    names: Sequence[str], statistics: Statistics, count: int, seed: int
) -> dict[str, float]:
    """Each statistic with its `_low` and `_high`, from resamples of `count` units. NaN for none."""
    estimates = np.full((3, len(names)), np.nan)
    if count >= MIN_PAIRS:
        random = np.random.default_rng(seed)
        draws = (
            np.bincount(random.integers(count, size=count), minlength=count)
            for _ in range(_RESAMPLES)
        )
        samples = np.array([statistics(counts.astype(float)) for counts in draws])
        estimates[0] = statistics(np.ones(count))
        for column, values in enumerate(samples.T):
            if np.isfinite(estimates[0, column]) and len(defined := values[np.isfinite(values)]):
                estimates[1:, column] = np.percentile(defined, [2.5, 97.5])
    columns = [f"{name}{end}" for name in names for end in ("", "_low", "_high")]
    return dict(zip(columns, estimates.T.ravel().tolist(), strict=True))


def spearman_of(x: np.ndarray, y: np.ndarray) -> Callable[[np.ndarray], float]:
    """Spearman's correlation as a function of the weights."""
    levels = [np.unique(values, return_inverse=True)[1] for values in (x, y)]
    return lambda weights: pearson(_ranks(levels[0], weights), _ranks(levels[1], weights), weights)


def _ranks(levels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Tied values share the mean of their ranks."""
    counts = np.bincount(levels, weights)
    return (np.cumsum(counts) - (counts - 1) / 2)[levels]


def pearson(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    total = weights.sum()
    return uncentered(x - weights @ x / total, y - weights @ y / total, weights)


def uncentered(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    squares = weights @ (x * x), weights @ (y * y)
    if min(squares) < 1e-20:  # A constant, up to rounding.
        return np.nan
    return float(weights @ (x * y) / np.sqrt(squares[0] * squares[1]))
