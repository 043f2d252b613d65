"""Put the user's columns beside the results."""

import logging
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from fastcloze.errors import log
from fastcloze.ragged import split_by_cost
from fastcloze.tables.read.columns import find_column, fold
from fastcloze.tables.read.schemas import bytes_by_row
from fastcloze.tables.read.source import Block


def beside_the_input(
    block: Block,
    rows: np.ndarray,
    results: dict[str, pa.Array],
    left_out: list[str],
    command: str,
    reserved: list[str],
    max_bytes: int,
) -> Iterator[pa.Table]:
    """Yield the output's rows: `row`, the user's columns but for `left_out`, and the results.

    None of the user's keeps a name that is `reserved` for a column that will be added later.
    The user's cells in one table take about `max_bytes` at most, however often they repeat.
    """
    dropped = {find_column(block.table.column_names, name) for name in left_out}
    kept = [name for name in block.table.column_names if name not in dropped]
    where = f" in the output of {command}"
    names = keep_names(
        kept, ["row", *results, *reserved], expected=["start", "end", "word"], where=where
    )
    computed = pa.table({"row": rows + block.first_row} | results)
    for some, given in repeated(block.table.select(kept), rows, max_bytes):
        table = computed[some]
        for at, field in enumerate(given.schema):  # Metadata may name a type, as pandas' period.
            table = table.add_column(
                at + 1, field.with_name(names[field.name]).with_nullable(True), given[at]
            )
        yield table


def repeated(table: pa.Table, rows: np.ndarray, max_bytes: int) -> Iterator[tuple[slice, pa.Table]]:
    """Yield at least one range of the ascending `rows`, each with those rows of the table."""
    first, end = (rows[0], rows[-1] + 1) if len(rows) else (0, 0)
    table, rows = table[first:end], rows - first
    if not table.num_columns or (end - first == len(rows) and (np.diff(rows) == 1).all()):
        yield slice(0, len(rows)), table
        return
    for some in split_by_cost(bytes_by_row(table)[rows], max_bytes):
        yield some, table.take(rows[some])


def keep_names(
    given: list[str], results: list[str], *, expected: Collection[str] = (), where: str = ""
) -> dict[str, str]:
    """Return a name for each of the user's columns that differs from every result's name.

    Case is ignored, as DuckDB needs. `expected` clashes are part of a command's input format, and
    draw no warning.
    """
    reserved = set(map(fold, results))
    taken = reserved | set(map(fold, given))
    names = {}
    for name in given:
        names[name] = name
        if fold(name) in reserved:
            while fold(names[name]) in taken:
                names[name] = f"input_{names[name]}"
            taken.add(fold(names[name]))
            level = logging.INFO if fold(name) in expected else logging.WARNING
            change = f"it is now {names[name]!r}{where}"
            log.log(level, f"Your column {name!r} has a result's name: {change}.")
    return names
