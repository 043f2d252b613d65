"""The metrics of SemEval-2020 Task 3, with a bootstrap over pairs, and their figures."""

import numpy as np
import polars as pl
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from fastcloze.errors import FastclozeError
from fastcloze.paths import AnyPath
from fastcloze.plotting import estimates, figure, label, legend_above, scatter, series
from fastcloze.studies.similarity.design import RATINGS
from fastcloze.studies.statistics import (
    Statistics,
    pearson,
    spearman_of,
    uncentered,
    with_intervals,
)

METRICS = ["change_pearson", "change_uncentered", "rating_spearman", "rating_harmonic"]
_OF_ONE_RATING = ["rating_spearman", "rating_pearson"]
_COLUMNS = 4


def change_metrics(predicted: ArrayLike, human: ArrayLike) -> dict[str, float]:
    """Subtask 1, from each pair's change in similarity.

    Parameters:
        predicted, human: For each pair, the similarity in context 2 less that in context 1.

    Returns:
        `change_pearson`, and `change_uncentered`, which is the task's official metric.

    Example:
        >>> round(fastcloze.change_metrics([3, 4, 0], [4, 3, 0])["change_uncentered"], 2)
        0.96
    """
    x, y = _same_shape(predicted, human)
    return dict(zip(METRICS[:2], _change(x, y)(np.ones(len(x))), strict=True))


def rating_metrics(predicted: ArrayLike, human: ArrayLike) -> dict[str, float]:
    """Subtask 2, from the ratings of all pairs in both contexts.

    Parameters:
        predicted, human: Ratings, in two arrays of one shape.

    Returns:
        `rating_spearman`, and the task's official `rating_harmonic`, which is the harmonic mean of
        Pearson's and Spearman's correlations.

    Example:
        >>> round(fastcloze.rating_metrics([0.1, 0.2, 0.9], [1, 7, 8])["rating_spearman"], 2)
        1.0
    """
    x, y = _same_shape(predicted, human)
    return dict(zip(METRICS[2:], _rating(x, y)(np.ones(len(x))), strict=True))


def metrics_table(pairs: pl.DataFrame, human: np.ndarray, seed: int) -> pl.DataFrame:
    """A row for each config. `human` is [input rows, 1 or 2], with NaN where there is no rating."""
    rows, names = [], RATINGS[human.shape[1]]
    for (config,), group in pairs.group_by("config", maintain_order=True):
        x, y = group.select(names).to_numpy(), human[group["row"].to_numpy()]
        is_whole = np.isfinite(np.hstack([x, y])).all(axis=1)
        count = int(is_whole.sum())
        estimates = with_intervals(*_statistics(x[is_whole], y[is_whole]), count, seed)
        rows.append({"config": config, "n": count} | estimates)
    return pl.DataFrame(rows).fill_nan(None)


def _statistics(x: np.ndarray, y: np.ndarray) -> tuple[list[str], Statistics]:
    """The metrics' names, and their values as a function of a weight for each pair."""
    if x.shape[1] == 1:
        spearman = spearman_of(x.ravel(), y.ravel())
        return _OF_ONE_RATING, lambda w: [spearman(w), pearson(x.ravel(), y.ravel(), w)]
    change, rating = _change(np.diff(x).ravel(), np.diff(y).ravel()), _rating(x.ravel(), y.ravel())
    return METRICS, lambda weights: change(weights) + rating(np.repeat(weights, 2))


def _same_shape(predicted: ArrayLike, human: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    x, y = np.asarray(predicted, float), np.asarray(human, float)
    if x.shape != y.shape or not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise FastclozeError("Give predicted and human values of one shape, with none missing.")
    return x.ravel(), y.ravel()


def _change(x: np.ndarray, y: np.ndarray) -> Statistics:
    return lambda weights: [pearson(x, y, weights), uncentered(x, y, weights)]


def _rating(x: np.ndarray, y: np.ndarray) -> Statistics:
    spearman = spearman_of(x, y)

    def statistics(weights: np.ndarray) -> list[float]:
        ranked, linear = spearman(weights), pearson(x, y, weights)
        # With opposite signs the formula can give any number at all.
        return [ranked, 2 * linear * ranked / (linear + ranked) if linear * ranked > 0 else np.nan]

    return statistics


def draw_predictions(
    stem: AnyPath, pairs: pl.DataFrame, human: np.ndarray, metrics: pl.DataFrame
) -> None:
    """For each config in `metrics`, its ratings, and below them its changes if it has any."""
    n_levels, n_columns = human.shape[1], min(len(metrics), _COLUMNS)
    n_rows = n_levels * -(-len(metrics) // n_columns)
    with figure(stem, 0.6 + 2.6 * n_columns, 2.5 * n_rows) as drawing:
        for number, row in enumerate(metrics.iter_rows(named=True)):
            group = pairs.filter(config=row["config"])
            y, x = group.select(RATINGS[n_levels]).to_numpy(), human[group["row"].to_numpy()]
            panels = [
                (x, y, "rating", "Cosine", "Spearman"),
                (np.diff(x), np.diff(y), "change", "Change in cosine", "Pearson"),
            ]
            for level, (xs, ys, what, y_label, metric) in enumerate(panels[:n_levels]):
                place = (n_levels * (number // n_columns) + level) * n_columns + number % n_columns
                axes = drawing.add_subplot(n_rows, n_columns, place + 1)
                scatter(axes, xs, ys, series(level)["color"])
                value = row[f"{what}_{metric.lower()}"]
                if what == "change":
                    axes.axhline(0, color="0.8", linewidth=0.6, zorder=0)
                    axes.axvline(0, color="0.8", linewidth=0.6, zorder=0)
                score = "undefined" if value is None else f"{value:.3f}"
                axes.set_title(f"{label(row['config'], 18)}: {metric} {score}")
                axes.set(xlabel=f"Human {what}", ylabel=y_label)


def draw_layers(stem: AnyPath, by_layer: pl.DataFrame) -> None:
    """`by_layer` has the metrics of layers 0, 1, ... in order."""
    lines = {"change_pearson": "Change (Pearson)", "rating_spearman": "Rating (Spearman)"}
    lines["rating_pearson"] = "Rating (Pearson)"
    lines = {metric: name for metric, name in lines.items() if metric in by_layer.columns}
    layers = np.arange(len(by_layer))
    with figure(stem, 5.5, 3.4) as drawing:
        axes = drawing.subplots()
        for number, (metric, name) in enumerate(lines.items()):
            look = series(number)
            value, low, high = estimates(by_layer, metric)
            axes.plot(layers, value, label=name, markersize=4, **look)
            axes.fill_between(layers, low, high, color=look["color"], alpha=0.15, linewidth=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel="Layer (0 is the embeddings)", ylabel="Correlation with humans, 95% band")
        legend_above(drawing, *axes.get_legend_handles_labels())
