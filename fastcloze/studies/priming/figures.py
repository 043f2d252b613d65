"""Facilitation and the proportion primed, against constraint, and facilitation against people."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from fastcloze.paths import AnyPath
from fastcloze.plotting import (
    BEYOND,
    dot_plot,
    estimates,
    figure,
    label,
    legend_above,
    mark_beyond,
    scatter,
    series,
)
from fastcloze.studies.priming.stimulus_file import StimulusColumns
from fastcloze.studies.priming.summary import relation_of
from fastcloze.studies.priming.trials import N_BINS
from fastcloze.studies.statistics import ALL

_MAX_RELATIONS, _COLUMNS = 10, 4
_NO_RELATION = r"^((?i)unclass.*|NA|\(none\))$"  # The SPP spells "unclassified" in three ways.
_FEWEST_TRIPLES = 3  # Of a group that has a say in the shared axis.
_FEWEST_TARGETS = 5  # Of a pooled interval that is always shown whole.
# Each file's measure, axis label, and the value that means no priming.
_FIGURES = {
    "facilitation": ("facilitation_bits", "Facilitation (bits)", 0.0),
    "primed": ("primed", "Proportion primed", 0.5),
}


def panels(trials: pl.LazyFrame, columns: StimulusColumns) -> dict[str, int]:
    """All triples, and then the most frequent relations, each with its count of scored triples."""
    relation = relation_of(trials)
    triples = (
        trials.filter(status="ok")
        .select(
            triple=columns.triple_key().hash(),
            relation=pl.lit("(none)") if relation is None else relation,
        )
        .with_columns(pl.col("relation").cast(pl.Categorical))
        .unique()
        .collect(engine="streaming")
    )
    counts = triples.group_by("relation").len().cast({"relation": pl.String})
    named = counts.filter(~pl.col("relation").str.contains(_NO_RELATION))
    top = named.sort("len", "relation", descending=[True, False]).head(_MAX_RELATIONS)
    return {ALL: triples["triple"].n_unique()} | dict(top.rows())


def draw(
    folder: AnyPath, summary: pl.DataFrame, counts: dict[str, int], scenarios: Sequence[str]
) -> None:
    """With only the neutral context there is no constraint to show, so each relation is a line."""
    draw_one = _by_constraint if (summary["bin"] > 0).any() else _by_relation
    for stem in _FIGURES:
        draw_one(folder / stem, summary, counts, scenarios)


def _name(relation: str, count: int, separator: str) -> str:
    name = "all, pooled" if relation == ALL else label(relation, 28)
    return f"{name}{separator}({count:,} triple{'' if count == 1 else 's'})"


def _limits(summary: pl.DataFrame, counts: dict[str, int], stem: str) -> tuple[float, float]:
    """Room for the means of all but the smallest groups, and for as much of their intervals as
    does not flatten those. The interval of two or three targets is many times the effect."""
    measure, _, no_effect = _FIGURES[stem]
    if measure == "primed":
        return -0.04, 1.04
    large = [name for name, count in counts.items() if count >= _FEWEST_TRIPLES or name == ALL]
    rows = summary.filter(pl.col("relation").is_in(large))
    means = np.append(rows[measure], no_effect)
    ends = np.concatenate([means, *(rows[measure + end].drop_nulls() for end in ("_low", "_high"))])
    slack, margin = max(0.25 * np.ptp(means), 0.5), max(0.05 * np.ptp(means), 0.05)
    low, high = max(ends.min(), means.min() - slack), min(ends.max(), means.max() + slack)
    pooled = rows.filter(pl.col("n_targets") >= _FEWEST_TARGETS, relation=ALL)
    low, high = min([low, *pooled[f"{measure}_low"]]), max([high, *pooled[f"{measure}_high"]])
    return low - margin, high + margin


def _rows_for(summary: pl.DataFrame, scenario: str, key: str, values: Sequence) -> pl.DataFrame:
    """Give a scenario's row for each value of `key`. One without trials is null, and so a gap."""
    wanted = pl.DataFrame({key: values}, {key: summary[key].dtype})
    return wanted.join(summary.filter(scenario=scenario), key, "left", maintain_order="left")


def _by_relation(
    stem: AnyPath, summary: pl.DataFrame, counts: dict[str, int], scenarios: Sequence[str]
) -> None:
    measure, axis_label, no_effect = _FIGURES[stem.name]
    labels = [_name(relation, count, " ") for relation, count in counts.items()]
    tables = {name: _rows_for(summary, name, "relation", list(counts)) for name in scenarios}
    limits = _limits(summary, counts, stem.name)
    with dot_plot(stem, labels, tables, measure, limits, is_first_pooled=True) as axes:
        axes.set_xlabel(f"{axis_label} in the neutral context, with 95% interval")
        axes.axvline(no_effect, color="0.6", linewidth=0.6, zorder=1)


def _by_constraint(
    stem: AnyPath, summary: pl.DataFrame, counts: dict[str, int], scenarios: Sequence[str]
) -> None:
    measure, axis_label, no_effect = _FIGURES[stem.name]
    n_rows = -(-len(counts) // _COLUMNS)
    n_columns = -(-len(counts) // n_rows)
    size = max(0.6 + 2.05 * n_columns, 4.6), 0.9 + 2.1 * n_rows + 0.2 * len(scenarios)
    with figure(stem, *size) as drawing:
        grid = drawing.subplots(n_rows, n_columns, sharey=True, squeeze=False)
        grid[0, 0].set_ylim(_limits(summary, counts, stem.name))
        n_beyond = 0
        for axes, (relation, count) in zip(grid.flat, counts.items(), strict=False):
            n_beyond += _panel(axes, summary.filter(relation=relation), measure, scenarios)
            axes.axhline(no_effect, color="0.6", linewidth=0.6, zorder=0)
            axes.set_title(_name(relation, count, "\n"), weight="bold" if relation == ALL else None)
        for unused in grid.flat[len(counts) :]:
            unused.remove()
        drawing.supxlabel("Constraint of the context", fontsize=10)
        drawing.supylabel(axis_label, fontsize=10)
        keys = {label(name): series(number) for number, name in enumerate(scenarios)}
        plain = {"color": "0.3", "linestyle": ""}
        if (summary["bin"] == 0).any():
            keys["neutral context"] = plain | {"marker": "o", "mfc": "white"}
        if n_beyond:
            keys[BEYOND] = plain | {"marker": "^"}
        legend_above(drawing, [Line2D([], [], markersize=4, **k) for k in keys.values()], [*keys])


def _panel(axes: Axes, rows: pl.DataFrame, measure: str, scenarios: Sequence[str]) -> int:
    """Returns how many means and ends of lines lie beyond the axis."""
    n_beyond = 0
    x = np.arange(N_BINS + 1) / N_BINS
    for number, scenario in enumerate(scenarios):
        by_bin = _rows_for(rows, scenario, "bin", range(N_BINS + 1))
        y, low, high = estimates(by_bin, measure)
        look = series(number)
        colour = look["color"]
        axes.plot(x[1:], y[1:], markersize=2.6 if number else 4, linewidth=1.2, **look)
        axes.fill_between(x[1:], low[1:], high[1:], color=colour, alpha=0.18, linewidth=0)
        has_band = by_bin[f"{measure}_low"].is_not_null() & (by_bin["bin"] > 0)
        is_alone = has_band & ~has_band.shift(1, fill_value=False)
        alone = (is_alone & ~has_band.shift(-1, fill_value=False)).to_numpy()
        axes.vlines(x[alone], low[alone], high[alone], color=colour, alpha=0.3, linewidth=3)
        at = 0.05 * (number - (len(scenarios) - 1) / 2) / max(len(scenarios) - 1, 1)
        axes.vlines(at, low[0], high[0], color=colour, linewidth=1)
        axes.plot(at, y[0], markersize=5, mfc="white", **look)
        positions, has_line = np.append(at, x[1:]), np.append(True, alone[1:])
        n_beyond += mark_beyond(axes, positions, y, colour)
        for ends in low, high:
            n_beyond += mark_beyond(axes, positions[has_line], ends[has_line], colour)
    axes.set(xlim=(-0.08, 1.05), xticks=[0, 0.5, 1])
    axes.set_xticks(x, minor=True)
    return n_beyond


def draw_human(stem: AnyPath, compared: Sequence[pl.DataFrame], correlations: pl.DataFrame) -> None:
    """A panel for each row of `correlations`, with a point for each triple."""
    n_columns = min(correlations["scenario"].n_unique(), _COLUMNS)
    n_rows = -(-len(compared) // n_columns)
    with figure(stem, 0.4 + 3.1 * n_columns, 0.1 + 2.8 * n_rows) as drawing:
        for number, (each, row) in enumerate(zip(compared, correlations.to_dicts(), strict=True)):
            axes = drawing.add_subplot(n_rows, n_columns, number + 1)
            colour = series(number % n_columns)["color"]
            ours, theirs = each["facilitation_bits", "effect"]
            scatter(axes, ours.to_numpy(), theirs.to_numpy(), colour)
            axes.axhline(0, color="0.6", linewidth=0.6, zorder=0)
            axes.axvline(0, color="0.6", linewidth=0.6, zorder=0)
            names = [row["scenario"], row.get("model", "").rpartition("/")[2]]
            score = "undefined"
            if row["spearman_low"] is not None:
                score = "{spearman:.3f} [{spearman_low:.3f}, {spearman_high:.3f}]".format(**row)
            title = "\n".join(label(name, 24) for name in names if name)
            axes.set_title(f"{title} (n = {row['n']:,})\nSpearman {score.replace('-', '−')}")
            axes.set(xlabel="Neutral facilitation (bits)", ylabel=label(row["measure"], 34))
