"""Read people's ratings from a column of the input."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa

from fastcloze.engine.for_studies import find_column, meaning_of_comma, number_column
from fastcloze.errors import FastclozeError


def human_ratings(
    tables: Callable[[], Iterable[pa.Table]], name: str, unit: str
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yield each table with its ratings, NaN for an empty cell. A message calls a row a `unit`."""
    comma, done = meaning_of_comma(tables(), name), 0
    for table in tables():
        column = table[find_column(table.column_names, name)]
        # R saves a column that is all NA as logical.
        if pa.types.is_boolean(column.type) and column.null_count < len(column):
            raise FastclozeError(f"{name} holds true and false. Convert it to numbers.")
        values, is_filled = number_column(table, name, comma)
        if len(bad := np.flatnonzero(is_filled & ~np.isfinite(values))):
            raise FastclozeError(
                f"{name} of {unit} {done + bad[0] + 1:,} is {column[bad[0]].as_py()!r}. Write a "
                "number, or leave it empty."
            )
        yield table, values
        done += len(table)
