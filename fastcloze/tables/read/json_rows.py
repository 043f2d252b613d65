"""Read JSON Lines, and a JSON file that is one array of objects.

Python's parser reads the rows, and Arrow finds each key's type. The readers of Arrow and polars
would change the user's values: one turns "2020-01-01" into a date, and the other drops a repeated
key, turns half a surrogate pair into NUL, and refuses the NaN that Python writes.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from fastcloze.errors import FastclozeError, first_line
from fastcloze.tables.read.columns import WantedColumn, distinct_names, fold
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.reader import (
    Batches,
    Reader,
    find_encoding,
    in_batches,
    open_text,
    read_lines,
)
from fastcloze.tables.read.schemas import spelled_as

_MAX_LIST_DEPTH = 40  # Parquet's readers refuse a column whose lists go much deeper.
_TEXT_LIST = pa.list_(pa.string())
_NESTED = pa.struct([])  # This stands for objects, and for lists that have no one type.
_HINT = 'Give one object on each line, or one array of objects (in pandas, orient="records").'


class _Number(float):
    """A number that remembers its spelling (2.50), in case its column turns out to be text."""

    def __init__(self, text: str) -> None:
        self.text = text


def read_json(path: Path, options: ReadOptions, wanted: Sequence[WantedColumn]) -> Reader:
    encoding = find_encoding(path, options.encoding)
    kinds = {fold(column.name): column.kind for column in wanted}
    types, n_rows = defaultdict[str, set[pa.DataType]](set), 0
    # Keys that differ only in case are one column, unless an object has both, as it may n and N.
    in_one_object: set[str] = set()
    too_long_for_floats: set[str] = set()
    for rows in _batches_of_rows(path, encoding):
        n_rows += len(rows)
        for key in dict.fromkeys(key for row in rows for key in row):
            values = [row.get(key) for row in rows]
            types[key].add(of_batch := _type_of(values, kinds.get(fold(key))))
            if of_batch == pa.int64() and max(map(abs, filter(None, values)), default=0) > 2**53:
                too_long_for_floats.add(key)
        for together in set(map(tuple, rows)):
            in_one_object |= {name for name, n in Counter(map(fold, together)).items() if n > 1}
    spellings = defaultdict[str, list[str]](list)
    for key in types:
        spellings[key if fold(key) in in_one_object else fold(key)].append(key)
    schema = pa.schema([])
    for keys in spellings.values():
        of_values = set().union(*(types[key] for key in keys))
        if kind := kinds.get(fold(keys[0])):
            _require_plain(f"{path}: {keys[0]!r}", of_values - {pa.null()}, kind)
        common = _common_type(of_values)
        is_inexact = common == pa.float64() and too_long_for_floats & set(keys)
        schema = schema.append(pa.field(keys[0], pa.string() if is_inexact else common))

    def batches(whole: pa.Schema = schema) -> Batches:
        """A key that is text in the `whole` input keeps its spelling in every file."""
        texts = {field.name for field in whole if field.type == pa.string()}
        names = spelled_as(whole.names, distinct_names(schema.names))
        for rows in _batches_of_rows(path, encoding):
            columns = {}
            for field, name, keys in zip(schema, names, spellings.values(), strict=True):
                values = [row.get(keys[0]) for row in rows]
                for key in keys[1:]:
                    values = [row.get(key, value) for row, value in zip(rows, values, strict=True)]
                columns[field.name] = _array(values, pa.string() if name in texts else field.type)
            yield pa.table(columns) if columns else pa.table({"": pa.nulls(len(rows))}).select([])

    return Reader(schema, n_rows, batches, encoding, batches_in_schema=batches)


def _common_type(types: Collection[pa.DataType]) -> pa.DataType:
    """Return the type that holds the values of all these types. If none does, they become text."""
    with suppress(pa.ArrowException):
        schemas = [pa.schema({"": kind}) for kind in types]
        common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        return pa.string() if "struct" in str(common) else common
    return pa.string()


def _type_of(values: list[Any], kind: str | None) -> pa.DataType:
    """Return the type of one key's values. A column that is scored or grouped by is mostly text."""
    classes = set(map(type, values)) - {type(None)}
    if kind == "list" and classes == {list}:
        items = {type(item) for value in values for item in value or ()}
        return _NESTED if items & {list, dict} else _TEXT_LIST
    other = _NESTED if classes & {list, dict} else pa.string()
    if (kind and classes and (kind, classes) != ("key", {int})) or (
        bool in classes and classes != {bool}
    ):
        return other
    with suppress(pa.ArrowException, OverflowError):
        inferred = pa.array(values).type
        return inferred if str(inferred).count("list<") <= _MAX_LIST_DEPTH else other
    return other


def _require_plain(where: str, types: set[pa.DataType], kind: str) -> None:
    if kind == "list" and (_NESTED in types or len(types) > 1):
        cause = f"{where} mixes lists with texts, or holds nested values."
        raise FastclozeError(cause, "Give a list of texts in every row.")
    if _NESTED in types:
        raise FastclozeError(f"{where} holds a list or an object.", "Give one text in each row.")


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    if kind == pa.string():
        values = [value if type(value) is str else _as_text(value) for value in values]
    elif kind == _TEXT_LIST:
        values = [value and list(map(_as_text, value)) for value in values]
    return pa.array(values, kind)


def _as_text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return value.text if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)


def _batches_of_rows(path: Path, encoding: str) -> Iterator[list[dict[str, Any]]]:
    with open_text(path, encoding) as file:
        if (start := file.read(4096)).lstrip().startswith("["):
            yield from in_batches(_parse(path, 1, start + file.read()), len)
            return
    lines = (pair for pair in enumerate(read_lines(path, encoding), 1) if pair[1].strip())
    for batch in in_batches(lines, lambda pair: len(pair[1])):
        yield [_parse(path, number, line, is_array=False)[0] for number, line in batch]


def _parse(path: Path, line: int, text: str, *, is_array: bool = True) -> list[dict[str, Any]]:
    """Return the rows in a text that begins on this line of the file."""

    def refusal(cause: str, hint: str) -> FastclozeError:
        where = path if is_array else f"{path}, line {line:,}"
        return FastclozeError(f"{where}: {cause}.", hint)

    try:
        rows: list[Any] = _DECODER.decode(text) if is_array else [_DECODER.decode(text)]
        if "\\ud" in text or "\\uD" in text:  # Half a surrogate pair is valid JSON, but not text.
            json.dumps(rows, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        if text.strip() == "{" and line == 1:
            raise FastclozeError(f"{path} is one JSON object, not a list of rows.", _HINT) from None
        line = error.lineno if is_array else line
        raise FastclozeError(f"{path}, line {line:,}: {error.msg}.", _HINT) from None
    except RecursionError:
        raise refusal("this is nested too deeply", "Store it as text.") from None
    except ValueError as error:
        raise refusal(first_line(error), "Mend that value.") from None
    for row in rows:
        if type(row) is not dict:
            raise refusal("a row is not an object", _HINT)
    return rows


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {key!r} stands twice in one object")
    return row


_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats,
    parse_float=_Number,
    parse_constant=lambda name: None if name == "NaN" else _Number(name),  # pandas' missing value.
)
