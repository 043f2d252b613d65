"""One file of the input, and the one schema that holds the columns of all such files."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from fastcloze.errors import FastclozeError, log
from fastcloze.paths import AnyPath
from fastcloze.tables.portable import period_frequency
from fastcloze.tables.read.columns import find_column
from fastcloze.tables.read.formats import reading
from fastcloze.tables.read.implied import Implied
from fastcloze.tables.read.in_memory import conform, plain_schema, spelled_as
from fastcloze.tables.read.parquet_rows import Stamp, require_unchanged
from fastcloze.tables.read.reader import Reader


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
                for batch in (
                    reader.json_batches(schema) if reader.json_batches else reader.batches()
                ):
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
        if lacking and not file.reader.json_batches:
            raise FastclozeError(
                f"{stored[lacking[0]]} and {file.path} differ in the columns {', '.join(lacking)}. "
                "Give them the same columns, or run them apart."
            )
    return pa.schema(_common_field(held, files).with_name(name) for name, held in holders.items())


def _common_field(held: dict[int, pa.Field], files: Sequence[InputFile]) -> pa.Field:
    typed = {n: field for n, field in held.items() if field.name not in files[n].reader.null_keys}
    fields = list((typed or held).values())
    periods = {period_frequency(field) for field in fields if field.type != pa.null()}
    kinds = [field.type for field in fields]
    decoded = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    for attempt in (kinds, decoded) if len(periods) <= 1 else ():
        with suppress(pa.ArrowException):
            schemas = [pa.schema({"": kind}) for kind in attempt]
            common = pa.unify_schemas(schemas, promote_options="permissive").field(0)
            return common.with_metadata(fields[0].metadata) if fields[0].metadata else common
    if all(files[number].reader.json_batches for number in typed):
        return pa.field("", pa.string())
    examples = {period_frequency(f) or str(f.type): files[n].path for n, f in typed.items()}
    listed = ", ".join(f"{kind} in {path}" for kind, path in examples.items())
    raise FastclozeError(
        f"The input files' types differ in the column {fields[0].name!r}: {listed}. Run them apart."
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
                f"{name!r} holds lists in {file.path}, but text in another file. Run them apart."
            )
    if lacking:
        log.warning(
            f"{len(lacking):,} of the files, such as {lacking[0]}, have no key {name!r}. Their "
            "rows cannot be scored."
        )
