"""Read parquet files, whole or as the range of rows that a worker needs for its shard."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fastcloze.paths import AnyPath, for_arrow
from fastcloze.tables.read.columns import WantedColumn
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.reader import BATCH_BYTES, BATCH_ROWS, Reader
from fastcloze.tables.read.schemas import has_lengths

_WORST_BATCH_BYTES = 4 * BATCH_BYTES  # If every row of a batch repeated the longest values.
_UNKNOWN_VALUE_BYTES = 64 << 10


def read_parquet(path: AnyPath, options: ReadOptions, wanted: Sequence[WantedColumn]) -> Reader:
    with open_parquet(path) as file:
        schema, n_rows = file.schema_arrow, file.metadata.num_rows
    return Reader(schema, n_rows, lambda: parquet_batches(path, 0, n_rows), is_parquet=True)


def open_parquet(path: AnyPath, **options: Any) -> pq.ParquetFile:
    name, file_system = for_arrow(path)
    return pq.ParquetFile(
        name, filesystem=file_system, pre_buffer=False, buffer_size=1 << 20, **options
    )


def parquet_batches(path: AnyPath, first: int, end: int) -> Iterator[pa.RecordBatch]:
    """Yield the rows from `first` up to `end`, without reading the row groups outside them."""
    with open_parquet(path) as file, _open_undecoded(path, file) as undecoded:
        row = 0
        for group in range(file.num_row_groups):
            stated = file.metadata.row_group(group)
            at, row = row, row + stated.num_rows
            if row <= first or at >= end:
                continue
            size = _batch_rows(undecoded, group)
            for batch in file.iter_batches(size, row_groups=[group], use_threads=False):
                if at + len(batch) > first:
                    yield batch[max(first - at, 0) : end - at]
                if (at := at + len(batch)) >= end:
                    break


def _open_undecoded(path: AnyPath, file: pq.ParquetFile) -> pq.ParquetFile:
    """Open the file again, so that it gives each column of text with its dictionary."""
    every_column = list(range(file.metadata.num_columns))
    return open_parquet(path, metadata=file.metadata, read_dictionary=every_column)


def _batch_rows(undecoded: pq.ParquetFile, group: int) -> int:
    """How many rows of a row group to decode at once.

    The size that the file states is that of the encoded values, where a document that stands in
    every row counts only once.
    """
    stated = undecoded.metadata.row_group(group)
    worst_bytes = 0
    for column in map(stated.column, range(stated.num_columns)):
        if "DELTA_BYTE_ARRAY" in column.encodings:  # Each value may repeat the one before it.
            value_bytes = _UNKNOWN_VALUE_BYTES
        elif column.physical_type == "BYTE_ARRAY" and column.has_dictionary_page:
            first_rows = undecoded.iter_batches(
                1, [group], [column.path_in_schema], use_threads=False
            )
            value_bytes = sum(
                max(map(_longest_value, row.columns), default=0) for row in islice(first_rows, 1)
            )
        else:
            value_bytes = 8
        worst_bytes += column.num_values * value_bytes
    by_average = BATCH_BYTES * stated.num_rows // max(stated.total_byte_size, 1)
    by_worst = _WORST_BATCH_BYTES * stated.num_rows // max(worst_bytes, 1)
    return int(max(min(by_average, by_worst, BATCH_ROWS), 1))


def _longest_value(array: pa.Array) -> int:
    """Return the length of the longest text in an array's dictionary, at any depth."""
    if pa.types.is_struct(array.type):
        return max(map(_longest_value, array.flatten()), default=0)
    for inner in "dictionary", "values", "storage":
        if hasattr(array, inner):
            return _longest_value(getattr(array, inner))
    return (pc.max(pc.binary_length(array)).as_py() or 0) if has_lengths(array.type) else 8
