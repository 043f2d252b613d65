"""Count the decisions as they pass: accuracy by group, and what the user should be told."""

from collections import Counter
from dataclasses import dataclass, field

import polars as pl
import pyarrow as pa
from scipy.special import ndtri

from fastcloze.analysis.statistics import ALL, group_label, wilson_interval
from fastcloze.errors import log, option
from fastcloze.tables.portable import for_polars

COLUMNS = ["n", "excluded", "accuracy", "accuracy_low", "accuracy_high"]

_NOTES = {
    "tie": "are ties, which do not count as right",
    "blank_at_end": "end at the blank, where a masked model mostly predicts a full stop",
    "right_context_unused": "have words after the blank, which a causal model does not see",
    "unknown_context": "have an unknown token in their context",
    "windowed": "were cut to fit the model",
    "inner_separator": "have a separator token inside the text",
    "vocabulary_piece": "have an option that is written as a piece of the vocabulary",
}


@dataclass
class Tally:
    """Of one model. Every count is of input rows."""

    model: str
    groups: list[str]  # The input's columns to group by.
    statuses: Counter[str] = field(default_factory=Counter)
    _warnings: Counter[str] = field(default_factory=Counter)
    _first_excluded: int | None = None
    _sums: list[pl.DataFrame] = field(default_factory=list)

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
        self._sums.append(_summed(counts.hstack(self._labels(given))))

    def _labels(self, given: pa.Table) -> list[pl.Series]:
        columns = pl.DataFrame(for_polars(given.select(self.groups)))
        return [
            pl.select(group_label(pl.lit(column)).alias(f"group_{at}")).to_series()
            for at, column in enumerate(columns)
        ]

    def table(self) -> pl.DataFrame:
        """`model`, the groups as `group_0` and so on, `COLUMNS` and `chance`. `all` comes first."""
        sums = _summed(pl.concat(self._sums))
        labels = [name for name in sums.columns if name.startswith("group_")]
        pooled = _summed(sums.with_columns(pl.lit(ALL).alias(name) for name in labels))
        sums = pl.concat([pooled, sums]) if labels else pooled
        n = pl.when(pl.col("n") > 0).then("n")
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
            log.warning(
                f"{self.model}: in {count:,} of {n_rows:,} rows the options differ in length, and "
                f"a sum over tokens favours the shortest, which in {self._warnings['short']:,} of "
                f"them is the right one. {option('per_token_mean', True)} compares means instead."
            )


def _summed(counts: pl.DataFrame) -> pl.DataFrame:
    """Groups keep the order in which the input first has them."""
    labels = [name for name in counts.columns if name.startswith("group_")]
    return counts.group_by(labels, maintain_order=True).sum() if labels else counts.sum()
