"""Find the one schema that holds the columns of all the input's files."""

from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa

from fastcloze.errors import FastclozeError
from fastcloze.paths import AnyPath
from fastcloze.tables.portable import period_frequency
from fastcloze.tables.read.implied import Implied
from fastcloze.tables.read.in_memory import plain_schema, spelled_as
from fastcloze.tables.read.reader import Reader

InputFile = tuple[AnyPath, Reader, Implied]


def file_schema(reader: Reader, implied: Implied) -> pa.Schema:
    return plain_schema(pa.schema([*reader.schema, *implied.fields()]))


def common_schema(files: Sequence[InputFile]) -> pa.Schema:
    """A column may be absent from a JSON file, and one that is only implied from any file."""
    holders: dict[str, dict[int, pa.Field]] = {}  # For each column, its field in each file.
    stored: dict[str, AnyPath] = {}  # For each column, a file that stores it.
    implied_names: set[str] = set()
    for number, (path, reader, implied) in enumerate(files):
        schema = file_schema(reader, implied)
        for at, name in enumerate(spelled_as(list(holders), schema.names)):
            holders.setdefault(name, {})[number] = schema.field(at)
            if at < len(reader.schema):
                stored.setdefault(name, path)
            else:
                implied_names.add(name)
    required = [name for name in stored if name not in implied_names]
    for number, (path, reader, _) in enumerate(files):
        lacking = [name for name in required if number not in holders[name]]
        if lacking and not reader.with_text_keys:
            raise FastclozeError(
                f"{stored[lacking[0]]} and {path} differ in the columns {', '.join(lacking)}. "
                "Give them the same columns, or run them apart."
            )
    return pa.schema(_common_field(held, files).with_name(name) for name, held in holders.items())


def _common_field(held: dict[int, pa.Field], files: Sequence[InputFile]) -> pa.Field:
    typed = {n: field for n, field in held.items() if field.name not in files[n][1].null_keys}
    fields = list((typed or held).values())
    periods = {period_frequency(field) for field in fields if field.type != pa.null()}
    kinds = [field.type for field in fields]
    decoded = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    for attempt in (kinds, decoded) if len(periods) <= 1 else ():
        with suppress(pa.ArrowException):
            schemas = [pa.schema({"": kind}) for kind in attempt]
            common = pa.unify_schemas(schemas, promote_options="permissive").field(0)
            return common.with_metadata(fields[0].metadata) if fields[0].metadata else common
    if all(files[number][1].with_text_keys for number in typed):
        return pa.field("", pa.string())
    examples = {period_frequency(f) or str(f.type): files[n][0] for n, f in typed.items()}
    listed = ", ".join(f"{kind} in {path}" for kind, path in examples.items())
    raise FastclozeError(
        f"The input files' types differ in the column {fields[0].name!r}: {listed}. Run them apart."
    )
