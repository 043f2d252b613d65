"""One file, of any format, as a schema, a number of rows and a stream of batches."""

import atexit
import functools
import shutil
import tempfile
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.read.columns import distinct_names, find_column
from fastcloze.engine.read.dialect import Dialect, find_dialect
from fastcloze.engine.read.json_lines import json_batches, json_schema
from fastcloze.engine.read.options import ReadOptions
from fastcloze.engine.read.parquet_rows import open_parquet, parquet_batches
from fastcloze.engine.read.text import MAX_LINE_CHARACTERS, find_encoding, open_bytes
from fastcloze.engine.read.workbook import read_workbook
from fastcloze.errors import FastclozeError, log
from fastcloze.paths import AnyPath, S3Path

Batches = Iterator[pa.RecordBatch | pa.Table]

_BATCH_ROWS = 16_384
_BATCH_BYTES = 8 << 20
_ARROW = b"ARROW1\0", b"\xff\xff\xff\xff"
_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}


@dataclass(frozen=True)
class Reader:
    schema: pa.Schema
    n_rows: int
    batches: Callable[[], Batches]
    reading: str = ""  # Whatever, beside the file's bytes, decides its rows.
    is_parquet: bool = False


def open_file(path: AnyPath, options: ReadOptions, wanted: Collection[str]) -> Reader:
    """The content decides the format, and the name only says what a broken file was to be."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with path.open("rb") as file:
        head = file.read(64)
    is_zipped = head.startswith(b"\x1f\x8b")
    if not is_zipped and (head.startswith(b"PAR1\x15") or suffix == ".parquet"):
        return _parquet(path)
    if isinstance(path, S3Path):
        return _from_a_copy(path, path.open, options, wanted)
    with open_bytes(path) as file:
        head = file.read(64)
    if is_zipped and head.startswith((b"PAR1\x15", *_ARROW, b"PK\x03\x04")):
        return _from_a_copy(path, lambda: open_bytes(path), options, wanted)
    if head.startswith(_ARROW) or suffix in {".arrow", ".feather"}:
        return _ipc(path, is_stream=not head.startswith(b"ARROW1"))
    if head.removeprefix(BOM_UTF8).lstrip().startswith(b'{"') or suffix in _JSON_SUFFIXES:
        return _json_lines(path, options, wanted)
    if head.startswith(b"PK\x03\x04"):
        table, place = read_workbook(path, options, wanted)
        return Reader(table.schema, len(table), lambda: iter([table]), place)
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        raise FastclozeError(f"{path} is an old or locked workbook. Save it as .xlsx or CSV.")
    return _delimited(path, options, wanted)


def _from_a_copy(
    path: AnyPath, opener: Callable[[], Any], options: ReadOptions, wanted: Collection[str]
) -> Reader:
    """For a file that is read several times or out of order, and cannot be where it is."""
    folder = tempfile.mkdtemp(prefix="fastcloze-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    copy = Path(folder) / path.name
    with opener() as source, copy.open("wb") as file:
        shutil.copyfileobj(source, file, _BATCH_BYTES)
    try:
        return replace(open_file(copy, options, wanted), is_parquet=False)
    except FastclozeError as error:
        raise FastclozeError(str(error).replace(str(copy), str(path))) from error


def _parquet(path: AnyPath) -> Reader:
    with open_parquet(path) as file:
        schema, n_rows = file.schema_arrow, file.metadata.num_rows
    return Reader(schema, n_rows, lambda: parquet_batches(path, 0, n_rows), is_parquet=True)


def _ipc(path: Path, *, is_stream: bool) -> Reader:
    opener = pa.ipc.open_stream if is_stream else pa.ipc.open_file

    def batches() -> Batches:
        with pa.OSFile(str(path)) as file, opener(file) as reader:
            if is_stream:
                yield from reader
            else:
                yield from map(reader.get_batch, range(reader.num_record_batches))

    with pa.OSFile(str(path)) as file, opener(file) as reader:
        schema = reader.schema
    return Reader(schema, sum(map(len, batches())), batches)


def _json_lines(path: Path, options: ReadOptions, wanted: Collection[str]) -> Reader:
    encoding = find_encoding(path, options.encoding)
    schema, n_rows = json_schema(path, encoding, wanted)
    batches = functools.partial(json_batches, path, encoding, schema)
    return Reader(schema, n_rows, batches, encoding)


def _delimited(path: Path, options: ReadOptions, wanted: Collection[str]) -> Reader:
    dialect, n_stated = find_dialect(path, options, wanted)
    header = dialect.header()
    for name in wanted:
        find_column(header, name)  # Refuses a name that stands twice, before it is numbered.
    schema = pa.schema([(name, pa.string()) for name in distinct_names(header)])

    def batches() -> Batches:
        return map(_without_empty_rows, _parse(dialect, schema))

    n_parsed = n_rows = 0
    for batch in _parse(dialect, schema) if n_stated else []:
        n_parsed += len(batch)
        n_rows += len(_without_empty_rows(batch))
    if n_parsed != n_stated:
        raise FastclozeError(
            f"{path} has {n_stated:,} rows by one reading and {n_parsed:,} by another. "
            "Check its quote marks and line ends, or save it as parquet."
        )
    if dialect.skip_rows and options.skip_rows is None:
        log.warning(f"{path}: the header is taken from line {dialect.skip_rows + 1}.")
    if n_rows < n_parsed:
        log.warning(f"{path}: {n_parsed - n_rows:,} rows with no text in any cell are passed over.")
    reading = f"{dialect.encoding} {dialect.separator} {dialect.quote} {dialect.skip_rows}"
    return Reader(schema, n_rows, batches if n_rows else lambda: iter([]), reading)


def _parse(dialect: Dialect, schema: pa.Schema) -> Batches:
    from pyarrow import csv

    if dialect.is_spaced:  # Arrow would take the quote marks after a space for text.
        rows = (cells for cells in islice(dialect.records(), 1, None) if len(cells) == len(schema))
        while lot := list(islice(rows, _BATCH_ROWS)):
            yield pa.record_batch(list(map(list, zip(*lot, strict=True))), schema=schema)
        return
    read = csv.ReadOptions(
        use_threads=False,
        block_size=4 * MAX_LINE_CHARACTERS,
        skip_rows=dialect.skip_rows,
        column_names=schema.names,
        encoding=dialect.encoding,
    )
    parse = csv.ParseOptions(
        delimiter=dialect.separator,
        quote_char=dialect.quote or False,
        newlines_in_values=bool(dialect.quote),
        invalid_row_handler=lambda row: "skip",  # `find_dialect` has shown that it is empty.
    )
    convert = csv.ConvertOptions(column_types=schema, strings_can_be_null=False)
    with dialect.path.open("rb") as file:
        compression = "gzip" if file.read(2) == b"\x1f\x8b" else None
    with pa.input_stream(dialect.path, compression=compression) as stream:
        batches = csv.open_csv(stream, read, parse, convert)
        yield next(iter(batches)).slice(1)  # The header.
        yield from batches


def _without_empty_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    is_empty = pa.scalar(True)
    for column in batch.columns:
        is_empty = pc.and_(is_empty, pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)))
        if not pc.any(is_empty).as_py():
            return batch
    return batch.filter(pc.invert(is_empty))
