"""The input of a run: files or a table in memory, as one stream of rows with a fingerprint."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import pyarrow as pa
import xxhash

from fastcloze.errors import FastclozeError, log
from fastcloze.files import checksum, text_checksum
from fastcloze.paths import AnyPath, S3Path, as_path
from fastcloze.tables.read import in_memory, numbers
from fastcloze.tables.read.columns import WantedColumn, distinct_names, find_column, require_columns
from fastcloze.tables.read.formats import open_file, reading
from fastcloze.tables.read.implied import Implied, Keys, implied_columns, partition_keys
from fastcloze.tables.read.in_memory import Data, conform
from fastcloze.tables.read.listing import list_files
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.parquet_rows import ParquetRows, Stamp, require_unchanged, stamp
from fastcloze.tables.read.reader import Batches, Reader
from fastcloze.tables.read.schemas import InputFile, common_schema, file_schema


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
    # The first release lost or retyped some columns, such as partition keys. Where it would have,
    # this is a hash of the columns, and the function reads the input as that release did.
    columns_fingerprint: str | None = None
    as_first_released: "Callable[[], Source] | None" = None
    # Call this before the columns go into parquet. It speaks once, if a text file held numbers.
    mention_numbers: Callable[[], None] = lambda: None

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
    """`columns` must be there.

    `keys` are further columns by which rows will be grouped.
    """
    wanted = {column.name: column.option for column in columns}
    if isinstance(data, str | os.PathLike | S3Path):
        data = [data]
    if isinstance(data, Source):
        source = data
    elif (
        isinstance(data, list | tuple) and data and isinstance(data[0], str | os.PathLike | S3Path)
    ):
        with reading(data[0]):
            paths = list_files(given := [as_path(path) for path in data])
        is_one_file = len(paths) == 1 and paths == given  # Its folder's name may mean anything.
        partitions: list[Keys] = [{}] if is_one_file else partition_keys(paths)
        source = _from_files(paths, partitions, given, wanted, options or ReadOptions())
    else:
        source = _from_memory(data)
    require_columns("The table", source.schema.names, wanted)
    if isinstance(data, Source):
        return source
    # What a task reads as text stays as it is spelled. So does a key of --by that is not whole,
    # since 1.1 and 1.10 would become one key.
    texts = [find_column(source.schema.names, c.name) for c in columns if c.kind != "key"]
    by = [*keys, *(column.name for column in columns if column.kind == "key")]
    groups = [find_column(source.schema.names, name) for name in by]
    find = partial(numbers.numeric_types, source.tables, source.schema, texts, groups)
    if options and options.parse_numbers:
        return _with_numbers(source, find())
    if source.paths and not source.parquet:
        return replace(source, mention_numbers=cache(lambda: numbers.say_they_stay_text([*find()])))
    return source


def _with_numbers(source: Source, types: dict[str, pa.DataType]) -> Source:
    if not types:
        return source
    return replace(
        source,
        schema=numbers.parsed(source.no_rows(), types).schema,
        tables=lambda: (numbers.parsed(table, types) for table in source.tables()),
        identify=lambda: text_checksum(source.fingerprint, "with numbers", *types),
        parquet=None,
        as_first_released=None,
    )


def _from_memory(data: Data) -> Source:
    given = in_memory.to_arrow(data)
    implied = implied_columns(given.schema, len(given), {})
    table = implied.add_to(given, 0)
    source = _from_table(table, in_memory.plain_schema(table.schema))

    def as_first_released() -> Source:
        earlier = in_memory.to_arrow(data, keeps_pandas_types=False) if is_retyped else given
        return _from_table(earlier, in_memory.without_notes(in_memory.plain_schema(earlier.schema)))

    is_retyped = any(map(in_memory.is_pandas_type, given.schema.types))
    marked = _marked_if_changed(source, [implied], as_first_released, is_changed=is_retyped)
    if marked is source:
        return source
    return replace(marked, identify=lambda: as_first_released().fingerprint)


def _marked_if_changed(
    source: Source, implied: list[Implied], earlier: Callable[[], Source], *, is_changed: bool
) -> Source:
    """Note where the first release read other columns, so that its runs can be finished alike."""
    has_more = any(each.fields() for each in implied) or any(f.metadata for f in source.schema)
    if not (is_changed or has_more):
        return source
    keys = [{name: value.as_py() for name, value in each.keys.items()} for each in implied]
    described = json.dumps([source.schema.names, keys, [each.ranges for each in implied]])
    return replace(source, columns_fingerprint=text_checksum(described), as_first_released=earlier)


def _from_table(table: pa.Table, schema: pa.Schema) -> Source:
    table = conform(table, schema)

    def identify() -> str:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table.combine_chunks())
        return xxhash.xxh3_128_hexdigest(sink.getvalue())

    return Source(table.schema, len(table), lambda: iter([table]), identify)


def _from_files(
    paths: list[AnyPath],
    keys: list[Keys],
    given: list[AnyPath],
    wanted: Mapping[str, str],
    options: ReadOptions,
) -> Source:
    stamps = list(map(stamp, paths))
    files: list[InputFile] = []
    for path, own_keys in zip(paths, keys, strict=True):
        with reading(path):
            reader = open_file(path, options, wanted)
        files.append((path, reader, implied_columns(reader.schema, reader.n_rows, own_keys)))
        if not reader.with_text_keys:
            require_columns(str(path), file_schema(*files[-1][1:]).names, wanted)
    schema = common_schema(files)
    require_columns(str(paths[0]), schema.names, wanted)
    for column in wanted:
        lacking = [
            path
            for path, reader, implied in files
            if not find_column(file_schema(reader, implied).names, column)
        ]
        if lacking:
            log.warning(
                f"{len(lacking):,} of the files, such as {lacking[0]}, have no key {column!r}. "
                "Their rows cannot be scored."
            )
    if not any(reader.n_rows for _, reader, _ in files):
        raise FastclozeError(f"{paths[0]} has a header but no rows. Check the file.")

    @cache
    def identify() -> str:
        readings = [reader.reading for _, reader, _ in files]
        scored_keys = [
            f"{name}={value}"
            for _, _, implied in files
            for name, value in implied.keys.items()
            if find_column(list(wanted), name)
        ]
        return text_checksum(*map(checksum, paths), *readings, *scored_keys)

    def as_first_released() -> Source:
        earlier = [(path, reader.first_release or reader, Implied()) for path, reader, _ in files]
        return _joined(
            earlier, in_memory.without_notes(common_schema(earlier)), stamps, identify, given
        )

    source = _joined(files, schema, stamps, identify, given)
    is_changed = any(r.first_release and r.first_release.schema != r.schema for _, r, _ in files)
    implied = [own for _, _, own in files]
    return _marked_if_changed(source, implied, as_first_released, is_changed=is_changed)


def _joined(
    files: list[InputFile],
    schema: pa.Schema,
    stamps: list[Stamp | None],
    identify: Callable[[], str],
    given: list[AnyPath],
) -> Source:
    def tables() -> Iterator[pa.Table]:
        for (path, reader, implied), before in zip(files, stamps, strict=True):
            with reading(path):
                row = 0
                for batch in _unchanged(_batches(reader, schema), path, before):
                    yield conform(implied.add_to(pa.table(batch), row), schema)
                    row += len(batch)

    places = [
        (path.resolve(), before, reader.n_rows, implied)
        for (path, reader, implied), before in zip(files, stamps, strict=True)
    ]
    paths, readers = [file[0] for file in files], [file[1] for file in files]
    parquet = ParquetRows(places, schema) if all(reader.is_parquet for reader in readers) else None
    n_rows = sum(reader.n_rows for reader in readers)
    return Source(schema, n_rows, tables, identify, paths, parquet, given)


def _batches(reader: Reader, schema: pa.Schema) -> Batches:
    """A JSON key that is text in the whole input keeps its spelling in every file."""
    if not reader.with_text_keys:
        return reader.batches()
    text_columns = {field.name for field in schema if field.type == pa.string()}
    keys = reader.schema.names
    names = in_memory.spelled_as(schema.names, distinct_names(keys))
    return reader.with_text_keys(
        [k for k, name in zip(keys, names, strict=True) if name in text_columns]
    )


def _unchanged(batches: Batches, path: AnyPath, before: Stamp | None) -> Batches:
    """Pass the batches on, and stop with an error as soon as the file changes."""
    while True:
        try:
            batch = next(batches, None)
        finally:  # If the file has changed, say so in place of the error that the change caused.
            require_unchanged(path, before)
        if batch is None:
            return
        yield batch
