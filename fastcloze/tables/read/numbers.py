"""Find the text columns that hold only numbers, and turn them into numeric ones on request."""

from collections.abc import Callable, Collection, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.errors import log, option

_MISSING = ["", "NA"]
# A leading zero or plus marks a code, and a whole number of over 18 digits would lose some of them.
_WHOLE = r"^(0|-?[1-9]\d{0,17})$"
_NUMBER = r"^-?((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)([eE](-\d{1,3}|\+?\d\d?))?$"

Tables = Callable[[], Iterable[pa.Table]]


def numeric_types(
    tables: Tables, schema: pa.Schema, kept: Iterable[str | None], keys: Collection[str | None]
) -> dict[str, pa.DataType]:
    """Give a type for each text column that holds only numbers, except for those `kept`.

    The `keys` get one only if it is an integer.
    """
    is_text = (pa.string(), pa.large_string()).__contains__
    candidates = {field.name for field in schema if is_text(field.type)} - set(kept)
    types: dict[str, pa.DataType] = {}
    for table in tables() if candidates else ():
        for name in list(candidates):
            cells = _cells(table[name]).drop_null()
            if not (
                _all_match(cells[:1], _NUMBER) and _all_match(cells := cells.unique(), _NUMBER)
            ):
                candidates.remove(name)
            elif len(cells) and types.get(name) != pa.float64():
                types[name] = pa.int64() if _all_match(cells, _WHOLE) else pa.float64()
        if not candidates:
            break
    candidates -= {name for name in keys if name in types and types[name] != pa.int64()}
    return {name: types[name] for name in schema.names if name in candidates and name in types}


def converted(table: pa.Table, types: dict[str, pa.DataType]) -> pa.Table:
    """Cast columns from text to numbers, or back."""
    for name, kind in types.items():
        cells = table[name] if kind == pa.string() else _cells(table[name])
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
            f"them as categories. Add {option('parse_numbers', True)} to make them numeric.",
            extra={"label": "Note"},
        )


def _cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    cells = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.is_in(cells, pa.array(_MISSING, cells.type)), None, cells)


def _all_match(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, pattern), min_count=0).as_py())
