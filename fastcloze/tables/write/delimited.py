"""CSV and TSV output that a spreadsheet cannot take for formulas."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path

from fastcloze.errors import Option, log
from fastcloze.files import atomic
from fastcloze.lazy import pl
from fastcloze.paths import AnyPath
from fastcloze.tables.portable import as_json

_FORMULA = r"^\s*[=+\-@](?s:.)"
_NUMBER = r"^\s*[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s*$"


def write_delimited(
    path: AnyPath, frames: Iterable[pl.DataFrame], *, escape: bool = True, into: Path | None = None
) -> None:
    """Write a file that appears only when it is whole, or write `into` the caller's stand-in."""
    separator = "\t" if path.suffix.lower() == ".tsv" else ","
    n_escaped = 0

    def escaped(column: pl.Series) -> pl.Series:
        nonlocal n_escaped
        if not escape or column.dtype != pl.String:
            return column
        formulas = is_formula(column)
        n_escaped += int(formulas.sum())
        return ("'" + column).zip_with(formulas, column)

    with nullcontext(into) if into else atomic(path) as temporary, temporary.open("wb") as file:
        for number, frame in enumerate(frames):
            if number == 0:
                names = escaped(pl.Series(frame.columns))
            # polars would take a name such as ^a$ for a pattern.
            columns = [escaped(_flat(column.alias("cells"))) for column in frame]
            flat = pl.DataFrame(dict(zip(names, columns, strict=True)))
            # Given the file itself, polars 1 says nothing if its last bytes find the disk full.
            file.write(flat.write_csv(separator=separator, include_header=number == 0).encode())
    if n_escaped:
        log.warning(
            f"{path}: {n_escaped:,} cells that a spreadsheet would run as formulas now begin with "
            f"an apostrophe. {Option('escape', False)} leaves them as they are, and so does "
            "parquet."
        )


def _flat(column: pl.Series) -> pl.Series:
    """Lists become JSON, and whatever else CSV has no form for becomes text."""
    if column.dtype.is_nested():
        # In a shard, a vector that is null is stored as a list of nulls.
        absent = [None] * column.dtype.size if isinstance(column.dtype, pl.Array) else None
        cells = [None if cell == absent else as_json(cell) for cell in column.to_list()]
        return pl.Series(column.name, cells, pl.String)
    if column.dtype == pl.Binary:
        return column.bin.encode("hex")
    if column.dtype == pl.Duration:
        return column.dt.to_string()
    return column.cast(pl.String) if column.dtype in (pl.Categorical, pl.Enum) else column


def is_formula(column: pl.Series) -> pl.Series:
    return (column.str.contains(_FORMULA) & ~column.str.contains(_NUMBER)).fill_null(False)
