"""Read a text file in the encoding that it has, also as a table with one text on each line."""

import codecs
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from fastcloze.errors import FastclozeError, log, option
from fastcloze.tables.read.columns import WantedColumn
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.reader import Batches, Reader, in_batches, open_bytes

MAX_LINE_CHARACTERS = 4_000_000
_BLOCK_BYTES, _SAMPLED_BLOCKS = 1 << 20, 16
_ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252"


def find_encoding(path: Path, stated: str | None) -> str:
    """Name a file's encoding, as the input's fingerprint spells it.

    chardet sees the file's start and its first blocks that are not ASCII, however late they come.
    """
    import chardet

    if stated is None:
        with open_bytes(path) as file:
            blocks = iter(lambda: file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES), b"")
            telling = (block for n, block in enumerate(blocks) if not (n and block.isascii()))
            data = b"".join(islice(telling, _SAMPLED_BLOCKS))
        detected = chardet.detect(
            data, include_encodings=_ENCODINGS.split(), max_bytes=len(data) + 1
        )
    name = codecs.lookup(stated or (detected["encoding"] or "ascii").replace("ascii", "utf-8")).name
    # chardet gives this name to ASCII with a control character too, and fingerprints hold it.
    if name == "cp1252" and not stated and not data.isascii():
        log.warning(
            f"{path} is not all UTF-8, so it is read as Windows-1252. If it is not in a Western "
            f"European language, give {option('encoding')}. If it mixes encodings, save it in one."
        )
    return name.removesuffix("-sig")


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open a file with its line ends unchanged, and without a byte order mark."""
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, encoding.replace("utf-8", "utf-8-sig"), newline="")
        except UnicodeError as error:
            raise FastclozeError(
                f"{path} is not {encoding} text ({error}). Name its encoding with "
                f"{option('encoding')}."
            ) from None


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise FastclozeError(
                    f"{path}, line {number:,}: it is over the limit of {MAX_LINE_CHARACTERS:,} "
                    "characters. Split the text into more rows."
                )
            yield line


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
