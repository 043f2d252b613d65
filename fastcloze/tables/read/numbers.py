"""Find the text columns that hold only numbers, and turn them into numeric ones on request."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.errors import Option, log

_MISSING = ["", "NA"]
# A leading zero or plus marks a code, and a whole number of over 18 digits would lose some of them.
_WHOLE = r"^(0|-?[1-9]\d{0,17})$"
_NUMBER = r"^-?((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)([eE](-\d{1,3}|\+?\d\d?))?$"
# What people take for a number, such as 300,5 or +1 or 12%, and for a missing one, such as #N/A.
_LIKE_NUMBER = r"^[-+\x{2212}<>\p{Sc}]?[.,]?\d[\d.,'\p{Zs}]*([eE][-+]?\d+)?[%\p{Sc}]?$"
_LIKE_MISSING = r"(?i)^(#.*|<?n[./]?a\.?>?|nan|null|none|missing|[-+]?inf(inity)?|[\p{Pd}.?]+)$"

Tables = Callable[[], Iterable[pa.Table]]


def numeric_types(
    tables: Tables, schema: pa.Schema, kept: Iterable[str | None], keys: Collection[str | None]
) -> dict[str, pa.DataType]:
    """Return a type for each text column that holds only numbers, except for those `kept`.

    The `keys` get one only if it is an integer.
    """
    candidates = set(_text_columns(schema, kept))
    types: dict[str, pa.DataType] = {}
    for table in tables() if candidates else ():
        for name in list(candidates):
            cells = _cells(table[name]).drop_null()
            if _unmatched(cells[:1], _NUMBER) or _unmatched(cells := cells.unique(), _NUMBER):
                candidates.remove(name)
            elif len(cells) and types.get(name) != pa.float64():
                types[name] = pa.float64() if _unmatched(cells, _WHOLE) else pa.int64()
        if not candidates:
            break
    candidates -= {name for name in keys if name in types and types[name] != pa.int64()}
    return {name: types[name] for name in schema.names if name in candidates and name in types}


def converted(table: pa.Table, types: dict[str, pa.DataType]) -> pa.Table:
    """Cast columns from text to numbers."""
    for name, kind in types.items():
        cells = _cells(table[name])
        table = table.set_column(table.column_names.index(name), name, cells.cast(kind))
    return table


def say_they_stay_text(names: list[str]) -> None:
    """R's `lm` fits a coefficient for each distinct value of such a column, without a word."""
    if names:
        listed = ", ".join(map(repr, names[:5]))
        if len(names) > 5:
            listed += f" and {len(names) - 5} more"
        log.warning(
            f"Some of your columns hold numbers, but are written as text: {listed}. R would model "
            f"them as categories. Add {Option('parse_numbers', True)} to make them numeric.",
            extra={"label": "Note"},
        )


def say_why_they_stay_text(tables: Tables, schema: pa.Schema, kept: Iterable[str | None]) -> None:
    """Name each text column of mostly numbers that is not `kept`, and the cell to blame."""
    names = _text_columns(schema, kept)
    numbers, others = Counter[str](), Counter[str]()
    odd_cells: dict[str, str] = {}
    fractions: dict[str, str] = {}  # A key that has no odd cell is text because of such a one.
    for table in tables() if names else ():
        for name in names:
            cells = _cells(table[name]).drop_null()
            unlike = _unmatched(cells, _LIKE_NUMBER)
            numbers[name] += len(cells) - len(unlike)
            others[name] += len(_unmatched(unlike, _LIKE_MISSING))
            for examples, pattern in (odd_cells, _NUMBER), (fractions, _WHOLE):
                if name not in examples and len(unmatched := _unmatched(cells, pattern)):
                    examples[name] = unmatched[0].as_py()
    for name in names:
        if numbers[name] >= max(others[name], 1):
            if name in odd_cells:
                cause = (
                    f"its cell {odd_cells[name][:40]!r} is not a plain number. To make it numeric, "
                    "write numbers as in -1234.5, and missing ones as NA"
                )
            else:
                cause = f"it groups the rows, and its cell {fractions[name]!r} is not an integer"
            log.warning(
                f"The column {name!r} stays text, because {cause}.", extra={"label": "Note"}
            )


def _text_columns(schema: pa.Schema, kept: Iterable[str | None]) -> list[str]:
    kinds, left_out = (pa.string(), pa.large_string()), set(kept)
    return [field.name for field in schema if field.type in kinds and field.name not in left_out]


def _unmatched(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return cells.filter(pc.invert(pc.match_substring_regex(cells, pattern)))


def _cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    cells = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.is_in(cells, pa.array(_MISSING, cells.type)), None, cells)
