"""Read plain text with one text on each line, for --lines."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import pyarrow as pa

from fastcloze.errors import FastclozeError, Option, OptionError, log
from fastcloze.tables.read.columns import WantedColumn
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.reader import Batches, Reader, find_encoding, in_batches, read_lines


def read_plain_lines(path: Path, options: ReadOptions, wanted: Sequence[WantedColumn]) -> Reader:
    names = [column.name for column in wanted] or ["text"]
    if len(names) > 1:
        raise OptionError(
            Option("lines", True),
            f"gives one column, but {' and '.join(map(repr, names))} are needed.",
            "Give a table with a header, and leave that option out.",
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
