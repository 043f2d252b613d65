"""Count the decisions as they pass: accuracy by group, its figure, and the warnings."""

from collections import Counter
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from scipy.special import ndtri

from fastcloze.errors import Option, log
from fastcloze.paths import AnyPath
from fastcloze.plotting import dot_plot, label
from fastcloze.studies.statistics import ALL, group_label, wilson_interval
from fastcloze.tables.portable import for_polars

COLUMNS = ["n", "excluded", "accuracy", "accuracy_low", "accuracy_high"]

_NOTES = {
    "tie": "are ties, which do not count as right",
    "right_context_unused": "have words after the blank, which a causal model does not see",
    "unknown_context": "have an unknown token in their context",
    "windowed": "were cut to fit the model",
    "inner_separator": "have a separator token inside the text",
}
_MAX_GROUPS = 80


class Tally:
    """Of one model, by the input's columns `groups`. Every count is of input rows."""

    def __init__(self, model: str, groups: list[str], *, has_answers: bool) -> None:
        self.model, self.groups, self._has_answers = model, groups, has_answers
        self.statuses, self._warnings = Counter[str](), Counter[str]()
        self._first_excluded: int | None = None
        self._sums: list[pl.DataFrame] = []

    def add(self, given: pa.Table, decided: pl.DataFrame) -> None:
        status, length, is_answer = pl.col("status"), pl.col("n_pieces"), pl.col("is_answer")
        rows = (
            decided.with_columns(
                pl.when(status != "ok").then(status),
                right=pl.col("chosen") & is_answer,
                answer_length=pl.when(is_answer).then(length),
            )
            .group_by("row", maintain_order=True)
            .agg(
                status.min(),
                pl.col("right").any(),
                pl.col("answer_length").min(),
                shortest=length.min(),
                longest=length.max(),
                chance=1 / pl.len(),
            )
            .with_columns(status.fill_null("ok"))
        )
        is_ok = rows["status"] == "ok"
        self.statuses.update(dict(rows["status"].value_counts().rows()))
        if self._first_excluded is None and not is_ok.all():
            self._first_excluded = rows.filter(~is_ok)["row"][0]
        uneven = rows.filter(is_ok, pl.col("shortest") < pl.col("longest"))
        self._warnings["uneven"] += len(uneven)
        self._warnings["short"] += int((uneven["answer_length"] == uneven["shortest"]).sum())
        noted = decided.drop_nulls(["note", "chosen"])
        for note in _NOTES:
            with_note = noted.filter(pl.col("note").str.contains(note))
            self._warnings[note] += with_note["row"].n_unique()

        counts = rows.select(
            n=is_ok.cast(int), excluded=(~is_ok).cast(int), right=pl.col("right").cast(int)
        ).with_columns(chance=rows["chance"] * is_ok)
        columns = pl.DataFrame(for_polars(given.select(self.groups)))
        labels = {f"group_{at}": group_label(pl.lit(column)) for at, column in enumerate(columns)}
        self._sums.append(_summed(counts.with_columns(**labels)))

    def table(self) -> pl.DataFrame:
        """`model`, the groups as `group_0` and so on, `COLUMNS` and `chance`. `all` comes first."""
        sums = _summed(pl.concat(self._sums))
        labels = [name for name in sums.columns if name.startswith("group_")]
        pooled = _summed(sums.with_columns(pl.lit(ALL).alias(name) for name in labels))
        sums = pl.concat([pooled, sums]) if labels else pooled
        n = pl.when(pl.col("n") > 0, self._has_answers).then("n")
        sums = sums.with_columns(accuracy=pl.col("right") / n, chance=pl.col("chance") / n)
        size = sums.select(n).to_series().to_numpy()
        low, high = wilson_interval(sums["accuracy"].to_numpy(), size, ndtri(0.975))
        sums = sums.with_columns(model=pl.lit(self.model), accuracy_low=low, accuracy_high=high)
        return sums.select("model", *labels, *COLUMNS, "chance").fill_nan(None)

    def warn(self, *, compares_sums: bool) -> None:
        if excluded := [f"{n:,} {name}" for name, n in self.statuses.most_common() if name != "ok"]:
            log.warning(
                f"{self.model}: rows left out (see the status column): {', '.join(excluded)}. The "
                f"first is row {self._first_excluded:,}, counting from 0."
            )
        n_rows = self.statuses["ok"]
        for note, meaning in _NOTES.items():
            if count := self._warnings[note]:
                log.warning(f"{self.model}: {count:,} of {n_rows:,} rows {meaning} (note {note}).")
        if compares_sums and (count := self._warnings["uneven"]):
            right = f", which in {self._warnings['short']:,} of them is the right one"
            log.warning(
                f"{self.model}: in {count:,} of {n_rows:,} rows the options differ in length, and "
                f"a sum over tokens favours the shortest{right if self._has_answers else ''}. "
                f"{Option('per_token_mean', True)} compares means instead."
            )


def _summed(counts: pl.DataFrame) -> pl.DataFrame:
    """Groups keep the order in which the input first has them."""
    labels = [name for name in counts.columns if name.startswith("group_")]
    return counts.group_by(labels, maintain_order=True).sum() if labels else counts.sum()


def draw_accuracy(stem: AnyPath, tables: dict[str, pl.DataFrame], by: list[str]) -> None:
    """Each model's table has the same groups in the same order, with `all` first."""
    first = next(iter(tables.values()))
    if (n_groups := len(first) - 1) > _MAX_GROUPS:
        log.warning(f"{stem.name}.png shows only the first {_MAX_GROUPS} of {n_groups:,} groups.")
    # Publishers and folders are left out, unless only they tell two models apart.
    short = {name.rstrip("/").rpartition("/")[2]: rows for name, rows in tables.items()}
    named = short if len(short) == len(tables) else tables
    shown = {name: rows.head(_MAX_GROUPS + 1) for name, rows in named.items()}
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
    with dot_plot(stem, labels, shown, "accuracy", (-0.02, 1.02), is_first_pooled=bool(by)) as axes:
        axes.set_xlabel("Accuracy, with 95% interval")
        chance = np.nanmean([rows["chance"].to_numpy() for rows in shown.values()], axis=0)
        look: dict[str, Any] = {"color": "0.45", "linewidth": 0.9, "linestyle": "--", "zorder": 1}
        if np.nanmax(chance) - np.nanmin(chance) < 1e-9:
            axes.axvline(np.nanmin(chance), label="chance", **look)
        else:
            at = np.arange(len(labels))
            axes.vlines(chance, at - 0.45, at + 0.45, label="chance", **look)
        cut = f" (the first {_MAX_GROUPS} of {n_groups:,})" if n_groups > _MAX_GROUPS else ""
        axes.set_ylabel(",\n".join(label(name, 24) for name in by) + cut)
