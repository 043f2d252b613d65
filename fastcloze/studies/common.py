"""The user's columns, as the studies find, store and read them."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from fastcloze.errors import FastclozeError, Option
from fastcloze.tables.portable import with_portable_types, without_null_vectors
from fastcloze.tables.read.columns import (
    WantedColumn,
    column_of,
    find_column,
    meaning_of_comma,
    number_column,
    require_columns,
)


def find_columns(
    names: Sequence[str], wanted: Sequence[str], flag: str, where: str = "The table"
) -> list[str]:
    """Return the columns that an option names, once each and as the table spells them."""
    require_columns(where, names, [WantedColumn(name, Option(flag)) for name in wanted])
    return list(dict.fromkeys(find_column(names, name) or "" for name in wanted))


def storable(given: pa.Table) -> pa.Table:
    """Return the columns in forms that polars can hold, and that any program reads from parquet."""
    return without_null_vectors(with_portable_types(given))


def human_ratings(
    tables: Callable[[], Iterable[pa.Table]], name: str, unit: str
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yield each table with its ratings, NaN for an empty cell. A message calls a row a `unit`."""
    comma, done = meaning_of_comma(tables(), name), 0
    for table in tables():
        column = column_of(table, name)
        # R saves a column that is all NA as logical.
        if pa.types.is_boolean(column.type) and column.null_count < len(column):
            raise FastclozeError(f"{name} holds true and false.", "Convert it to numbers.")
        values, is_filled = number_column(table, name, comma)
        if len(bad := np.flatnonzero(is_filled & ~np.isfinite(values))):
            raise FastclozeError(
                f"{name} of {unit} {done + bad[0] + 1:,} is {column[bad[0]].as_py()!r}.",
                "Write a number, or leave it empty.",
            )
        yield table, values
        done += len(table)
