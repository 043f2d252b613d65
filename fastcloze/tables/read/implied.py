"""Columns that a file implies but does not store: partition keys, and pandas' range index."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from fastcloze.paths import AnyPath, S3Path
from fastcloze.tables.read.columns import fold

PARTITION = re.compile(r"([^=]+)=(.*)")  # The name of a folder, such as cond=a.
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # Not 007, whose spelling would be lost.

Keys = dict[str, pa.Scalar]


@dataclass(frozen=True)
class Implied:
    """The columns to add to the rows of one file."""

    keys: Keys = field(default_factory=dict)
    ranges: Sequence[tuple[str, int, int]] = ()  # Each has a name, a start and a step.

    def add_to(self, table: pa.Table, first_row: int) -> pa.Table:
        """`first_row` is the place of the table's first row in its file."""
        for name, start, step in self.ranges:
            rows = np.arange(first_row, first_row + len(table), dtype=np.int64)
            table = table.append_column(name, pa.array(start + step * rows))
        for name, value in self.keys.items():
            table = table.append_column(name, pa.repeat(value, len(table)))
        return table


def implied_columns(schema: pa.Schema, n_rows: int, keys: Keys) -> Implied:
    """A key that the file also stores as a column is taken from the file."""
    stored = set(map(fold, schema.names))
    keys = {name: value for name, value in keys.items() if fold(name) not in stored}
    return Implied(keys, _named_ranges(schema, n_rows))


def _named_ranges(schema: pa.Schema, n_rows: int) -> list[tuple[str, int, int]]:
    """pandas stores an index of evenly spaced numbers only as a note in the metadata.

    Another program may have copied the note and dropped rows, so its length must still be right.
    """
    try:
        return [
            (str(index["name"]), index["start"], index["step"])
            for index in json.loads((schema.metadata or {})[b"pandas"])["index_columns"]
            if isinstance(index, dict)
            and index["name"] is not None
            and len(range(index["start"], index["stop"], index["step"])) == n_rows
        ]
    except (KeyError, TypeError, ValueError):  # There is no note, or none that pandas could read.
        return []


def partition_keys(paths: Sequence[AnyPath]) -> list[Keys]:
    """Each file's keys. They are text, unless a key is a plain whole number for every file."""
    folders = [
        path.parent.key.split("/") if isinstance(path, S3Path) else list(path.parent.parts)
        for path in paths
    ]
    # Folders that all the files share count only if they lead straight to those that differ.
    top = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*folders, strict=False))))
    while top and PARTITION.fullmatch(folders[0][top - 1]):
        top -= 1
    by_file = [
        {
            unquote(match[1]): None if match[2] == _NO_VALUE else unquote(match[2])
            for match in map(PARTITION.fullmatch, parts[top:])
            if match
        }
        for parts in folders
    ]
    text_keys = {
        name
        for keys in by_file
        for name, value in keys.items()
        if value is not None and not _WHOLE_NUMBER.fullmatch(value)
    }
    return [
        {
            name: pa.scalar(value, pa.string()).cast("string" if name in text_keys else "int64")
            for name, value in keys.items()
        }
        for keys in by_file
    ]
