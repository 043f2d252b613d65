"""Find the columns that a command needs, whatever their case and stray spaces."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.errors import FastclozeError, Option
from fastcloze.ragged import Strings

MAX_CELL_BYTES = 16_000_000
_NO_VALUE = ["", "na", "n/a", "nan", "null"]
_NUMBER = r"^[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,2})?$"  # With a decimal point or comma.
_GROUPED = r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"  # As in 1,040 or 12,000.5.
# What a cell shows of the way that its column writes numbers. The first pattern that fits counts.
_NUMERALS = {
    "either": r"^[+-]?[1-9]\d{0,2},\d{3}$",
    "point or thousands": r"^[+-]?[1-9]\d{0,2}\.\d{3}$",
    "point": _GROUPED + r"|^[+-]?\d*\.\d+([eE].*)?$",
    "decimal": r"^[+-]?\d*,\d+([eE].*)?$",
}

Kind = Literal["text", "list", "key", "optional"]
Comma = Literal["decimal", "thousands"]


@dataclass(frozen=True)
class WantedColumn:
    """A column that a command reads.

    A `list` may hold lists, a `key` groups rows, and an `optional` one is text if it is there.
    """

    name: str
    option: Option | None = None  # The option that names it.
    kind: Kind = "text"


def fold(name: str) -> str:
    """Return the form in which names are compared, so that " Context" matches "context"."""
    return name.strip().casefold()


def find_column(names: Sequence[str], wanted: str) -> str | None:
    matches = [name for name in names if name == wanted]
    matches = matches or [name for name in names if fold(name) == fold(wanted)]
    if len(matches) > 1:
        listed = " and ".join(map(repr, matches))
        raise FastclozeError(f"The columns {listed} could each be {wanted!r}.", "Rename one.")
    return matches[0] if matches else None


def column_of(table: pa.Table, wanted: str) -> pa.ChunkedArray:
    return table[find_column(table.column_names, wanted)]


def require_columns(where: str, names: Sequence[str], wanted: Iterable[WantedColumn]) -> None:
    for column in wanted:
        if find_column(names, column.name) is None:
            hint = "Add or rename a column"
            if column.option:
                hint = f"Name the right one with {column.option}"
            raise FastclozeError(no_such_column(where, names, column.name), f"{hint}.")


def no_such_column(where: object, names: Sequence[str], wanted: str) -> str:
    listed = ", ".join(repr(name[:40]) for name in names[:30])
    return f"{where} has no column {wanted!r}. It has: {listed}."


def is_text(kind: pa.DataType) -> bool:
    """Whole numbers will do for text, but other types have lost their spelling."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_integer(kind)) or "string" in str(kind).partition("<")[0]


def text_column(table: pa.Table, wanted: str) -> Strings:
    column = column_of(table, wanted)
    if not is_text(column.type) and column.null_count < len(column):
        raise FastclozeError(
            f"The column {wanted!r} holds {column.type}, not text.", "Convert it, or name another."
        )
    strings = Strings.from_arrow(column if is_text(column.type) else pa.nulls(len(column)))
    if (largest := np.diff(strings.offsets).max(initial=0)) > MAX_CELL_BYTES:
        raise FastclozeError(
            f"A cell of the column {wanted!r} has {largest:,} bytes, over the limit of "
            f"{MAX_CELL_BYTES:,}.",
            "Split the text into more rows.",
        )
    try:
        if strings.data.max(initial=0) >= 0x80:
            strings.to_arrow().validate(full=True)
    except pa.ArrowInvalid as error:
        raise FastclozeError(
            f"The column {wanted!r} holds bytes that are not UTF-8.",
            "Convert it, and save it again.",
        ) from error
    return strings


def list_column(table: pa.Table, wanted: str) -> list[list[str | None] | None]:
    """Take a column of lists. A text cell is split at |, or at white space if it has no |."""
    column = column_of(table, wanted)
    if "list" in str(column.type).partition("<")[0] and "string" in str(column.type):
        return list(column.to_pylist())
    cells = text_column(table, wanted).to_arrow().to_pylist()
    return [cell.split("|" if "|" in cell else None) for cell in cells]


def number_column(
    table: pa.Table, wanted: str, comma: Comma | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return a column's numbers (NaN where a cell has none), and which cells are filled in.

    `comma` says what a comma stands for. Without it, a cell such as 1,040 has no number.
    """
    column = column_of(table, wanted)
    if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        values = column.cast(pa.float64()).to_numpy()
        return values, ~np.isnan(values)
    cells = _numerals(table, wanted)
    is_filled = pc.invert(pc.is_in(pc.utf8_lower(cells), pa.array(_NO_VALUE, cells.type)))
    if comma != "decimal":
        is_grouped = pc.match_substring_regex(cells, _GROUPED)
        cells = pc.if_else(
            is_grouped, pc.replace_substring(cells, ",", "") if comma else None, cells
        )
    numbers = pc.if_else(pc.match_substring_regex(cells, _NUMBER), cells, None)
    values = pc.replace_substring(numbers, ",", ".").cast(pa.float64())
    return values.to_numpy(zero_copy_only=False), is_filled.to_numpy(zero_copy_only=False)


def meaning_of_comma(tables: Iterable[pa.Table], wanted: str) -> Comma:
    """Decide for a whole column whether a comma is a decimal mark, or separates thousands."""
    first: dict[str, str] = {}  # The first cell of each kind.
    for table in tables:
        kind = column_of(table, wanted).type
        if pa.types.is_floating(kind) or pa.types.is_decimal(kind) or pa.types.is_boolean(kind):
            break
        cells = _numerals(table, wanted)
        for name, pattern in _NUMERALS.items():
            is_alike = pc.match_substring_regex(cells, pattern)
            for cell in cells.filter(is_alike)[:1].to_pylist():
                first.setdefault(name, cell)
            cells = cells.filter(pc.invert(is_alike))
    if "decimal" in first and (pointed := first.get("point") or first.get("point or thousands")):
        raise FastclozeError(
            f"The column {wanted!r} writes numbers in two ways, as in {first['decimal']!r} and "
            f"{pointed!r}.",
            "Use one decimal mark, and no separator of thousands.",
        )
    if first.keys() - {"point or thousands"} == {"either"}:
        raise FastclozeError(
            f"The column {wanted!r} has {first['either']!r}, whose comma could be a decimal mark "
            "or could separate thousands.",
            "Write it with a point, or without the comma.",
        )
    return "decimal" if "decimal" in first else "thousands"


def _numerals(table: pa.Table, wanted: str) -> pa.Array:
    cells = pc.utf8_trim_whitespace(text_column(table, wanted).to_arrow())
    return pc.replace_substring(cells, "\u2212", "-")


def distinct_names(names: Sequence[str]) -> list[str]:
    """Name unnamed columns, such as R's row names, and number repeated ones."""
    result: dict[str, None] = {}
    given_names = set(names)
    for number, given in enumerate(names, 1):
        name = given if given.strip() else f"column_{number}"
        while name in result or (name != given and name in given_names):
            name = f"{name}_{number}"
        result[name] = None
    return list(result)
