"""Put the user's columns beside the results."""

import logging
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from fastcloze.errors import log
from fastcloze.tables.read.columns import find_column, fold
from fastcloze.tables.read.source import Block


def beside_the_input(
    block: Block,
    rows: np.ndarray,
    results: dict[str, pa.Array],
    left_out: list[str],
    command: str,
    reserved: list[str],
) -> pa.Table:
    """Make the output's columns: `row`, the user's own but for `left_out`, and the results.

    None of the user's keeps a name that is `reserved` for a column that will be added later.
    """
    dropped = {find_column(block.table.column_names, name) for name in left_out}
    kept = [name for name in block.table.column_names if name not in dropped]
    where = f" in the output of {command}"
    names = keep_names(
        kept, ["row", *results, *reserved], expected=["start", "end", "word"], where=where
    )
    given = block.table.select(kept)
    if len(rows) and rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all():
        given = given.slice(rows[0], len(rows))
    else:
        given = given.take(rows)
    columns = dict(zip(names.values(), given.columns, strict=True))
    table = pa.table({"row": rows + block.first_row} | columns | results)
    for at, field in enumerate(given.schema, 1):
        if field.metadata:  # It names a type that Arrow does not know, such as pandas' period.
            table = table.set_column(at, field.with_name(table.field(at).name), table[at])
    return table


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
