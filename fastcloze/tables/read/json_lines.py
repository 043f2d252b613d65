"""Read JSON Lines, and a JSON file that is one array of objects.

Arrow's own reader is not used: it turns strings that look like dates into dates, and it refuses a
key whose values differ in type.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from fastcloze.errors import FastclozeError
from fastcloze.tables.read.columns import WantedColumn, distinct_names, fold
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.reader import (
    Batches,
    Reader,
    find_encoding,
    in_batches,
    open_bytes,
    open_text,
    read_lines,
)
from fastcloze.tables.read.schemas import spelled_as

MAX_LIST_DEPTH = 40  # Parquet's readers refuse a column whose lists go much deeper.
MAX_DEPTH = 200  # For objects, which are kept as text.
_TOO_DEEP = (
    f"this is nested too deeply. The limits are {MAX_LIST_DEPTH} lists directly inside each other, "
    f"and {MAX_DEPTH} levels in all. Store the value as text"
)
_MAX_OBJECT_BYTES = 256 << 20
_SPACE = re.compile(r"\s*")
_TEXT_LIST = pa.list_(pa.string())


class _Number(float):
    """A number that remembers its spelling (2.50), in case its column turns out to be text."""

    def __init__(self, text: str) -> None:
        self.text = text


class _RefusedError(Exception):
    """A row is valid JSON, but cannot be kept as it is."""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise _RefusedError(f"the key {key!r} stands twice in one object. Remove or rename one")
    return row


_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats,
    parse_float=_Number,
    parse_constant=lambda name: None if name == "NaN" else _Number(name),  # pandas' missing value.
)


def read_json_lines(path: Path, options: ReadOptions, wanted: Sequence[WantedColumn]) -> Reader:
    encoding = find_encoding(path, options.encoding)
    kinds = {fold(column.name): column.kind for column in wanted}
    types, n_rows = _find_types(path, encoding, kinds)
    null_keys = {key for key, kind in types.items() if kind == pa.null()}
    # These are read as text. `source` converts one that holds integers in all the input's files.
    group_keys = {key for key in types if kinds.get(fold(key)) == "key"}
    integer_keys = {key for key in group_keys if types[key] == pa.int64()}
    as_text = null_keys | group_keys
    schema = pa.schema({key: pa.string() if key in as_text else types[key] for key in types})

    def batches(common: pa.Schema = schema) -> Batches:
        """A key that is text in the whole input keeps its spelling in every file."""
        texts = {field.name for field in common if field.type == pa.string()}
        names = spelled_as(common.names, distinct_names(schema.names))
        for rows in _objects(path, encoding):
            columns = {}
            for field, name in zip(schema, names, strict=True):
                values, kind = [row.get(field.name) for row in rows], field.type
                if kind == pa.string() or name in texts:
                    values = [v if type(v) is str else _as_text(v) for v in values]
                    kind = pa.string()
                elif kinds.get(fold(field.name)) == "list":
                    values = [v and list(map(_as_text, v)) for v in values]
                columns[field.name] = pa.array(values, kind)
            yield pa.table(columns) if columns else pa.table({"": pa.nulls(len(rows))}).select([])

    reader = Reader(schema, n_rows, batches, encoding, json_batches=batches)
    return replace(reader, null_keys=null_keys, integer_keys=integer_keys)


def _find_types(
    path: Path, encoding: str, kinds: Mapping[str, str]
) -> tuple[dict[str, pa.DataType], int]:
    """Find a type for each key that holds all its values, or else text, and count the rows.

    `kinds` has the kind of each wanted column, by its folded name.
    """
    types: dict[str, pa.DataType] = {}
    n_rows = 0
    for rows in _objects(path, encoding):
        n_rows += len(rows)
        for key in dict.fromkeys(key for row in rows for key in row):
            values = [row.get(key) for row in rows]
            kind, known = kinds.get(fold(key)), types.get(key, pa.null())
            if kind == "list":
                types[key] = _text_or_list(f"{path}: {key!r}", known, values)
            elif kind and {list, dict} & set(map(type, values)):
                raise FastclozeError(
                    f"{path}: {key!r} holds a list or an object. Give one text in each row."
                )
            else:
                types[key] = pa.string() if kind == "text" else _promoted(known, values)
    return types, n_rows


def _text_or_list(where: str, known: pa.DataType, values: list[Any]) -> pa.DataType:
    """Return the type of a `list` column, whose rows must all be texts or all be lists of texts."""
    types = {_TEXT_LIST if type(v) is list else pa.string() for v in values if v is not None}
    types |= {known} - {pa.null()}
    items = (item for value in values for item in (value if type(value) is list else [value]))
    if len(types) > 1 or {list, dict} & set(map(type, items)):
        raise FastclozeError(
            f"{where} mixes lists with texts, or holds nested values. Give a list of texts in "
            "every row."
        )
    return types.pop() if types else pa.null()


def _as_text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return value.text if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)


def _promoted(known: pa.DataType, values: list[Any]) -> pa.DataType:
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) > 1 and kinds != {int, _Number}:
        return pa.string()
    try:
        if "struct" in str(inferred := pa.array(values).type):
            return pa.string()
        schemas = [pa.schema({"": known}), pa.schema({"": inferred})]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowException, OverflowError):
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
            # Half a surrogate pair is valid JSON, but not text.
            json.dumps(row, ensure_ascii=False).encode()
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
