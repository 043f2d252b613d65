"""The formats that are read, by their suffixes. To add one, write its reader and list it here."""

import atexit
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from fastcloze.errors import FastclozeError, Option, first_line
from fastcloze.paths import AnyPath, S3Path
from fastcloze.tables.read.arrow import read_arrow
from fastcloze.tables.read.columns import WantedColumn
from fastcloze.tables.read.delimited import read_delimited
from fastcloze.tables.read.json_rows import read_json
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.parquet import read_parquet
from fastcloze.tables.read.plain_lines import read_plain_lines
from fastcloze.tables.read.reader import (
    COMPRESSIONS,
    Reader,
    compression_of,
    find_encoding,
    format_suffix,
    open_bytes,
)
from fastcloze.tables.read.workbook import read_workbook


@dataclass(frozen=True)
class Format:
    read: Callable[[Any, ReadOptions, Sequence[WantedColumn]], Reader]
    suffixes: tuple[str, ...]
    is_text: bool = False  # If not, a compressed file is first unpacked to a temporary one.
    reads_s3: bool = False  # If not, a file on S3 is first downloaded.


_DELIMITED = Format(read_delimited, (".csv", ".tsv", ".txt"), is_text=True)  # And any other suffix.
FORMATS = (
    Format(read_parquet, (".parquet", ".pq", ".parq"), reads_s3=True),
    Format(read_arrow, (".arrow", ".arrows", ".feather", ".ipc")),
    Format(read_json, (".jsonl", ".ndjson", ".json"), is_text=True),
    Format(read_workbook, (".xlsx", ".xlsm")),
    _DELIMITED,
)
_BY_SUFFIX = {suffix: form for form in FORMATS for suffix in form.suffixes}
TABLE_SUFFIXES = {*_BY_SUFFIX, *COMPRESSIONS, ".xls", ".rds"}  # A name that ends so means a file.


def open_file(path: AnyPath, options: ReadOptions, wanted: Sequence[WantedColumn]) -> Reader:
    """Check and count a file with the reader of its format."""
    form = _BY_SUFFIX.get(format_suffix(path), _DELIMITED)
    if form.is_text:
        _require_text(path, options)
    elif options.lines:
        raise FastclozeError(
            f"{path} is a table, not plain text.", f"Leave out {Option('lines', True)}."
        )
    read: Any = read_plain_lines if options.lines else form.read
    must_unpack = bool(compression_of(path)) and not form.is_text
    if not (must_unpack or (isinstance(path, S3Path) and not form.reads_s3)):
        return read(path, options, wanted)
    copy = _temporary_copy(path, unpack=must_unpack)
    try:
        return replace(read(copy, options, wanted), is_parquet=False)
    except FastclozeError as error:
        raise FastclozeError(f"{path} was read from a copy. {error.cause}", error.hint) from error


def is_named_as_table(path: AnyPath) -> bool:
    """Whether a file of this name is read when its folder is given as an input."""
    form = _BY_SUFFIX.get(format_suffix(path))
    return form is not None and (form.is_text or not compression_of(path))


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Turn a failure to read `path` into a message that names the file."""
    try:
        yield
    except (pa.ArrowException, OSError, EOFError, UnicodeError, zlib.error) as error:
        raise FastclozeError(
            f"Cannot read {path}: {first_line(error)}.",
            "Check that the file is whole, readable, and in the format that its name says.",
        ) from error


def _require_text(path: AnyPath, options: ReadOptions) -> None:
    """Refuse a file of another format, or one whose suffix does not say that it is compressed."""
    with open_bytes(path) as file:
        start = file.read(4096)
    if b"\0" in start and not find_encoding(path, options.encoding).startswith(
        ("utf-16", "utf-32")
    ):
        raise FastclozeError(
            f"{path} is not a text file, and its suffix names no other format that is read.",
            f"Give it its format's suffix, or save the table as one of {', '.join(_BY_SUFFIX)}. A "
            "compressed file also needs .gz, .zst, .bz2 or .lz4, and an archive must be unpacked.",
        )


def _temporary_copy(path: AnyPath, *, unpack: bool) -> Path:
    """Copy a file to the local disk, where it stays until the program ends."""
    folder = tempfile.mkdtemp(prefix="fastcloze-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    copy = Path(folder) / path.name
    with open_bytes(path) if unpack else path.open("rb") as source, copy.open("wb") as file:
        shutil.copyfileobj(source, file, 8 << 20)
    return copy
