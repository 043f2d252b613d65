"""One file of the input, the columns that it only implies, and the one schema of all files."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from fastcloze.errors import OVERWRITE, FastclozeError, log
from fastcloze.files import Stamp, stamp
from fastcloze.paths import AnyPath
from fastcloze.tables.portable import period_frequency
from fastcloze.tables.read.columns import find_column, fold
from fastcloze.tables.read.formats import reading
from fastcloze.tables.read.parquet import parquet_batches
from fastcloze.tables.read.reader import Reader
from fastcloze.tables.read.schemas import conform, plain_schema, spelled_as

Keys = dict[str, pa.Scalar]


@dataclass(frozen=True)
class Implied:
    """The columns to add to the rows of one file: partition keys, and pandas' range index."""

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


@dataclass(frozen=True)
class InputFile:
    path: AnyPath
    stamp: Stamp | None
    reader: Reader
    implied: Implied

    @cached_property
    def schema(self) -> pa.Schema:
        added = self.implied.add_to(pa.table({}), 0).schema
        return plain_schema(pa.schema([*self.reader.schema, *added]))

    def tables(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """Yield the rows in the whole input's schema, and stop as soon as the file changes."""
        reader, row = self.reader, 0
        with reading(self.path):
            try:
                batches = (
                    reader.batches_in_schema(schema)
                    if reader.batches_in_schema
                    else reader.batches()
                )
                for batch in batches:
                    require_unchanged(self.path, self.stamp)
                    yield conform(self.implied.add_to(pa.table(batch), row), schema)
                    row += len(batch)
            except Exception:  # If a change of the file caused the error, say that instead.
                require_unchanged(self.path, self.stamp)
                raise
            require_unchanged(self.path, self.stamp)


def common_schema(files: Sequence[InputFile]) -> pa.Schema:
    """A column may be absent from a JSON file, and one that is only implied from any file."""
    holders: dict[str, dict[int, pa.Field]] = {}  # For each column, its field in each file.
    stored: dict[str, AnyPath] = {}  # For each column, a file that stores it.
    implied_names: set[str] = set()
    for number, file in enumerate(files):
        for at, name in enumerate(spelled_as(list(holders), file.schema.names)):
            holders.setdefault(name, {})[number] = file.schema.field(at)
            if at < len(file.reader.schema):
                stored.setdefault(name, file.path)
            else:
                implied_names.add(name)
    required = [name for name in stored if name not in implied_names]
    for number, file in enumerate(files):
        lacking = [name for name in required if number not in holders[name]]
        if lacking and not file.reader.batches_in_schema:
            raise FastclozeError(
                f"{stored[lacking[0]]} and {file.path} differ in the columns {', '.join(lacking)}.",
                "Give them the same columns, or run them apart.",
            )
    return pa.schema(_common_field(held, files).with_name(name) for name, held in holders.items())


def _common_field(held: dict[int, pa.Field], files: Sequence[InputFile]) -> pa.Field:
    typed = {number: field for number, field in held.items() if field.type != pa.null()}
    if not typed and all(files[number].reader.batches_in_schema for number in held):
        return pa.field("", pa.string())  # A JSON key that is always null.
    fields = list((typed or held).values())
    periods = {period_frequency(field) for field in typed.values()}
    kinds = [field.type for field in fields]
    decoded = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    for attempt in (kinds, decoded) if len(periods) <= 1 else ():
        with suppress(pa.ArrowException):
            schemas = [pa.schema({"": kind}) for kind in attempt]
            common = pa.unify_schemas(schemas, promote_options="permissive").field(0)
            return common.with_metadata(fields[0].metadata) if fields[0].metadata else common
    if all(files[number].reader.batches_in_schema for number in typed):
        return pa.field("", pa.string())
    examples = {period_frequency(f) or str(f.type): files[n].path for n, f in typed.items()}
    listed = ", ".join(f"{kind} in {path}" for kind, path in examples.items())
    raise FastclozeError(
        f"The input files' types differ in the column {fields[0].name!r}: {listed}.",
        "Run them apart.",
    )


def check_in_each_file(files: Sequence[InputFile], schema: pa.Schema, name: str) -> None:
    """Warn of JSON files that lack a wanted column, and refuse lists that would become text."""
    is_text = schema.field(find_column(schema.names, name)).type == pa.string()
    lacking = []
    for file in files:
        if not (key := find_column(file.schema.names, name)):
            lacking.append(file.path)
        elif is_text and pa.types.is_list(file.schema.field(key).type):
            raise FastclozeError(
                f"{name!r} holds lists in {file.path}, but text in another file.", "Run them apart."
            )
    if lacking:
        log.warning(
            f"{len(lacking):,} of the files, such as {lacking[0]}, have no key {name!r}. Their "
            "rows cannot be scored."
        )


def require_unchanged(path: AnyPath, before: Stamp | None) -> None:
    if stamp(path) != before:
        raise FastclozeError(f"{path} changed during the run.", f"Run again with {OVERWRITE}.")


@dataclass(frozen=True)
class ParquetRows:
    """Says where a run's rows are, so that a worker is sent this in place of the rows."""

    files: Sequence[tuple[AnyPath, Stamp | None, int, Implied]]  # Each with its number of rows.
    schema: pa.Schema

    def tables(self, first: int, end: int) -> Iterator[pa.Table]:
        for path, before, n_rows, implied in self.files:
            if first < n_rows and end > 0:
                if not path.is_file():
                    raise FastclozeError(
                        f"A worker cannot see {path}.", "Put it on a shared disk, or on S3."
                    )
                row = max(first, 0)
                for batch in parquet_batches(path, first, end):
                    require_unchanged(path, before)
                    yield conform(implied.add_to(pa.table(batch), row), self.schema)
                    row += len(batch)
            first, end = first - n_rows, end - n_rows
