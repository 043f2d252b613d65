"""Accuracy by group, with intervals and the chance level."""

from typing import Any

import numpy as np
import polars as pl

from fastcloze.analysis.statistics import ALL
from fastcloze.errors import log
from fastcloze.paths import AnyPath
from fastcloze.plotting.dots import draw_dots, height_inches, width_inches
from fastcloze.plotting.style import figure, label, legend_above

_MAX_GROUPS = 80


def draw(stem: AnyPath, tables: dict[str, pl.DataFrame], by: list[str]) -> None:
    """Each model's table has the same groups in the same order, with `all` first."""
    first = next(iter(tables.values()))
    if (n_groups := len(first) - 1) > _MAX_GROUPS:
        log.warning(f"{stem.name}.png shows only the first {_MAX_GROUPS} of {n_groups:,} groups.")
    shown = {name: rows.head(_MAX_GROUPS + 1) for name, rows in _short_names(tables).items()}
    if by:
        groups = first.select(pl.col("^group_.*$")).head(_MAX_GROUPS + 1).rows()
        width = max(52 // len(by), 20)
        names = [ALL, *(", ".join(label(part, width) for part in group) for group in groups[1:])]
    else:  # The models are then the lines of the plot.
        names, shown = [label(name, 52) for name in shown], {"": pl.concat(shown.values())}
    sizes = np.array([rows["n"] for rows in shown.values()])
    labels = [
        f"{name} (n = {low:,}{f' to {high:,}' if low != high else ''})"
        for name, low, high in zip(names, sizes.min(0).tolist(), sizes.max(0).tolist(), strict=True)
    ]
    with figure(stem, width_inches(labels), height_inches(len(labels), len(shown))) as drawing:
        axes = drawing.subplots()
        axes.set(xlim=(-0.02, 1.02), xlabel="Accuracy, with 95% interval")
        draw_dots(axes, labels, shown, "accuracy", is_first_pooled=bool(by))
        chance = np.nanmean([rows["chance"].to_numpy() for rows in shown.values()], axis=0)
        look: dict[str, Any] = {"color": "0.45", "linewidth": 0.9, "linestyle": "--", "zorder": 1}
        if np.nanmax(chance) - np.nanmin(chance) < 1e-9:
            axes.axvline(np.nanmin(chance), label="chance", **look)
        else:
            at = np.arange(len(labels))
            axes.vlines(chance, at - 0.45, at + 0.45, label="chance", **look)
        cut = f" (the first {_MAX_GROUPS} of {n_groups:,})" if n_groups > _MAX_GROUPS else ""
        axes.set_ylabel(",\n".join(label(name, 24) for name in by) + cut)
        legend_above(drawing, *axes.get_legend_handles_labels())


def _short_names(tables: dict[str, pl.DataFrame]) -> dict[str, pl.DataFrame]:
    """Leave out the publishers and folders, unless only they tell two models apart."""
    short = {name.rstrip("/").rpartition("/")[2]: rows for name, rows in tables.items()}
    return short if len(short) == len(tables) else tables
