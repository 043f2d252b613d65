"""Find the columns that a command needs, whatever their case and stray spaces."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from fastcloze.engine.encode.ragged import Strings
from fastcloze.errors import FastclozeError


def fold(name: str) -> str:
    return name.strip().casefold()


def find_column(names: Sequence[str], wanted: str) -> str | None:
    matches = [name for name in names if name == wanted]
    matches = matches or [name for name in names if fold(name) == fold(wanted)]
    if len(matches) > 1:
        listed = " and ".join(map(repr, matches))
        raise FastclozeError(f"The columns {listed} could each be {wanted!r}. Rename one.")
    return matches[0] if matches else None


def require_columns(where: str, names: Sequence[str], wanted: Mapping[str, str]) -> None:
    """`wanted` maps each column to the option that names it, or to "" if there is none."""
    for column, option in wanted.items():
        if find_column(names, column) is None:
            found = ", ".join(repr(name[:40]) for name in names[:30])
            cure = f"Name the right one with {option}" if option else "Add or rename a column"
            raise FastclozeError(f"{where} has no column {column!r}. It has: {found}. {cure}.")


def text_column(table: pa.Table, wanted: str) -> Strings:
    column = table[find_column(table.column_names, wanted)]
    try:
        return Strings.from_arrow(column)
    except pa.ArrowException as error:
        raise FastclozeError(
            f"The column {wanted!r} holds {column.type}, not text. Convert it, or name another."
        ) from error


def distinct_names(names: Sequence[str]) -> list[str]:
    """Name unnamed columns, such as R's row names, and number repeated ones."""
    result: list[str] = []
    for place, given in enumerate(names, 1):
        name = given if given.strip() else f"column_{place}"
        while name in result or (name != given and name in names):
            name = f"{name}_{place}"
        result.append(name)
    return result
