"""From the vectors of two words to a rating, whichever method made the vectors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from fastcloze.analysis.similarity.design import USUAL_GOLD


@dataclass(frozen=True)
class Vectors:
    """Of consecutive rows of one text column."""

    status: np.ndarray
    by_config: dict[str, np.ndarray]  # [rows that are ok, words, width]

    def split(self, count: int) -> tuple["Vectors", "Vectors"]:
        n_ok = (self.status[:count] == "ok").sum()
        head = {config: vectors[:n_ok] for config, vectors in self.by_config.items()}
        tail = {config: vectors[n_ok:] for config, vectors in self.by_config.items()}
        return Vectors(self.status[:count], head), Vectors(self.status[count:], tail)


@dataclass(frozen=True)
class Ratings:
    """Each row's status, and its cosine by config (NaN if not ok)."""

    status: np.ndarray
    cosines: dict[str, np.ndarray]


def words_of_rows(row: np.ndarray, status: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """From spans in row order: each row's status, and the `count` spans of each row that is ok."""
    _, first, counts = np.unique(row, return_index=True, return_counts=True)
    last = first + counts - 1
    verdict = np.where(status[first] == "ok", status[last], status[first]).astype(object)
    verdict[(verdict == "ok") & (counts < count)] = "span_not_found"
    verdict[counts > count] = "ambiguous_span"
    return verdict, first[verdict == "ok", None] + np.arange(count)


def rate(columns: Sequence[Iterable[Vectors]], *, is_across: bool) -> list[Ratings]:
    """One rating of the word in two text columns, or else one of the two words in each column."""
    if is_across:
        return [_rated(_side_by_side(*columns))]
    return [_rated(parts) for parts in columns]


def _side_by_side(first: Iterable[Vectors], second: Iterable[Vectors]) -> Iterator[Vectors]:
    """The two columns' shards need not end at the same rows."""
    others, waiting = iter(second), None
    for rest in first:
        if not len(rest.status):  # An empty table.
            yield Vectors(rest.status, {c: v.repeat(2, 1) for c, v in rest.by_config.items()})
        while len(rest.status):
            waiting = waiting if waiting and len(waiting.status) else next(others)
            count = min(len(rest.status), len(waiting.status))
            (a, rest), (b, waiting) = rest.split(count), waiting.split(count)
            a_ok, b_ok = a.status == "ok", b.status == "ok"
            both = {
                config: np.hstack([vectors[b_ok[a_ok]], b.by_config[config][a_ok[b_ok]]])
                for config, vectors in a.by_config.items()
            }
            yield Vectors(np.where(a_ok, b.status, a.status), both)


def _rated(parts: Iterable[Vectors]) -> Ratings:
    statuses, cosines = [], []
    for part in parts:
        statuses.append(part.status)
        is_ok = part.status == "ok"
        cosines.append({config: _cosines(both, is_ok) for config, both in part.by_config.items()})
    joined = {config: np.concatenate([part[config] for part in cosines]) for config in cosines[0]}
    return Ratings(np.concatenate(statuses), joined)


def _cosines(both: np.ndarray, is_ok: np.ndarray) -> np.ndarray:
    a, b = both.astype(np.float64).transpose(1, 0, 2)
    result = np.full(len(is_ok), np.nan)
    result[is_ok] = (a * b).sum(axis=1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))
    return result.round(9)  # Else Spearman's correlation would rank equal cosines by their noise.


def rating_names(count: int) -> list[str]:
    return ["sim"] if count == 1 else USUAL_GOLD


def pairs_table(ratings: Sequence[Ratings]) -> pl.DataFrame:
    """A row for each pair and config."""
    first, last, names = ratings[0], ratings[-1], rating_names(len(ratings))
    status = pl.Series(np.where(first.status == "ok", last.status, first.status).tolist())
    change = {"change": pl.col("sim2") - pl.col("sim1")} if len(ratings) == 2 else {}
    frames = [
        pl.DataFrame(
            {name: each.cosines[config] for name, each in zip(names, ratings, strict=True)}
        )
        .fill_nan(None)
        .select(
            pl.int_range(pl.len()).alias("row"),
            pl.lit(config).alias("config"),
            *names,
            **change,
            status=status,
        )
        for config in first.cosines
    ]
    return pl.concat(frames)
