"""Tables in memory as Arrow, and the plain types that the engine keeps columns in."""

from collections.abc import Sized
from contextlib import suppress
from typing import Any

import pyarrow as pa

from fastcloze.errors import FastclozeError, first_line, log
from fastcloze.tables.read.columns import distinct_names, fold

Data = Any  # A path, several paths, a polars, pandas or Arrow table, or a dict of columns.


def to_arrow(data: Data, *, keep_pandas_types: bool = True) -> pa.Table:
    """Convert a table. The first release did not keep pandas' periods and intervals."""

    def column(name: str, values: Any) -> pa.Array:
        """NaN becomes null. Mixed types, huge integers and pd.cut's bins become text."""
        if isinstance(values, str):
            raise TypeError(f"{name!r} must be a list of values")
        with suppress(pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
            kind = (array := pa.array(values, from_pandas=True)).type
            if "pandas." not in str(kind) or (keep_pandas_types and is_pandas_type(kind)):
                return array
        if keep_pandas_types:
            log.warning(f"The column {name!r} has no one plain type, so it is kept as text.")
        return pa.array([None if is_missing(v) else str(v) for v in values], pa.string())

    library = type(data).__module__.partition(".")[0]
    try:
        if library == "polars":
            return data.lazy().collect().to_arrow()
        if library == "pandas":
            has_index = any(name is not None for name in data.index.names)
            frame = data.reset_index(allow_duplicates=True) if has_index else data
            arrays = [column(str(name), values) for name, values in frame.items()]
            return pa.table(arrays, names=list(map(str, frame.columns)))
        if isinstance(data, list):
            keys = dict.fromkeys(key for row in data for key in row)
            data = {key: [row.get(key) for row in data] for key in keys}
        if isinstance(data, dict):
            return pa.table({key: column(key, values) for key, values in data.items()})
        return pa.table(data)
    except (pa.ArrowException, TypeError, ValueError, AttributeError) as error:
        raise FastclozeError(
            f"Cannot read this {type(data).__name__} as a table ({first_line(error)}). Give a "
            "path, or a polars, pandas or Arrow table whose columns each hold one type."
        ) from error


def is_pandas_type(kind: pa.DataType) -> bool:
    return str(getattr(kind, "extension_name", "")).startswith("pandas.")


def is_missing(value: object) -> bool:
    """Whether a value is None, NaN, NaT or pandas' NA."""
    if value is None or type(value).__name__ == "NAType":
        return True
    return not isinstance(value, Sized) and bool(value != value)


def plain_schema(schema: pa.Schema) -> pa.Schema:
    """Drop a schema's metadata and replace its view types.

    pandas would apply the metadata to our output, and few of Arrow's functions take view types.
    """
    return pa.schema(
        pa.field(name, _plain_type(field.type), metadata=_extension_metadata(field))
        for name, field in zip(distinct_names(schema.names), schema, strict=True)
    )


def _extension_metadata(field: pa.Field) -> dict[bytes, bytes] | None:
    """A type that Arrow does not know, such as pandas' period, is named in the field's metadata."""
    entries = (field.metadata or {}).items()
    kept = {key: value for key, value in entries if key.startswith(b"ARROW:extension:")}
    return None if isinstance(field.type, pa.BaseExtensionType) else kept or None


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), _plain_type(kind.value_type), kind.ordered)
    views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return views.get(kind, kind)


def spelled_as(model: list[str], names: list[str]) -> list[str]:
    """Respell `names` to match `model` where they differ only in case or stray spaces."""
    known, given = set(model), set(names)
    spelling = {fold(name): name for name in model if name not in given}
    return [name if name in known else spelling.pop(fold(name), name) for name in names]


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Give a table the schema's column names, order and types. Absent columns are null."""
    names = spelled_as(schema.names, distinct_names(table.column_names))
    given = dict(zip(names, table.columns, strict=True))
    columns = []
    for field in schema:
        column = given.get(field.name)
        if column is None or (column.type == pa.string() and column.null_count == len(column)):
            column = pa.nulls(len(table), field.type)
        columns.append(column.cast(field.type))
    return pa.Table.from_arrays(columns, schema=schema)
