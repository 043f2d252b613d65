"""The table of formats, the two that need no module, and the choice of one for a file."""

import atexit
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from fastcloze.errors import FastclozeError, first_line, log, option
from fastcloze.paths import AnyPath, S3Path
from fastcloze.tables.read.columns import WantedColumn
from fastcloze.tables.read.delimited import read_delimited
from fastcloze.tables.read.json_lines import read_json_lines
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.parquet import read_parquet
from fastcloze.tables.read.reader import (
    Batches,
    Reader,
    compression_of,
    find_encoding,
    in_batches,
    open_bytes,
    read_lines,
    unpacked_name,
)
from fastcloze.tables.read.workbook import read_workbook


@dataclass(frozen=True)
class Format:
    read: Callable[[Any, ReadOptions, Sequence[WantedColumn]], Reader]
    first_bytes: bytes  # A regular expression for the start of such a file.
    suffixes: tuple[str, ...]  # The files of a folder that are read.
    trusts_suffix: bool = False  # Its suffix is enough to choose it, whatever the first bytes are.
    is_text: bool = False  # If not, a compressed file is first unpacked to a temporary one.
    reads_s3: bool = False  # If not, a file on S3 is first downloaded.


def read_arrow(path: Path, options: ReadOptions, wanted: Sequence[WantedColumn]) -> Reader:
    """Read one of Arrow's own files (also called Feather), or a stream."""
    with path.open("rb") as start:
        is_stream = start.read(6) != b"ARROW1"
    opener = pa.ipc.open_stream if is_stream else pa.ipc.open_file

    def batches() -> Batches:
        with pa.OSFile(str(path)) as file, opener(file) as ipc:
            yield from ipc if is_stream else map(ipc.get_batch, range(ipc.num_record_batches))

    with pa.OSFile(str(path)) as file, opener(file) as ipc:
        return Reader(ipc.schema, sum(map(len, batches())), batches)


def read_plain_lines(path: Path, options: ReadOptions, wanted: Sequence[WantedColumn]) -> Reader:
    names = [column.name for column in wanted] or ["text"]
    if len(names) > 1:
        raise FastclozeError(
            f"{option('lines', True)} gives one column, but {' and '.join(map(repr, names))} are "
            "needed. Give a table with a header, and leave that option out."
        )
    schema = pa.schema({names[0]: pa.string()})
    encoding, skip_rows = find_encoding(path, options.encoding), options.skip_rows or 0

    def lines() -> Iterator[str]:
        return (line.rstrip("\r\n") for line in islice(read_lines(path, encoding), skip_rows, None))

    def batches() -> Batches:
        for texts in in_batches(filter(str.strip, lines()), len):
            yield pa.record_batch([texts], schema=schema)

    n_rows = n_lines = 0
    for line in lines():
        n_lines += 1
        n_rows += bool(line.strip())
    if not n_rows:
        raise FastclozeError(f"{path} is empty. It needs one text on each line.")
    if n_rows < n_lines:
        log.warning(f"{path}: {n_lines - n_rows:,} lines with no text are passed over.")
    return Reader(schema, n_rows, batches, f"{encoding} lines {skip_rows}")


# The first format that fits a file reads it, and the last one fits every file.
FORMATS = (
    Format(read_parquet, rb"PAR1\x15", (".parquet",), trusts_suffix=True, reads_s3=True),
    Format(read_arrow, rb"ARROW1\x00", (".arrow", ".feather"), trusts_suffix=True),
    Format(read_arrow, rb"\xff{4}", (".arrows",)),
    Format(
        read_json_lines,
        rb'(\xef\xbb\xbf)?\s*(\{"|\[\s*\{\s*")',
        (".jsonl", ".ndjson", ".json"),
        trusts_suffix=True,
        is_text=True,
    ),
    Format(read_workbook, rb"PK\x03\x04", (".xlsx",)),
    Format(read_delimited, rb"", (".csv", ".tsv", ".txt"), is_text=True),
)

# Formats that are not read, by their first bytes, so that a refusal can name them.
_OTHER_FORMATS = {
    rb"\xfd7zXZ\x00": "compressed with xz. Unpack it",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive. Unpack it",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive. Unpack it",
    rb"X\n\x00\x00\x00|RDX[23]\n": "an R data file. Save the table as parquet or CSV",
    rb"\$FL[23]@": "an SPSS file. Save the table as CSV",
    rb"<stata_dta>": "a Stata file. Save the table as CSV",
    rb"SQLite format 3\x00": "an SQLite database. Save the table as CSV",
    rb"\x80[\x02-\x05]": "a Python pickle. Save the table as parquet",
    rb"\x89HDF|MATLAB \d\.\d MAT": "an HDF5 or MATLAB file. Save the table as parquet or CSV",
    rb"Obj\x01|ORC[\x00-\x08\x11]": "an Avro or ORC file. Save the table as parquet",
    rb"\xd0\xcf\x11\xe0": "an old or locked workbook. Save it as .xlsx or CSV",
    rb"%PDF-": "a PDF file. Save its text as a plain file",
}


def open_file(path: AnyPath, options: ReadOptions, wanted: Sequence[WantedColumn]) -> Reader:
    """Check and count a file with the reader of its format."""
    is_packed = compression_of(path) is not None
    form = _format_of(path, is_packed=is_packed)
    if options.lines and not form.is_text:
        raise FastclozeError(
            f"{path} is a table, not plain text. Leave out {option('lines', True)}."
        )
    form = replace(form, read=read_plain_lines) if options.lines else form
    must_unpack = is_packed and not form.is_text
    must_download = isinstance(path, S3Path) and not form.reads_s3
    if not must_unpack and not must_download:
        return form.read(path, options, wanted)
    copy = _temporary_copy(path, unpack=must_unpack)
    try:
        return replace(form.read(copy, options, wanted), is_parquet=False)
    except FastclozeError as error:
        raise FastclozeError(error.message.replace(str(copy), str(path))) from error


def is_named_as_table(name: str) -> bool:
    """Whether a file of this name is read when its folder is given as an input."""
    name = name.lower()
    return any(
        (unpacked_name(name) if form.is_text else name).endswith(form.suffixes) for form in FORMATS
    )


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Turn a failure to read `path` into a message that names the file."""
    try:
        yield
    except (pa.ArrowException, OSError, EOFError, UnicodeError, zlib.error) as error:
        raise FastclozeError(
            f"Cannot read {path}: {first_line(error)}. Check that the file is whole, readable, "
            "and in the format that its name says."
        ) from error


def _format_of(path: AnyPath, *, is_packed: bool) -> Format:
    with open_bytes(path) as file:
        head = file.read(512)
    for first_bytes, what in _OTHER_FORMATS.items():
        if re.match(first_bytes, head):
            raise FastclozeError(f"{path} is {what}.")
    suffix = Path(unpacked_name(path.name)).suffix
    for form in FORMATS:
        trusts_suffix = form.trusts_suffix and (form.is_text or not is_packed)
        if re.match(form.first_bytes, head) or (trusts_suffix and suffix in form.suffixes):
            break
    return form


def _temporary_copy(path: AnyPath, *, unpack: bool) -> Path:
    """Copy a file to the local disk, where it stays until the program ends."""
    folder = tempfile.mkdtemp(prefix="fastcloze-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    copy = Path(folder) / path.name
    with open_bytes(path) if unpack else path.open("rb") as source, copy.open("wb") as file:
        shutil.copyfileobj(source, file, 8 << 20)
    return copy
