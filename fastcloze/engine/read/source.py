"""The input of a run: files or a table in memory, as one stream of rows with a fingerprint."""

import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from fastcloze.engine.read.columns import distinct_names, require_columns
from fastcloze.engine.read.formats import Batches, Reader, open_file
from fastcloze.engine.read.options import ReadOptions
from fastcloze.errors import FastclozeError, first_line, log
from fastcloze.files import checksum, text_checksum

Data = Any  # A path, several paths, a polars, pandas or Arrow table, or a dict of columns.


@dataclass(frozen=True)
class Source:
    schema: pa.Schema
    n_rows: int
    tables: Callable[[], Iterator[pa.Table]]
    identify: Callable[[], str]
    paths: Sequence[Path] = ()

    @cached_property
    def fingerprint(self) -> str:
        return self.identify()

    def read_all(self) -> pa.Table:
        return pa.concat_tables([self.schema.empty_table(), *self.tables()])


def open_source(
    data: Data, wanted: Mapping[str, str], options: ReadOptions | None = None
) -> Source:
    """`wanted` maps the columns that must be there to the options that name them."""
    if isinstance(data, str | os.PathLike):
        data = [data]
    if isinstance(data, Source):
        source = data
    elif isinstance(data, list | tuple) and data and isinstance(data[0], str | os.PathLike):
        source = _from_files([Path(path) for path in data], wanted, options or ReadOptions())
    else:
        source = _from_table(_to_arrow(data))
    require_columns("The table", source.schema.names, wanted)
    return source


def _to_arrow(data: Data) -> pa.Table:
    library = type(data).__module__.partition(".")[0]
    try:
        if library == "polars":
            return data.lazy().collect().to_arrow()
        if library == "pandas":
            return _from_pandas(data)
        if isinstance(data, list):
            data = {key: [row.get(key) for row in data] for key in _keys(data)}
        if isinstance(data, dict):
            return pa.table({key: _column(key, values) for key, values in data.items()})
        return pa.table(data)
    except (pa.ArrowException, TypeError, ValueError, AttributeError) as error:
        raise FastclozeError(
            f"Cannot read this {type(data).__name__} as a table ({first_line(error)}). Give a "
            "path, or a polars, pandas or Arrow table whose columns each hold one type."
        ) from error


def _from_pandas(frame: Any) -> pa.Table:
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    names = [str(name) for name in frame.columns]
    return pa.table([_column(str(name), values) for name, values in frame.items()], names=names)


def _column(name: str, values: Any) -> pa.Array:
    """NaN is pandas' missing value. What Arrow has no plain type for (pd.cut's) becomes text."""
    if isinstance(values, str):
        raise TypeError(f"{name!r} must be a list of values")
    with suppress(pa.ArrowInvalid, pa.ArrowTypeError):
        array = pa.array(values, from_pandas=True)
        if "pandas." not in str(array.type):
            return array
    log.warning(f"The column {name!r} has no one plain type, so it is kept as text.")
    return pa.array([None if v is None or v != v else str(v) for v in values], pa.string())


def _keys(rows: list[dict[str, Any]]) -> dict[str, None]:
    return dict.fromkeys(key for row in rows for key in row)


def _from_table(table: pa.Table) -> Source:
    table = _conform(table, _plain_schema(table.schema))

    def identify() -> str:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table.combine_chunks())
        return xxhash.xxh3_128_hexdigest(sink.getvalue())

    return Source(table.schema, len(table), lambda: iter([table]), identify)


def _from_files(paths: list[Path], wanted: Mapping[str, str], options: ReadOptions) -> Source:
    stamps = [_stamp(path) for path in paths]
    readers: list[Reader] = []
    for path in paths:
        with reading(path):
            readers.append(open_file(path, options, wanted))
        require_columns(str(path), readers[-1].schema.names, wanted)
    schema = _common_schema(paths, readers)
    if not any(reader.n_rows for reader in readers):
        raise FastclozeError(f"{paths[0]} has a header but no rows. Check the file.")

    def tables() -> Iterator[pa.Table]:
        for path, reader, stamp in zip(paths, readers, stamps, strict=True):
            with reading(path):
                for batch in _unchanged(reader.batches(), path, stamp):
                    yield _conform(pa.table(batch), schema)

    def identify() -> str:
        return text_checksum(*map(checksum, paths), *(reader.reading for reader in readers))

    return Source(schema, sum(reader.n_rows for reader in readers), tables, identify, paths)


def _stamp(path: Path) -> tuple[int, int]:
    if not path.exists():
        raise FastclozeError(f"{path} does not exist. Check the path.")
    if not path.is_file():
        raise FastclozeError(
            f"{path} is a folder or a pipe. Name the files themselves: each is read twice, first "
            "to check it."
        )
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


def _unchanged(batches: Batches, path: Path, stamp: tuple[int, int]) -> Batches:
    while True:
        batch = next(batches, None)
        if _stamp(path) != stamp:
            raise FastclozeError(f"{path} changed during the run. Run again with --overwrite.")
        if batch is None:
            return
        yield batch


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, EOFError, UnicodeError, zlib.error) as error:
        raise FastclozeError(
            f"Cannot read {path}: {first_line(error)}. Check that the file is whole, readable, "
            "and in the format that its name says."
        ) from error


def _common_schema(paths: list[Path], readers: list[Reader]) -> pa.Schema:
    schemas = [_plain_schema(reader.schema) for reader in readers]
    for path, schema in zip(paths, schemas, strict=True):
        if odd := set(schema.names) ^ set(schemas[0].names):
            raise FastclozeError(
                f"{paths[0]} and {path} differ in the columns {', '.join(sorted(odd))}. "
                "Give them the same columns, or run them apart."
            )
    try:
        return pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise FastclozeError(
            f"The input files' types differ ({first_line(error)}). Run them apart."
        ) from error


def _plain_schema(schema: pa.Schema) -> pa.Schema:
    """No metadata (pandas would apply it to our output), and no view types (few kernels)."""
    fields = zip(distinct_names(schema.names), schema.types, strict=True)
    return pa.schema([(name, _plain_type(kind)) for name, kind in fields])


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), _plain_type(kind.value_type), kind.ordered)
    views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return views.get(kind, kind)


def _conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    table = table.rename_columns(distinct_names(table.column_names)).select(schema.names)
    return table.cast(schema).replace_schema_metadata()
