"""How version 0.1 read its input, so that a run that it began is finished with the same columns.

It lost partition keys, a range index and extension types, and kept a sheet's empty columns.
"""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from fastcloze.files import text_checksum
from fastcloze.tables.read import in_memory
from fastcloze.tables.read.implied import Implied
from fastcloze.tables.read.schemas import InputFile, common_schema


def columns_fingerprint(
    schema: pa.Schema, implied: Sequence[Implied], *, is_retyped: bool
) -> str | None:
    """Hash an input's columns, or return None if version 0.1 read the same ones."""
    has_more = any(each.fields() for each in implied) or any(field.metadata for field in schema)
    if not (is_retyped or has_more):
        return None
    keys = [{name: value.as_py() for name, value in each.keys.items()} for each in implied]
    return text_checksum(json.dumps([schema.names, keys, [each.ranges for each in implied]]))


def retyped_table(table: pa.Table) -> bool:
    return any(map(in_memory.is_pandas_type, table.schema.types))


def retyped_files(files: Sequence[InputFile]) -> bool:
    return any(reader.first_release for _, reader, _ in files)


def read_table(data: in_memory.Data, table: pa.Table) -> tuple[pa.Table, pa.Schema]:
    """Convert `data`, which is `table` today, with pandas' periods and intervals as text."""
    if retyped_table(table):
        table = in_memory.to_arrow(data, _column)
    return table, _without_metadata(in_memory.plain_schema(table.schema))


def read_files(files: Sequence[InputFile]) -> tuple[list[InputFile], pa.Schema]:
    earlier = [(path, reader.first_release or reader, Implied()) for path, reader, _ in files]
    return earlier, _without_metadata(common_schema(earlier))


def _column(name: str, values: Any) -> pa.Array:
    array = in_memory.typed_array(values)
    is_text = array is None or in_memory.is_pandas_type(array.type)
    return in_memory.text_array(values) if is_text else array


def _without_metadata(schema: pa.Schema) -> pa.Schema:
    return pa.schema(field.remove_metadata() for field in schema)
