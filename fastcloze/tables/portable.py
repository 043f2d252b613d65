"""Put columns into forms that polars, R and CSV can hold.

pandas' periods need the most care. One is stored as a count since 1970, so the month 2020-01 would
otherwise appear as 600.
"""

import json
import re
from collections.abc import Iterable
from datetime import timedelta
from functools import partial

import numpy as np
import pyarrow as pa

from fastcloze.lazy import pl

_WEEK_ENDS = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"]
# pandas' names of frequencies, old and new, where NumPy's differ.
_UNITS = {"A": "Y", "H": "h", "T": "m", "min": "m", "S": "s", "L": "ms", "U": "us", "N": "ns"}
_SHARED = {b"fastcloze": b"text"}
_OFFSET = re.compile(r"([+-])(\d\d):?(\d\d)")


def period_frequency(field: pa.Field) -> str | None:
    """Arrow knows the type once pandas has registered it. Until then it is a note on the field."""
    if getattr(field.type, "extension_name", None) == "pandas.period":
        return str(field.type.freq)
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return str(json.loads(metadata[b"ARROW:extension:metadata"])["freq"])
    return None


def as_stored(schema: pa.Schema) -> pa.Schema:
    """Replace each extension type by the type that stores it. polars 1.30 panics on any of them."""
    return pa.schema((f.name, getattr(f.type, "storage_type", f.type)) for f in schema)


def has_extension_types(schema: pa.Schema) -> bool:
    return any(
        isinstance(field.type, pa.BaseExtensionType)
        or b"ARROW:extension:name" in (field.metadata or {})
        for field in schema
    )


def periods_as_text(table: pa.Table) -> pa.Table:
    """Other extension types, such as pandas' intervals, are given as they are stored."""
    for at, field in enumerate(table.schema):
        if frequency := period_frequency(field):
            table = table.set_column(at, field.name, _text(table.column(at), frequency))
    return table.cast(as_stored(table.schema)) if has_extension_types(table.schema) else table


def period_expressions(schema: pa.Schema) -> list["pl.Expr"]:
    """Do the same in a polars query on a file with this schema."""

    def as_text(frequency: str, counts: pl.Series) -> pl.Series:
        return pl.Series(counts.name, _text(pa.chunked_array([counts.to_arrow()]), frequency))

    return [
        pl.nth(at).map_batches(partial(as_text, frequency), pl.String, is_elementwise=True)
        for at, field in enumerate(schema)
        if (frequency := period_frequency(field))
    ]


def _text(counts: pa.ChunkedArray, frequency: str) -> pa.Array:
    coded = counts.cast(pa.int64()).combine_chunks().dictionary_encode()
    texts = [_period_text(count, frequency) for count in coded.dictionary.to_pylist()]
    return pa.array(texts, pa.string()).take(coded.indices)


def _period_text(count: int, frequency: str) -> str:
    unit, _, anchor = frequency.lstrip("0123456789").partition("-")
    if unit == "Q":
        return f"{1970 + count // 4}Q{count % 4 + 1}"
    if unit == "W":
        last_day = np.datetime64(7 * count + _WEEK_ENDS.index(anchor or "SUN") - 4, "D")
        return f"{last_day - np.timedelta64(6, 'D')}/{last_day}"
    if unit == "B":
        return str(np.busday_offset(np.datetime64("1970-01-01"), count))
    moment = np.array(count).astype(f"datetime64[{_UNITS.get(unit, unit)}]")
    return str(moment).replace("T", " ") + (":00" if unit in {"h", "H"} else "")


def without_null_vectors(table: pa.Table) -> pa.Table:
    """Turn each null in a column of fixed-size lists into a list of nulls.

    Parquet stores a null list without elements, and R's arrow and pyarrow 18 then refuse the whole
    file because that list has the wrong size. `scan` turns such a list back into a null.
    """
    for index, field in enumerate(table.schema):
        kind, column = field.type, table.column(index)
        if pa.types.is_fixed_size_list(kind) and column.null_count and kind.value_field.nullable:
            nulls = pa.scalar([None] * kind.list_size, kind)
            table = table.set_column(index, field, column.fill_null(nulls))
    return table


def for_polars(table: pa.Table) -> pa.Table:
    """Return a table for `pl.DataFrame`, in which each ordered category becomes an Enum."""
    table = with_portable_types(table)
    for index, field in enumerate(table.schema):
        if field.metadata == _SHARED:
            table = table.set_column(index, field.name, _as_views(table[index]))
        elif is_ordered_text(field.type):
            cells = pl.Series("cells", table[index].cast(field.type.value_type))
            coded = cells.cast(enum_of([table[index]])).to_frame().to_arrow()
            table = table.set_column(index, coded.field(0).with_name(field.name), coded[0])
    return table


def with_shared_texts(table: pa.Table) -> pa.Table:
    """Hold each distinct text of a column once. `for_polars` gives it as plain text again."""
    for index, field in enumerate(table.schema):
        if field.type in (pa.string(), pa.large_string()) and not field.metadata:
            coded = table[index].dictionary_encode()
            table = table.set_column(
                index, pa.field(field.name, coded.type, metadata=_SHARED), coded
            )
    return table


def _as_views(coded: pa.ChunkedArray) -> pa.Array:
    """A cell of polars is a view of its text, so a repeated one takes no more memory."""
    parts = [pl.Series(each.dictionary).gather(pl.Series(each.indices)) for each in coded.chunks]
    whole = pl.concat([pl.Series(dtype=pl.String), *parts], rechunk=True)
    return whole.to_arrow(compat_level=pl.CompatLevel.newest())


def is_ordered_text(kind: pa.DataType) -> bool:
    is_ordered = pa.types.is_dictionary(kind) and kind.ordered
    return is_ordered and kind.value_type in (pa.string(), pa.large_string())


def enum_of(columns: Iterable[pa.ChunkedArray]) -> "pl.Enum":
    """Return the Enum that has the categories of the parts of one column, in their order."""
    lists = (chunk.dictionary.drop_null() for column in columns for chunk in column.chunks)
    return pl.Enum(list(dict.fromkeys(name for names in lists for name in names.to_pylist())))


def with_portable_types(table: pa.Table) -> pa.Table:
    """Turn into text the columns that polars has no type for.

    Those are pandas' periods, decimals of 256 bits, and times whose zone is an offset (+05:30).
    """
    table = periods_as_text(table)
    for index, field in enumerate(table.schema):
        if re.search(r"decimal256\(|tz=[+-]", str(field.type)):
            table = table.set_column(index, field.name, _as_text(table.column(index)))
    return table


def _as_text(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    kind = column.type
    if pa.types.is_timestamp(kind) and (offset := _OFFSET.fullmatch(kind.tz)):
        sign, hours, minutes = offset.groups()
        shift = timedelta(hours=int(sign + hours), minutes=int(sign + minutes))
        local = pl.Series(column.cast(pa.timestamp(kind.unit))) + shift
        digits = {"us": 6, "ns": 9}.get(kind.unit, 3)  # As polars writes any other time in CSV.
        form = f"%Y-%m-%dT%H:%M:%S%.{digits}f{sign}{hours}{minutes}"
        return local.dt.to_string(form).to_arrow()
    if pa.types.is_decimal(kind):
        return column.cast(pa.string())
    return pa.array(map(as_json, column.to_pylist()), pa.string())


def as_json(cell: object) -> str | None:
    return None if cell is None else json.dumps(cell, ensure_ascii=False, default=str)
