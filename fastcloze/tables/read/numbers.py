"""Find the text columns that hold only numbers, and turn them into numeric ones."""

from collections import defaultdict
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
_CODE = r"^(0\d+|\d{19,})$"
_SAMPLED_CELLS = 1000

Tables = Callable[[], Iterable[pa.Table]]


def numeric_types(
    tables: Tables,
    schema: pa.Schema,
    kept: Iterable[str | None],
    keys: Collection[str | None],
    *,
    may_merge: bool,
) -> dict[str, pa.DataType]:
    """Return a type for each text column that holds only numbers, except for those `kept`.

    The `keys` get one only if it is an integer. Without `may_merge`, nor does a column in which two
    spellings are one number, as 1.1 and 1.10 are.
    """
    candidates = set(_text_columns(schema, kept))
    types: dict[str, pa.DataType] = {}
    unusual = defaultdict[str, list[pa.Array]](list)  # Cells that Arrow would spell in another way.
    for table in tables() if candidates else ():
        for name in sorted(candidates):
            is_text = len(_unmatched(_cells(table[name][:1]).drop_null(), _NUMBER))
            cells = _cells(table[name][: _SAMPLED_CELLS if is_text else None].unique())
            if len(_unmatched(filled := cells.drop_null(), _NUMBER)):
                candidates.remove(name)
                _blame_odd_cell(name, filled, had_numbers=name in types)
            elif name in keys and cells.null_count and not may_merge:  # NA names a group.
                candidates.remove(name)
            elif len(_unmatched(filled, _WHOLE)):
                types[name], values = pa.float64(), _values(filled)
                unusual[name].append(filled.filter(pc.not_equal(values.cast(filled.type), filled)))
            elif len(filled):
                types.setdefault(name, pa.int64())
        if not candidates:
            break
    fractional = {name for name in candidates if types.get(name) == pa.float64()}
    candidates -= fractional & set(keys)
    if not may_merge:
        candidates -= _with_two_spellings(tables, {n: unusual[n] for n in fractional & candidates})
    return {name: types[name] for name in schema.names if name in candidates and name in types}


def _with_two_spellings(tables: Tables, unusual: dict[str, list[pa.Array]]) -> set[str]:
    """Return the columns in which two different cells are one number.

    One of any such pair is `unusual`, so only those cells need to be in memory.
    """
    spellings = {name: pa.chunked_array(parts).unique() for name, parts in unusual.items()}
    values = {name: _values(cells) for name, cells in spellings.items() if len(cells)}
    merged = {name for name, each in values.items() if len(each.unique()) < len(each)}
    for table in tables() if values.keys() - merged else ():
        for name in values.keys() - merged:
            cells = _cells(table[name].unique()).drop_null()
            others = cells.filter(pc.invert(pc.is_in(cells, spellings[name])))
            if pc.any(pc.is_in(_values(others), values[name])).as_py():
                merged.add(name)
    for name in sorted(merged):
        _say_it_stays_text(
            name,
            "it spells one number in two ways, as 1.1 and 1.10 do. To make it numeric all the "
            f"same, add {Option('parse_numbers', True)}",
        )
    return merged


def _values(cells: pa.Array) -> pa.Array:
    return pc.add(cells.cast(pa.float64()), 0.0)  # This makes 0 of -0.


def _blame_odd_cell(name: str, cells: pa.Array, *, had_numbers: bool) -> None:
    """Say why a column of mostly numbers stays text. A code such as 007 needs no reason."""
    sample = cells[:_SAMPLED_CELLS]
    unlike = _unmatched(sample, _LIKE_NUMBER)
    if had_numbers or len(sample) - len(unlike) >= max(len(_unmatched(unlike, _LIKE_MISSING)), 1):
        for odd in _unmatched(_unmatched(cells, _NUMBER), _CODE)[:1].to_pylist():
            _say_it_stays_text(
                name,
                f"its cell {odd[:40]!r} is not a plain number. To make it numeric, write numbers "
                "as in -1234.5, and missing ones as NA",
            )


def _say_it_stays_text(name: str, cause: str) -> None:
    """R's `lm` fits a coefficient for each distinct value of such a column, without a word."""
    log.warning(f"The column {name!r} stays text, because {cause}.", extra={"label": "Note"})


def converted(table: pa.Table, types: dict[str, pa.DataType]) -> pa.Table:
    """Cast columns from text to numbers."""
    for name, kind in types.items():
        cells = _cells(table[name])
        table = table.set_column(table.column_names.index(name), name, cells.cast(kind))
    return table


def _text_columns(schema: pa.Schema, kept: Iterable[str | None]) -> list[str]:
    kinds, left_out = (pa.string(), pa.large_string()), set(kept)
    return [field.name for field in schema if field.type in kinds and field.name not in left_out]


def _unmatched(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return cells.filter(pc.invert(pc.match_substring_regex(cells, pattern)))


def _cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    cells = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.is_in(cells, pa.array(_MISSING, cells.type)), None, cells)
