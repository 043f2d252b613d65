"""Tables in memory as Arrow, and the plain types that the engine keeps columns in."""

from collections.abc import Callable, Sized
from contextlib import suppress
from typing import Any

import pyarrow as pa

from fastcloze.errors import FastclozeError, first_line, log
from fastcloze.tables.read.columns import distinct_names, fold

Data = Any  # A path, several paths, a polars, pandas or Arrow table, or a dict of columns.


def _column(name: str, values: Any) -> pa.Array:
    """Convert one column. NaN becomes null, and a type that Arrow lacks (pd.cut's) becomes text."""
    if isinstance(values, str):
        raise TypeError(f"{name!r} must be a list of values")
    if (array := typed_array(values)) is not None:
        return array
    log.warning(f"The column {name!r} has no one plain type, so it is kept as text.")
    return text_array(values)


def to_arrow(data: Data, column: Callable[[str, Any], pa.Array] = _column) -> pa.Table:
    """Convert a table. `column` converts each column of a pandas frame or of a dict."""
    library = type(data).__module__.partition(".")[0]
    try:
        if library == "polars":
            return data.lazy().collect().to_arrow()
        if library == "pandas":
            return _from_pandas(data, column)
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


def _from_pandas(frame: Any, column: Callable[[str, Any], pa.Array]) -> pa.Table:
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    names = [str(name) for name in frame.columns]
    return pa.table([column(str(name), values) for name, values in frame.items()], names=names)


def typed_array(values: Any) -> pa.Array | None:
    """Return None if no Arrow type holds all the values, as with mixed types or huge integers."""
    with suppress(pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        array = pa.array(values, from_pandas=True)
        if "pandas." not in str(array.type) or is_pandas_type(array.type):
            return array
    return None


def is_pandas_type(kind: pa.DataType) -> bool:
    return str(getattr(kind, "extension_name", "")).startswith("pandas.")


def text_array(values: Any) -> pa.Array:
    return pa.array([None if is_missing(value) else str(value) for value in values], pa.string())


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
