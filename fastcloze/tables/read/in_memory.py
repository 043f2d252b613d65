"""Take data in memory as people give it: a table, a list of sentences, or a dict of values."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from typing import Any

import pyarrow as pa

from fastcloze.errors import FastclozeError, first_line, log
from fastcloze.paths import as_glob
from fastcloze.tables.read.formats import TABLE_SUFFIXES

Data = Any  # A path, several paths, a polars, pandas or Arrow table, or a dict of columns.

_TABLE_NAME = re.compile(rf"^\w+://|\w({'|'.join(map(re.escape, TABLE_SUFFIXES))})$", re.I)
_WITH_FOLDER = re.compile(r"[^<]*/[^<]*(?<![.?!])")  # With a slash, but no tag or sentence's end.


def to_arrow(data: Data) -> pa.Table:
    def column(name: str, values: Any) -> pa.Array:
        """NaN becomes null. Mixed types, huge integers and pd.cut's bins become text."""
        if isinstance(values, str):
            raise TypeError(f"{name!r} must be a list of values")
        with suppress(pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
            kind = (array := pa.array(values, from_pandas=True)).type
            if "pandas." not in str(kind) or _is_pandas_type(kind):
                return array
        log.warning(f"The column {name!r} has no one plain type, so it is kept as text.")
        return pa.array([None if is_missing(v) else str(v) for v in values], pa.string())

    library = type(data).__module__.partition(".")[0]
    try:
        if library == "polars":
            return data.lazy().collect().to_arrow()
        if library == "pandas":
            has_index = any(name is not None for name in data.index.names)
            frame = data.reset_index(allow_duplicates=True) if has_index else data
            arrays = [column(str(name), values) for name, values in frame.items()]
            return pa.table(arrays, names=list(map(str, frame.columns)))
        if isinstance(data, list):
            keys = dict.fromkeys(key for row in data for key in row)
            data = {key: [row.get(key) for row in data] for key in keys}
        if isinstance(data, dict):
            return pa.table({key: column(key, values) for key, values in data.items()})
        return pa.table(data)
    except (pa.ArrowException, TypeError, ValueError, AttributeError) as error:
        raise FastclozeError(
            f"Cannot read this {type(data).__name__} as a table ({first_line(error)}).",
            "Give a path, or a polars, pandas or Arrow table whose columns each hold one type.",
        ) from error


def _is_pandas_type(kind: pa.DataType) -> bool:
    return str(getattr(kind, "extension_name", "")).startswith("pandas.")


def is_missing(value: object) -> bool:
    """Whether a value is None, NaN, NaT or pandas' NA."""
    if value is None or type(value).__name__ == "NAType":
        return True
    return not isinstance(value, Sized) and bool(value != value)


def as_table(data: Data, text_column: str | None, right_call: str) -> Data:
    """Whatever already is a table or names files is returned as it is.

    A list of sentences becomes `text_column`, where the method has one. `right_call` is shown to
    someone who gives text where a path is due, with {} standing for that text.
    """
    data = _without_datasets(data)
    if isinstance(data, Iterator) and not hasattr(data, "__arrow_c_stream__"):
        data = list(data)  # The input is read more than once.
    if isinstance(data, dict):
        return _with_single_values_repeated(data)
    if isinstance(data, str):
        _require_a_path(data, right_call)
        return data
    is_series = type(data).__name__ == "Series" or getattr(data, "ndim", None) == 1
    if not (isinstance(data, list | tuple) or is_series):
        return data
    texts = [None if is_missing(text) else text for text in data]
    filled = [text for text in texts if text is not None]
    if not all(isinstance(text, str) for text in filled):
        return data
    if not is_series and filled and _are_paths(filled, text_column):
        return data
    if text_column is None:
        for text in filled[:1]:
            _require_a_path(text, right_call)
        return data
    return {text_column: texts}


def _without_datasets(data: Data) -> Data:
    """Take the rows out of a Hugging Face dataset, or out of one of its columns."""
    if not type(data).__module__.startswith("datasets."):
        return data
    if isinstance(data, dict):
        splits = ", ".join(map(repr, data))
        raise FastclozeError(
            f"This dataset has the splits {splits}.", "Give one, as in data[NAME]."
        )
    if not (hasattr(data, "with_format") and hasattr(data, "num_rows")):
        return list(data)
    is_transformed = data.format["type"] == "custom"
    table = to_arrow(list(data)) if is_transformed else data.with_format("arrow")[:]
    for at, name in enumerate(table.column_names):
        if labels := getattr(data.features.get(name), "names", None):  # It stores their numbers.
            names = [labels[n] if n in range(len(labels)) else None for n in table[at].to_pylist()]
            table = table.set_column(at, name, [names])
    return table


def _exists(text: str) -> bool:
    """Unlike pathlib, these two functions accept a text that is too long to be a name."""
    if os.path.lexists(text):
        return True
    return "/" in text and "\0" not in text and bool(glob.glob(as_glob(text)))  # noqa: PTH207


def _are_paths(texts: list[str], text_column: str | None) -> bool:
    """A mistyped path must be an error, and not be scored as text. In doubt, the user is asked."""
    if all(map(_exists, texts)):
        return True
    if any(map(_TABLE_NAME.search, texts)):
        absent = (text for text in texts if not (re.search(r"://|[*?[]", text) or _exists(text)))
        if text_column and (first := next(absent, None)) is not None:
            raise _path_or_text(first, text_column)
        return True
    has_sentence = any(" " in text and not _WITH_FOLDER.fullmatch(text) for text in texts)
    is_one_word = len(texts) == 1 and re.fullmatch(r"[\w-]+", texts[0], re.ASCII)
    doubtful = (t for t in texts if _WITH_FOLDER.fullmatch(t) or (t.strip(".") and _exists(t)))
    if not has_sentence and (is_one_word or any(doubtful)) and text_column:
        raise _path_or_text(next(text for text in texts if not _exists(text)), text_column)
    return False


def _path_or_text(absent: str, text_column: str) -> FastclozeError:
    return FastclozeError(
        f"{absent!r} does not exist.",
        f'Check the path, or if this list holds texts, give it as {{"{text_column}": [...]}}.',
    )


def _require_a_path(text: str, right_call: str) -> None:
    if " " in text.strip() and not (_TABLE_NAME.search(text) or _exists(text)):
        shown = repr(text if len(text) <= 60 else f"{text[:57]}...")
        raise FastclozeError(
            f"A string is taken as a path, and {shown} does not exist.",
            f"To give text, write {right_call.replace('{}', shown)}.",
        )


def _with_single_values_repeated(columns: dict[str, object]) -> dict[str, object]:
    def is_single(value: object) -> bool:
        return isinstance(value, str | bytes) or not isinstance(value, Iterable | Sized)

    lengths = [len(v) for v in columns.values() if isinstance(v, Sized) and not is_single(v)]
    count = max(lengths, default=1)
    return {name: [v] * count if is_single(v) else v for name, v in columns.items()}
