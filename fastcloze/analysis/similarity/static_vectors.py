"""Read the wanted words from a word2vec (text or binary) or GloVe file, in one pass."""

from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fastcloze.errors import FastclozeError, option
from fastcloze.tables.read.formats import reading
from fastcloze.tables.read.reader import open_bytes

_MAX_LINE_BYTES = 1 << 20


def read_vectors(path: Path, words: Collection[str]) -> dict[str, np.ndarray]:
    wanted = {word.encode(): word for word in words}
    vectors: dict[str, np.ndarray] = {}
    with reading(path), open_bytes(path) as file:
        try:
            for key, vector in _entries(file, wanted):
                if not np.isfinite(vector).all():
                    raise ValueError(f"the vector of {wanted[key]!r} is not finite")
                vectors.setdefault(wanted[key], vector)
        except ValueError as error:
            raise FastclozeError(
                f"Cannot read {path}: {str(error)[:200]}. {option('vectors')} takes a whole "
                "word2vec (text or binary) or GloVe file, which may be gzipped."
            ) from error
    return vectors


def _entries(file: BinaryIO, wanted: Collection[bytes]) -> Iterator[tuple[bytes, np.ndarray]]:
    first = file.readline(_MAX_LINE_BYTES).removeprefix(b"\xef\xbb\xbf")
    cells = first.split()
    if len(cells) == 2 and all(map(bytes.isdigit, cells)):
        count, size = map(int, cells)
        start = file.tell()
        is_text = _is_text_entry(file.readline(_MAX_LINE_BYTES), size)
        file.seek(start)
        return (
            _text(iter(file), size, wanted, count)
            if is_text
            else _binary(file, count, size, wanted)
        )
    if not _is_text_entry(first, len(cells) - 1):
        raise ValueError("line 1 is not a word followed by numbers")
    return _text(chain([first], file), len(cells) - 1, wanted, None)


def _is_text_entry(line: bytes, size: int) -> bool:
    try:
        return size > 0 and len([float(cell) for cell in line.split()[1:]]) == size
    except ValueError:
        return False


def _text(
    lines: Iterator[bytes], size: int, wanted: Collection[bytes], count: int | None
) -> Iterator[tuple[bytes, np.ndarray]]:
    number = 0
    for number, line in enumerate(filter(bytes.strip, lines), 1):
        if line.count(b" ") + line.count(b"\t") < size:
            raise ValueError(f"entry {number:,} has fewer than {size} numbers")
        if line.split(None, 1)[0] in wanted:
            key, *numbers = line.rsplit(None, size)  # Some of GloVe's keys hold spaces.
            if key in wanted:
                yield key, np.array(list(map(float, numbers)), np.float32)
    if count not in {None, number}:
        raise ValueError(f"it has {number:,} entries, but its first line says {count:,}")


def _binary(
    file: BinaryIO, count: int, size: int, wanted: Collection[bytes]
) -> Iterator[tuple[bytes, np.ndarray]]:
    block, at = b"", 0
    for number in range(count):
        while (space := block.find(b" ", at)) < 0 or space + 1 + 4 * size > len(block):
            if not (more := file.read(1 << 22)):
                raise ValueError(f"it ends after {number:,} of {count:,} entries")
            block, at = block[at:] + more, 0
        if (key := block[at:space].lstrip(b"\n")) in wanted:
            yield key, np.frombuffer(block, "<f4", size, space + 1).copy()
        at = space + 1 + 4 * size
    if (block[at:] + file.read(16)).strip():
        raise ValueError(f"its entries do not have the {size} numbers that its first line says")
