"""Predicted against human values, and score by layer."""

import numpy as np
import polars as pl
from matplotlib.ticker import MaxNLocator

from fastcloze.analysis.similarity.ratings import rating_names
from fastcloze.paths import AnyPath
from fastcloze.plotting.style import figure, label, legend_above, scatter, series

_COLUMNS = 4


def draw_predictions(
    stem: AnyPath, pairs: pl.DataFrame, human: np.ndarray, metrics: pl.DataFrame
) -> None:
    """For each config in `metrics`, its ratings, and below them its changes if it has any."""
    n_levels, n_columns = human.shape[1], min(len(metrics), _COLUMNS)
    n_rows = n_levels * -(-len(metrics) // n_columns)
    with figure(stem, 0.6 + 2.6 * n_columns, 2.5 * n_rows) as drawing:
        for number, row in enumerate(metrics.iter_rows(named=True)):
            group = pairs.filter(config=row["config"])
            y, x = group.select(rating_names(n_levels)).to_numpy(), human[group["row"].to_numpy()]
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
            value, low, high = (by_layer[metric + end].to_numpy() for end in ("", "_low", "_high"))
            axes.plot(layers, value, label=name, markersize=4, **look)
            axes.fill_between(layers, low, high, color=look["color"], alpha=0.15, linewidth=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel="Layer (0 is the embeddings)", ylabel="Correlation with humans, 95% band")
        legend_above(drawing, *axes.get_legend_handles_labels())
