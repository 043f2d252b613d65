"""Read JSON Lines, and a JSON file that is one array of objects.

Arrow's own reader is not used: it turns strings that look like dates into dates, and it refuses a
key whose values differ in type.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from fastcloze.errors import FastclozeError
from fastcloze.tables.read.columns import fold
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.reader import Batches, Reader, in_batches, open_bytes
from fastcloze.tables.read.text import find_encoding, open_text, read_lines

MAX_LIST_DEPTH = 40  # Parquet's readers refuse a column whose lists go much deeper.
MAX_DEPTH = 200  # For objects, which are kept as text.
_TOO_DEEP = (
    f"this is nested too deeply. The limits are {MAX_LIST_DEPTH} lists directly inside each other, "
    f"and {MAX_DEPTH} levels in all. Store the value as text"
)
_MAX_OBJECT_BYTES = 256 << 20
_SPACE = re.compile(r"\s*")
_MISFITS = (pa.ArrowException, OverflowError)


class _Number(float):
    """A number that remembers its spelling (2.50), in case its column turns out to be text."""

    def __init__(self, text: str) -> None:
        self.text = text


class _RefusedError(Exception):
    """A row is valid JSON, but cannot be kept as it is."""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise _RefusedError(f"the key {key!r} stands twice in one object. Remove or rename one")
    return found


_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats,
    parse_float=_Number,
    parse_constant=lambda name: None if name == "NaN" else _Number(name),  # pandas' missing value.
)


def read_json_lines(path: Path, options: ReadOptions, wanted: Collection[str]) -> Reader:
    encoding = find_encoding(path, options.encoding)
    types, n_rows = _find_types(path, encoding, wanted)
    null_keys = {key for key, kind in types.items() if kind == pa.null()}

    def schema(text_keys: Collection[str]) -> pa.Schema:
        as_text = {*null_keys, *text_keys}
        return pa.schema({k: pa.string() if k in as_text else t for k, t in types.items()})

    def batches(text_keys: Collection[str] = ()) -> Batches:
        return _batches(path, encoding, schema(text_keys))

    return Reader(
        schema(()), n_rows, batches, encoding, with_text_keys=batches, null_keys=null_keys
    )


def _find_types(
    path: Path, encoding: str, wanted: Collection[str]
) -> tuple[dict[str, pa.DataType], int]:
    """Find a type for each key that holds all its values, and count the rows.

    The wanted keys are always text, and so is a key whose values share no type.
    """
    types: dict[str, pa.DataType] = {}
    n_rows = 0
    for rows in _objects(path, encoding):
        n_rows += len(rows)
        for key in dict.fromkeys(key for row in rows for key in row):
            values = [row.get(key) for row in rows]
            if fold(key) not in map(fold, wanted):
                types[key] = _widened(types.get(key, pa.null()), values)
            elif {list, dict} & set(map(type, values)):
                raise FastclozeError(
                    f"{path}: {key!r} holds a list or an object. Give one text in each row."
                )
            else:
                types[key] = pa.string()
    return types, n_rows


def _batches(path: Path, encoding: str, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    for rows in _objects(path, encoding):
        columns = []
        for field in schema:
            values = [row.get(field.name) for row in rows]
            if field.type == pa.string():
                values = [v if v is None or type(v) is str else _as_text(v) for v in values]
            columns.append(pa.array(values, field.type))
        no_columns = pa.record_batch({"": pa.nulls(len(rows))}).select([])
        yield pa.record_batch(columns, schema=schema) if columns else no_columns


def _as_text(value: object) -> str:
    return value.text if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)


def _widened(known: pa.DataType, values: list[Any]) -> pa.DataType:
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) > 1 and kinds != {int, _Number}:
        return pa.string()
    try:
        if "struct" in str(found := pa.array(values).type):
            return pa.string()
        schemas = [pa.schema({"": known}), pa.schema({"": found})]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except _MISFITS:
        return pa.string()


def _objects(path: Path, encoding: str) -> Iterator[list[dict[str, Any]]]:
    with open_text(path, encoding) as file:
        is_array = file.read(4096).lstrip().startswith("[")
    lines = (pair for pair in enumerate(read_lines(path, encoding), 1) if pair[1].strip())
    texts = _array_items(path, encoding) if is_array else lines
    for batch in in_batches(texts, lambda pair: len(pair[1])):
        yield [_object(path, number, line) for number, line in batch]


def _array_items(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield the text of each item of an array, with the number of the line on which it begins."""
    with open_text(path, encoding) as file:
        text = file.read()

    def past_space(at: int) -> int:
        return match.end() if (match := _SPACE.match(text, at)) else at

    decoder, line, counted = json.JSONDecoder(), 1, 0
    at = past_space(text.index("[") + 1)
    try:
        while not text.startswith("]", at):
            line, counted = line + text.count("\n", counted, at), at
            end = decoder.raw_decode(text, at)[1]
            yield line, text[at:end]
            at = past_space(end)
            if not text.startswith((",", "]"), at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
            at = past_space(at + (text[at] == ","))
        if (end := past_space(at + 1)) < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except RecursionError:
        raise FastclozeError(f"{path}, line {line:,}: {_TOO_DEEP}.") from None
    except json.JSONDecodeError as error:
        raise FastclozeError(
            f"{path}, line {error.lineno:,}: {error.msg}. Give one array of objects, or JSON Lines."
        ) from None


def _is_too_deep(row: dict[str, Any]) -> bool:
    level: list[tuple[Any, int]] = [(row, 0)]  # Each has the number of lists directly around it.
    for _ in range(MAX_DEPTH + 1):
        level = [
            (inner, n_lists + 1 if type(inner) is list else 0)
            for outer, n_lists in level
            for inner in (outer.values() if type(outer) is dict else outer)
            if type(inner) in (list, dict)
        ]
        if not level or max(n_lists for _, n_lists in level) > MAX_LIST_DEPTH:
            break
    return bool(level)


def _keys_of_a_whole_object(path: Path) -> str | None:
    """Name the first few keys, if the whole file is one valid object."""
    with open_bytes(path) as file, suppress(ValueError, RecursionError):
        return ", ".join(map(repr, list(json.loads(file.read(_MAX_OBJECT_BYTES)))[:5]))
    return None


def _object(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        row = _DECODER.decode(line)
        if not isinstance(row, dict):
            raise ValueError("not an object")
        if line.count("[") + line.count("{") > MAX_LIST_DEPTH and _is_too_deep(row):
            raise _RefusedError(_TOO_DEEP)
        if "\\ud" in line or "\\uD" in line:
            _as_text(row).encode()  # Half a surrogate pair is valid JSON, but not text.
    except RecursionError:
        raise FastclozeError(f"{path}, line {number:,}: {_TOO_DEEP}.") from None
    except _RefusedError as error:
        raise FastclozeError(f"{path}, line {number:,}: {error}.") from None
    except ValueError as error:
        if keys := _keys_of_a_whole_object(path) if line.lstrip().startswith("{") else None:
            raise FastclozeError(
                f"{path} is one JSON object, with the keys {keys}, and not a list of rows. Give an "
                'array with an object for each row (in pandas, orient="records"), or JSON Lines.'
            ) from None
        raise FastclozeError(
            f"{path}, line {number:,}: {getattr(error, 'msg', error)}. "
            "JSON Lines needs one whole object on each line."
        ) from None
    return row
