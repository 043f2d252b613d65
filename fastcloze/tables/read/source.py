"""A run's input, as one stream of rows with a fingerprint, which is read in blocks."""

import json
import os
from collections.abc import Callable, Container, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import pyarrow as pa
import xxhash

from fastcloze.errors import FastclozeError
from fastcloze.files import checksum, stamp, text_checksum
from fastcloze.options import USUAL_LIMITS, SizeLimits
from fastcloze.paths import AnyPath, S3Path, as_path
from fastcloze.tables.read import numbers
from fastcloze.tables.read.columns import WantedColumn, find_column, require_columns
from fastcloze.tables.read.formats import open_file, reading
from fastcloze.tables.read.in_memory import Data, to_arrow
from fastcloze.tables.read.input_file import (
    Implied,
    InputFile,
    Keys,
    ParquetRows,
    check_in_each_file,
    common_schema,
    implied_columns,
)
from fastcloze.tables.read.listing import list_files, partition_keys
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.schemas import (
    conform,
    decoded_bytes,
    plain_schema,
    without_unused_categories,
)


@dataclass(frozen=True)
class Source:
    """All the rows of a run. Each call of `tables` reads them from the start."""

    schema: pa.Schema
    n_rows: int
    tables: Callable[[], Iterator[pa.Table]]
    identify: Callable[[], str]  # Computes the fingerprint, which reads the whole input.
    paths: Sequence[AnyPath] = ()
    parquet: ParquetRows | None = None  # Set when workers can read their own rows from the files.
    given: Sequence[AnyPath] = ()  # The files, folders and patterns that gave `paths`.
    # A hash of the columns that the files only imply, such as partition keys, if there are any.
    columns_fingerprint: str | None = None
    is_untyped: bool = False  # Its files have no types, so a column of text may be one of numbers.
    made_numeric: Sequence[str] = ()  # The columns that became numbers by default.

    @cached_property
    def fingerprint(self) -> str:
        return self.identify()

    def no_rows(self) -> pa.Table:
        """pyarrow 18's `Schema.empty_table` fails on a categorical inside a list or a struct."""
        return pa.table([pa.nulls(0, field.type) for field in self.schema], schema=self.schema)

    def read_all(self) -> pa.Table:
        return pa.concat_tables([self.no_rows(), *self.tables()])


def open_source(
    data: Data,
    columns: Sequence[WantedColumn] = (),
    options: ReadOptions | None = None,
    keys: Sequence[str] = (),
) -> Source:
    """Open an input that must have `columns`. Rows will also be grouped by the columns `keys`."""
    options = options or ReadOptions()
    wanted = _distinct([column for column in columns if column.kind != "optional"])
    if isinstance(data, Source):
        require_columns("The table", data.schema.names, wanted)
        return data
    if isinstance(data, str | os.PathLike | S3Path):
        data = [data]
    if isinstance(data, list | tuple) and data and isinstance(data[0], str | os.PathLike | S3Path):
        source = _from_files([as_path(path) for path in data], wanted, options)
    else:
        source = _from_memory(data)
        require_columns("The table", source.schema.names, wanted)
    is_asked = options.parse_numbers is True
    if not (is_asked or (options.parse_numbers is None and source.is_untyped)):
        return source
    # What a task reads as text stays as it is spelled. So does a key of --by that is not whole,
    # since 1.1 and 1.10 would become one key.
    texts = [find_column(source.schema.names, c.name) for c in columns if c.kind != "key"]
    by = [*keys, *(column.name for column in wanted if column.kind == "key")]
    groups = [find_column(source.schema.names, name) for name in by]
    types = numbers.numeric_types(source.tables, source.schema, texts, groups, may_merge=is_asked)
    return _with_numbers(source, types, is_asked) if types else source


def _distinct(columns: Sequence[WantedColumn]) -> list[WantedColumn]:
    """List each column once. One that is wanted as text and as another kind is text."""
    by_name: dict[str, WantedColumn] = {}
    for column in columns:
        if column.kind == "text" or column.name not in by_name:
            by_name[column.name] = column
    return list(by_name.values())


def _with_numbers(source: Source, types: dict[str, pa.DataType], is_asked: bool) -> Source:
    """By default the fingerprint stays, since stored studies know their input by it."""
    numeric = replace(
        source,
        schema=numbers.converted(source.no_rows(), types).schema,
        tables=lambda: (numbers.converted(table, types) for table in source.tables()),
        parquet=None,
    )
    if not is_asked:
        return replace(numeric, made_numeric=[*types])
    return replace(
        numeric, identify=lambda: text_checksum(source.fingerprint, "with numbers", *types)
    )


def _from_memory(data: Data) -> Source:
    given = to_arrow(data)
    implied = implied_columns(given.schema, len(given), {})
    table = implied.add_to(given, 0)
    table = conform(table, plain_schema(table.schema))

    def identify() -> str:
        schema = pa.schema(field.remove_metadata() for field in plain_schema(given.schema))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, schema) as writer:
            writer.write_table(conform(given, schema).combine_chunks())
        return xxhash.xxh3_128_hexdigest(sink.getvalue())

    columns = _columns_fingerprint(table.schema, [implied])
    return Source(
        table.schema, len(table), lambda: iter([table]), identify, columns_fingerprint=columns
    )


def _from_files(given: list[AnyPath], wanted: list[WantedColumn], options: ReadOptions) -> Source:
    with reading(given[0]):
        paths = list_files(given)
    is_one_file = len(paths) == 1 and paths == given  # Its folder's name may mean anything.
    partitions: list[Keys] = [{}] if is_one_file else partition_keys(paths)
    files: list[InputFile] = []
    for path, keys in zip(paths, partitions, strict=True):
        with reading(path):
            before, reader = stamp(path), open_file(path, options, wanted)
        implied = implied_columns(reader.schema, reader.n_rows, keys)
        files.append(InputFile(path, before, reader, implied))
        if not reader.batches_in_schema:
            require_columns(str(path), files[-1].schema.names, wanted)
    schema = common_schema(files)
    require_columns(str(paths[0]), schema.names, wanted)
    for column in wanted:
        check_in_each_file(files, schema, column.name)
    if not (n_rows := sum(file.reader.n_rows for file in files)):
        raise FastclozeError(f"{paths[0]} has a header but no rows.", "Check the file.")

    @cache
    def identify() -> str:
        readings = [file.reader.reading for file in files]
        scored_keys = [
            f"{name}={value}"
            for file in files
            for name, value in file.implied.keys.items()
            if find_column([column.name for column in wanted], name)
        ]
        return text_checksum(*map(checksum, paths), *readings, *scored_keys)

    def tables() -> Iterator[pa.Table]:
        return (table for file in files for table in file.tables(schema))

    rows = [(f.path.resolve(), f.stamp, f.reader.n_rows, f.implied) for f in files]
    parquet = ParquetRows(rows, schema) if all(f.reader.is_parquet for f in files) else None
    columns = _columns_fingerprint(schema, [file.implied for file in files])
    is_untyped = all(file.reader.is_untyped for file in files)
    return Source(schema, n_rows, tables, identify, paths, parquet, given, columns, is_untyped)


def _columns_fingerprint(schema: pa.Schema, implied: Sequence[Implied]) -> str | None:
    if not any(each.keys or each.ranges for each in implied):
        return None
    keys = [{name: value.as_py() for name, value in each.keys.items()} for each in implied]
    return text_checksum(json.dumps([schema.names, keys, [each.ranges for each in implied]]))


@dataclass(frozen=True)
class Block:
    """Consecutive input rows of one shard."""

    first_row: int
    table: pa.Table
    ends_shard: bool


def blocks(
    source: Source,
    shard_rows: int,
    finished: Container[int] = (),
    *,
    first_row: int = 0,
    limits: SizeLimits = USUAL_LIMITS,
) -> Generator[Block, None, None]:
    """Yield the source's rows in blocks, leaving out the shards whose numbers are in `finished`.

    A worker's source starts in the middle of the input, and `first_row` says at which row.
    """
    if not source.n_rows:
        yield Block(0, source.no_rows(), True)
    held: list[pa.Table] = []
    row, held_bytes = first_row, 0
    for table in source.tables():
        row_bytes = decoded_bytes(table) // max(len(table), 1) + 1
        while len(table):
            shard = row // shard_rows
            shard_end = min((shard + 1) * shard_rows, source.n_rows)
            n_fitting = (limits.block_bytes - held_bytes) // row_bytes + 1
            count = min(len(table), shard_end - row, n_fitting)
            if count <= 0:
                raise FastclozeError("The input has more rows than it had.", "Run it again.")
            taken, table, row = table.slice(0, count), table.slice(count), row + count
            if shard in finished:
                continue
            held.append(without_unused_categories(taken))
            held_bytes += count * row_bytes
            if row == shard_end or held_bytes >= limits.block_bytes:
                whole = pa.concat_tables(held)
                yield Block(row - len(whole), whole, row == shard_end)
                held, held_bytes = [], 0
