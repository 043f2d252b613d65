"""Keep columns in plain types, under one schema, and with no more categories than they need."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.ragged import split_by_cost
from fastcloze.tables.read.columns import distinct_names, fold

# A list of categories up to this size is kept whole, so that a factor keeps its unused levels.
_SMALL_BYTES = 16 << 10


def without_unused_categories(table: pa.Table) -> pa.Table:
    """Cut long lists of categories down to those in use. An ordered list is needed whole.

    Every slice of such a column carries all of its categories. Where there are about as many as
    rows, each block and each row group would cost as much as the whole input.
    """
    for at, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type) and not field.type.ordered:
            chunks = list(map(_trimmed, table.column(at).chunks))
            table = table.set_column(at, field, pa.chunked_array(chunks, field.type))
    return table


def _trimmed(chunk: pa.DictionaryArray) -> pa.DictionaryArray:
    if chunk.dictionary.nbytes <= _SMALL_BYTES:
        return chunk
    used = pc.unique(chunk.indices).drop_null().sort()
    indices = pc.index_in(chunk.indices, used).cast(chunk.type.index_type)
    return pa.DictionaryArray.from_arrays(indices, chunk.dictionary.take(used))


def decoded_bytes(table: pa.Table) -> int:
    """Return the table's size as if each categorical cell held a copy of its text."""
    return sum(_decoded_bytes(chunk) for column in table.columns for chunk in column.chunks)


def _decoded_bytes(chunk: pa.Array) -> int:
    if not pa.types.is_dictionary(chunk.type):
        return int(chunk.nbytes)
    if not has_lengths(chunk.dictionary.type):
        return 8 * len(chunk)
    lengths = pc.binary_length(chunk.dictionary).take(chunk.indices)
    return int(chunk.indices.nbytes + pc.sum(lengths, min_count=0).as_py())


def bytes_by_row(table: pa.Table) -> np.ndarray:
    """Return the size of each row, as if each categorical cell held a copy of its text."""
    sizes = np.zeros(len(table), np.int64)
    for column in table.columns if len(table) else ():
        sizes += np.concatenate([_bytes_by_cell(chunk) for chunk in column.chunks])
    return sizes


def in_parts(table: pa.Table, max_bytes: int) -> Iterator[pa.Table]:
    """Yield at least one run of rows. Each takes at most `max_bytes`, unless it is one row."""
    return (table[some] for some in split_by_cost(bytes_by_row(table), max_bytes))


def _bytes_by_cell(cells: pa.Array) -> np.ndarray:
    kind = cells.type
    if isinstance(cells, pa.ExtensionArray):
        return _bytes_by_cell(cells.storage)
    if pa.types.is_struct(kind):
        return sum(map(_bytes_by_cell, cells.flatten()), np.ones(len(cells), np.int64))
    if pa.types.is_map(kind):
        return _bytes_by_cell(cells.cast(pa.list_(kind.field(0))))
    if pa.types.is_nested(kind) and "list" in str(kind).partition("<")[0]:
        ends = np.cumsum(pc.list_value_length(cells).fill_null(0).to_numpy())
        return 8 + np.diff(
            np.append(0, _bytes_by_cell(cells.flatten())).cumsum()[np.append(0, ends)]
        )
    if has_lengths(kind):
        lengths = pc.binary_length(cells)
    elif pa.types.is_dictionary(kind) and has_lengths(kind.value_type):
        lengths = pc.binary_length(cells.dictionary).take(cells.indices)
    else:
        return np.full(len(cells), cells.nbytes // max(len(cells), 1) + 1)
    return 8 + lengths.fill_null(0).to_numpy().astype(np.int64)


def has_lengths(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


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
    """Return the table with the schema's column names, order and types. Absent ones are null."""
    names = spelled_as(schema.names, distinct_names(table.column_names))
    given = dict(zip(names, table.columns, strict=True))
    columns = []
    for field in schema:
        column = given.get(field.name)
        if column is None or (column.type == pa.string() and column.null_count == len(column)):
            column = pa.nulls(len(table), field.type)
        columns.append(column.cast(field.type))
    return pa.Table.from_arrays(columns, schema=schema)
