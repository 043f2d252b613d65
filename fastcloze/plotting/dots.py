"""A plot with a line for each group, and on it each series' estimate and interval."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from fastcloze.plotting.style import BEYOND, label, mark_beyond, series


def width_inches(labels: Sequence[str]) -> float:
    return 3.9 + 0.07 * max(map(len, labels))


def height_inches(n_groups: int, n_series: int) -> float:
    return 1.1 + max(n_groups * (0.09 + 0.06 * n_series), 0.3 * min(n_groups, 6), 0.5)


def draw_dots(
    axes: Axes,
    labels: Sequence[str],
    tables: Mapping[str, pl.DataFrame],
    measure: str,
    *,
    is_first_pooled: bool,
) -> None:
    """Each table has a row for each label, with `measure` and its `_low` and `_high`.

    The limits of the horizontal axis must be set already.
    """
    lines, n_beyond = np.arange(len(labels)), 0
    for number, (name, rows) in enumerate(tables.items()):
        value, low, high = (rows[measure + end].to_numpy() for end in ("", "_low", "_high"))
        at = lines + 0.7 * ((number + 0.5) / len(tables) - 0.5)
        look = series(number)
        look["linestyle"] = ""
        axes.hlines(at, low, high, color=look["color"], linewidth=1.1)
        axes.plot(value, at, markersize=4, label=label(name), **look)
        for points in value, low, high:
            n_beyond += mark_beyond(axes, at, points, look["color"], along_x=True)
    if n_beyond:
        axes.plot([], [], ">", color="0.3", markersize=4, label=BEYOND)
    for line in lines[::2]:
        axes.axhspan(line - 0.5, line + 0.5, color="0.96", linewidth=0, zorder=0)
    axes.set_yticks(lines, labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0, pad=6)
    if is_first_pooled:
        axes.get_yticklabels()[0].set_fontweight("bold")
