"""The input of a run: files or a table in memory, as one stream of rows with a fingerprint."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import pyarrow as pa
import xxhash

from fastcloze.errors import FastclozeError, log
from fastcloze.files import checksum, text_checksum
from fastcloze.paths import AnyPath, S3Path, as_path
from fastcloze.tables.read import first_release, in_memory, numbers
from fastcloze.tables.read.columns import (
    WantedColumn,
    distinct_names,
    find_column,
    fold,
    require_columns,
)
from fastcloze.tables.read.formats import open_file, reading
from fastcloze.tables.read.implied import Keys, implied_columns, partition_keys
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
    # JSON keys for --by that are integers here, and were text in the first three releases.
    integer_keys: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.integer_keys:  # Bound here, so that it keeps the columns that a task has added.
            object.__setattr__(self, "as_first_released", self._with_keys_as_text)

    def _with_keys_as_text(self) -> "Source":
        as_text = _converted(self, dict.fromkeys(self.integer_keys, pa.string()))
        return replace(as_text, integer_keys=(), columns_fingerprint=None, as_first_released=None)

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
    wanted = _distinct(columns)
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
    # What a task reads as text stays as it is spelled. So does a key of --by that is not whole,
    # since 1.1 and 1.10 would become one key.
    texts = [find_column(source.schema.names, c.name) for c in wanted if c.kind != "key"]
    by = [*keys, *(column.name for column in wanted if column.kind == "key")]
    groups = [find_column(source.schema.names, name) for name in by]
    find = partial(numbers.numeric_types, source.tables, source.schema, texts, groups)
    if options.parse_numbers:
        return _with_numbers(source, find())
    if source.paths and not source.parquet:
        return replace(source, mention_numbers=cache(lambda: numbers.say_they_stay_text([*find()])))
    return source


def _distinct(columns: Sequence[WantedColumn]) -> list[WantedColumn]:
    """List each column once. One that is wanted as text and as another kind is text."""
    by_name: dict[str, WantedColumn] = {}
    for column in columns:
        if column.kind == "text" or column.name not in by_name:
            by_name[column.name] = column
    return list(by_name.values())


def _converted(source: Source, types: dict[str, pa.DataType]) -> Source:
    return replace(
        source,
        schema=numbers.converted(source.no_rows(), types).schema,
        tables=lambda: (numbers.converted(table, types) for table in source.tables()),
        parquet=None,
    )


def _with_numbers(source: Source, types: dict[str, pa.DataType]) -> Source:
    if not types:
        return source
    return replace(
        _converted(source, types),
        identify=lambda: text_checksum(source.fingerprint, "with numbers", *types),
        as_first_released=None,
    )


def _with_integer_keys(source: Source, files: Sequence[InputFile]) -> Source:
    """Convert each wanted key that is an integer in all the files that have a value for it."""
    integers = {fold(key) for _, reader, _ in files for key in reader.integer_keys}
    for _, reader, _ in files:
        others = set(reader.schema.names) - {*reader.integer_keys, *reader.null_keys}
        integers -= set(map(fold, others))
    names = [name for name in source.schema.names if fold(name) in integers]
    if not names:
        return source
    return replace(
        _converted(source, dict.fromkeys(names, pa.int64())),
        integer_keys=names,
        columns_fingerprint=text_checksum("integer keys", *names),
    )


def _from_memory(data: Data) -> Source:
    given = in_memory.to_arrow(data)
    implied = implied_columns(given.schema, len(given), {})
    table = implied.add_to(given, 0)
    source = _from_table(table, in_memory.plain_schema(table.schema))
    is_retyped = first_release.retyped_table(given)
    columns = first_release.columns_fingerprint(source.schema, [implied], is_retyped=is_retyped)
    if not columns:
        return source

    def earlier() -> Source:
        return _from_table(*first_release.read_table(data, given))

    source = replace(source, columns_fingerprint=columns, as_first_released=earlier)
    return replace(source, identify=lambda: earlier().fingerprint)


def _from_table(table: pa.Table, schema: pa.Schema) -> Source:
    table = conform(table, schema)

    def identify() -> str:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table.combine_chunks())
        return xxhash.xxh3_128_hexdigest(sink.getvalue())

    return Source(table.schema, len(table), lambda: iter([table]), identify)


def _from_files(given: list[AnyPath], wanted: list[WantedColumn], options: ReadOptions) -> Source:
    with reading(given[0]):
        paths = list_files(given)
    is_one_file = len(paths) == 1 and paths == given  # Its folder's name may mean anything.
    partitions: list[Keys] = [{}] if is_one_file else partition_keys(paths)
    stamps = list(map(stamp, paths))
    files: list[InputFile] = []
    for path, keys in zip(paths, partitions, strict=True):
        with reading(path):
            reader = open_file(path, options, wanted)
        files.append((path, reader, implied_columns(reader.schema, reader.n_rows, keys)))
        if not reader.with_text_keys:
            require_columns(str(path), file_schema(*files[-1][1:]).names, wanted)
    schema = common_schema(files)
    require_columns(str(paths[0]), schema.names, wanted)
    for column in wanted:
        _check_in_each_file(files, schema, column.name)
    if not any(reader.n_rows for _, reader, _ in files):
        raise FastclozeError(f"{paths[0]} has a header but no rows. Check the file.")

    @cache
    def identify() -> str:
        readings = [reader.reading for _, reader, _ in files]
        scored_keys = [
            f"{name}={value}"
            for _, _, implied in files
            for name, value in implied.keys.items()
            if find_column([column.name for column in wanted], name)
        ]
        return text_checksum(*map(checksum, paths), *readings, *scored_keys)

    def earlier() -> Source:
        return _joined(*first_release.read_files(files), stamps, identify, given)

    source = _joined(files, schema, stamps, identify, given)
    implied, is_retyped = [file[2] for file in files], first_release.retyped_files(files)
    if columns := first_release.columns_fingerprint(schema, implied, is_retyped=is_retyped):
        # A stored run with this fingerprint has its JSON keys as text, so they must stay text.
        return replace(source, columns_fingerprint=columns, as_first_released=earlier)
    return source if options.parse_numbers else _with_integer_keys(source, files)


def _check_in_each_file(files: list[InputFile], schema: pa.Schema, name: str) -> None:
    """Warn of JSON files that lack a wanted column, and refuse lists that would become text."""
    is_text = schema.field(find_column(schema.names, name)).type == pa.string()
    lacking = []
    for path, reader, implied in files:
        fields = file_schema(reader, implied)
        if not (key := find_column(fields.names, name)):
            lacking.append(path)
        elif is_text and pa.types.is_list(fields.field(key).type):
            raise FastclozeError(
                f"{name!r} holds lists in {path}, but text in another file. Run them apart."
            )
    if lacking:
        log.warning(
            f"{len(lacking):,} of the files, such as {lacking[0]}, have no key {name!r}. Their "
            "rows cannot be scored."
        )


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

    locations = [
        (path.resolve(), before, reader.n_rows, implied)
        for (path, reader, implied), before in zip(files, stamps, strict=True)
    ]
    paths, readers = [file[0] for file in files], [file[1] for file in files]
    parquet = (
        ParquetRows(locations, schema) if all(reader.is_parquet for reader in readers) else None
    )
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
