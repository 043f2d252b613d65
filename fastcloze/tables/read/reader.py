"""What the readers of all formats share: unpacking, decoding, and what they return."""

import codecs
import gzip
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TextIO, TypeVar, cast

import pyarrow as pa

from fastcloze.errors import FastclozeError, Option, OptionError
from fastcloze.paths import AnyPath

Batches = Iterator[pa.RecordBatch | pa.Table]

HEADER_SEARCH_LINES = 50  # How far down a header is looked for, past titles and notes.
BATCH_ROWS = 16_384
BATCH_BYTES = 8 << 20
MAX_LINE_CHARACTERS = 4_000_000
_BLOCK_BYTES, _SAMPLED_BLOCKS = 1 << 20, 16
_LEAST_CONFIDENCE = 0.1
_WINDOWS_MARKS = re.compile(rb"[\0-\x7f\x85\x91-\x97\xa0]*")  # Curly quotes, dashes and the like.

Row = TypeVar("Row")
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".lz4": "lz4"}  # In Arrow's names.


@dataclass(frozen=True)
class Reader:
    """A file that has been checked and counted. Each call of `batches` reads it from the start."""

    schema: pa.Schema
    n_rows: int
    batches: Callable[[], Batches]
    # The choices that decide which rows the bytes give, such as the encoding and the separator.
    # It is part of the input's fingerprint, by which stored runs are known, so keep its wording.
    reading: str = ""
    # Whether a worker can read its own range of rows straight from the user's file.
    is_parquet: bool = False
    is_untyped: bool = False  # Every cell is text, since the format has no other type.
    # A format with no header, such as JSON, may lack some of the other files' columns, and has no
    # types of its own. It gets the whole input's schema here, and returns its batches.
    batches_in_schema: Callable[[pa.Schema], Batches] | None = None


def in_batches(rows: Iterable[Row], size: Callable[[Row], int]) -> Iterator[list[Row]]:
    """Group rows into lists that are bounded both in rows and in the sum of their sizes."""
    batch: list[Row] = []
    total = 0
    for row in rows:
        batch.append(row)
        total += size(row)
        if total >= BATCH_BYTES or len(batch) == BATCH_ROWS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def compression_of(path: AnyPath) -> str | None:
    return COMPRESSIONS.get(path.suffix.lower())


def format_suffix(path: AnyPath) -> str:
    """Return the suffix that names a file's format, such as .csv for rows.csv.gz."""
    name = path.name.removesuffix(path.suffix) if compression_of(path) else path.name
    return Path(name).suffix.lower()


@contextmanager
def open_bytes(path: AnyPath) -> Iterator[BinaryIO]:
    """Open a file for reading, and unpack it on the way if it is compressed."""
    with path.open("rb") as file:
        if (compression := compression_of(path)) == "gzip":  # Python's reader can also go back.
            with gzip.open(file) as unpacked:
                yield cast(BinaryIO, unpacked)
        elif compression:
            with io.BufferedReader(pa.CompressedInputStream(file, compression)) as buffered:
                yield buffered
        else:
            yield file


def find_encoding(path: AnyPath, stated: str | None) -> str:
    """Name a file's encoding, as the input's fingerprint spells it.

    chardet sees the file's start and its first blocks that are not ASCII, however late they come.
    """
    return codecs.lookup(stated or _detected_encoding(path)).name.removesuffix("-sig")


def _detected_encoding(path: AnyPath) -> str:
    import chardet

    with open_bytes(path) as file:
        blocks = iter(lambda: file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES), b"")
        telling = (block for n, block in enumerate(blocks) if not (n and block.isascii()))
        data = b"".join(islice(telling, _SAMPLED_BLOCKS))
    guess = chardet.detect(data, max_bytes=len(data) + 1, prefer_superset=True)
    name = guess["encoding"] or "utf-8"
    if name.lower().startswith("utf"):
        return name
    lines = [line for line in data.splitlines() if not line.isascii()]
    # A line in another encoding is seldom valid UTF-8 by chance. So a file with many such lines is
    # UTF-8 with stray bytes, and reading it names the first line to blame.
    if 4 * sum("\ufffd" not in line.decode(errors="replace") for line in lines) >= len(lines):
        return "utf-8"
    if guess["confidence"] < _LEAST_CONFIDENCE or not _suits_its_cells(name, lines):
        raise OptionError(
            Option("encoding"),
            f"must name the encoding of {path}, which is not UTF-8 and is hard to tell. As "
            f"{name}, it has the line {_excerpt(lines[0].decode(name, 'replace'))!r}.",
            "Name that if the line is right, and else one such as cp1252, or save it as UTF-8.",
        )
    return name


def _suits_its_cells(encoding: str, lines: list[bytes]) -> bool:
    """Whether the cells beyond ASCII bear a guess out, whose confidence may rest on the others."""
    import chardet

    cells = (cell for line in lines for cell in re.split(rb"[,;\t]", line) if not cell.isascii())
    sample = b" ".join(dict.fromkeys(cells))
    text = sample.decode(encoding, "replace")
    if _WINDOWS_MARKS.fullmatch(sample):  # Too little to go by: chardet takes them for letters.
        return text == sample.decode("cp1252")
    second = chardet.detect(sample, prefer_superset=True)["encoding"] or encoding
    return text == sample.decode(second, "replace") and not re.search("[\x80-\x9f]", text)


def _excerpt(line: str) -> str:
    """Return the part of a line around its first character beyond ASCII."""
    at = next((at for at, character in enumerate(line) if not character.isascii()), 0)
    return line[max(at - 40, 0) : at + 60].strip()


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open a file with its line ends unchanged, and without a byte order mark."""
    codec = encoding.replace("utf-8", "utf-8-sig")
    try:
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, codec, newline="")
    except UnicodeDecodeError as error:
        with open_bytes(path) as file:
            lines = enumerate(io.TextIOWrapper(file, codec, "replace"), 1)
            number, line = next(((n, line) for n, line in lines if "\ufffd" in line), (1, ""))
        raise OptionError(
            Option("encoding"),
            f"must name the encoding of {path}, whose line {number:,} is not {encoding} text: "
            f"{_excerpt(line)!r} ({error.reason}).",
            "If the file mixes encodings, mend that line, and save it as UTF-8.",
        ) from None


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise FastclozeError(
                    f"{path}, line {number:,}: it is over the limit of {MAX_LINE_CHARACTERS:,} "
                    "characters.",
                    "Split the text into more rows.",
                )
            yield line
