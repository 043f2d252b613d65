"""From two vectors in a context to a rating, whichever method made the vectors."""

from dataclasses import dataclass

import numpy as np
import polars as pl

CONTEXTS = ["context1", "context2"]


@dataclass(frozen=True)
class Ratings:
    """For one context column: each row's status, and its cosine by config (NaN if not ok)."""

    status: np.ndarray
    cosines: dict[str, np.ndarray]


def pair_up(row: np.ndarray, status: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From spans in row order: each row's status, and the first span of each row that is ok."""
    _, first, counts = np.unique(row, return_index=True, return_counts=True)
    last = first + counts - 1
    verdict = np.where(status[first] == "ok", status[last], status[first]).astype(object)
    verdict[(verdict == "ok") & (counts < 2)] = "span_not_found"
    verdict[counts > 2] = "ambiguous_span"
    return verdict, first[verdict == "ok"]


def cosines(a: np.ndarray, b: np.ndarray, is_ok: np.ndarray) -> np.ndarray:
    """`a` and `b` have a vector for each row that is ok."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    result = np.full(len(is_ok), np.nan)
    result[is_ok] = (a * b).sum(axis=1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))
    return result


def pairs_table(first: Ratings, second: Ratings) -> pl.DataFrame:
    """A row for each pair and config."""
    status = pl.Series(np.where(first.status == "ok", second.status, first.status).tolist())
    frames = [
        pl.DataFrame({"sim1": values, "sim2": second.cosines[config], "status": status})
        .fill_nan(None)
        .select(
            pl.int_range(pl.len()).alias("row"),
            pl.lit(config).alias("config"),
            "sim1",
            "sim2",
            change=pl.col("sim2") - pl.col("sim1"),
            status="status",
        )
        for config, values in first.cosines.items()
    ]
    return pl.concat(frames)
