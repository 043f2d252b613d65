"""JSON Lines. Arrow's reader would turn date-like strings into dates, and refuses mixed types."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from fastcloze.engine.read.text import find_encoding, open_text
from fastcloze.errors import FastclozeError

_BATCH_ROWS = 8192
_MISFITS = (pa.ArrowException, OverflowError)


def json_schema(path: Path) -> tuple[pa.Schema, int]:
    """Types that hold every row. A key whose values share no type becomes text."""
    types: dict[str, pa.DataType] = {}
    n_rows = 0
    for rows in _objects(path):
        n_rows += len(rows)
        for key in dict.fromkeys(key for row in rows for key in row):
            types[key] = _widened(types.get(key, pa.null()), [row.get(key) for row in rows])
    return pa.schema({k: pa.string() if t == pa.null() else t for k, t in types.items()}), n_rows


def json_batches(path: Path, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    for rows in _objects(path):
        columns = []
        for field in schema:
            values = [row.get(field.name) for row in rows]
            if field.type == pa.string():
                values = [v if v is None or type(v) is str else _as_text(v) for v in values]
            columns.append(pa.array(values, field.type))
        yield pa.record_batch(columns, schema=schema)


def _as_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _widened(known: pa.DataType, values: list[Any]) -> pa.DataType:
    kinds = set(map(type, values)) - {type(None)}
    if dict in kinds or (len(kinds) > 1 and kinds != {int, float}):
        return pa.string()
    try:
        schemas = [pa.schema({"": known}), pa.schema({"": pa.array(values).type})]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except _MISFITS:
        return pa.string()


def _objects(path: Path) -> Iterator[list[dict[str, Any]]]:
    with open_text(path, find_encoding(path, None)) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        while batch := list(islice(lines, _BATCH_ROWS)):
            yield [_object(path, number, line) for number, line in batch]


def _object(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
        if not isinstance(row, dict):
            raise ValueError("not an object")
        if "\\ud" in line or "\\uD" in line:
            _as_text(row).encode()  # Half a surrogate pair is valid JSON, but not text.
    except ValueError as error:
        raise FastclozeError(
            f"{path}, line {number:,}: {getattr(error, 'msg', error)}. "
            "JSON Lines needs one whole object on each line."
        ) from None
    return row
