"""Read an .xlsx sheet as text. A sheet has at most about a million rows, so it is held whole.

openpyxl is used, though fastexcel is faster. To fastexcel, a formula with no stored result and an
error such as #N/A are both empty cells, so a broken sheet could not be told.
"""

import datetime
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from fastcloze.errors import FastclozeError, Option, first_line, log
from fastcloze.tables.read.columns import WantedColumn, distinct_names, find_column, fold
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.reader import HEADER_SEARCH_LINES, Reader

# A workbook escapes control characters and surrogate pairs, as in _x000D_. Anything else of that
# shape, such as _x1024_, is the user's own text: openpyxl has already unescaped the underscores.
_ESCAPED = re.compile("_x00[01][0-9A-F]_|_xD[89AB][0-9A-F]{2}__xD[C-F][0-9A-F]{2}_")
_MOST_EMPTY_COLUMNS = 20  # If more columns than this have no name and no cell, they are left out.


def read_workbook(path: Path, options: ReadOptions, wanted: Sequence[WantedColumn]) -> Reader:
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            return _read(path, file, options, [column.name for column in wanted])
    except FastclozeError:
        raise
    except Exception as error:
        raise FastclozeError(
            f"Cannot read {path} as an .xlsx workbook ({first_line(error)}).",
            "Save the table again as .xlsx or CSV (UTF-8), or unpack the archive.",
        ) from error


def _read(path: Path, file: Any, options: ReadOptions, wanted: Collection[str]) -> Reader:
    from openpyxl import load_workbook

    with closing(load_workbook(file, read_only=True, data_only=True)) as book:
        sheet, top = _find_table(path, book, options, wanted if options.header else ())
        rows = list(islice(_rows(sheet), top, None))
    where = f"{path}, sheet {sheet.title!r}"
    if any(None in row for row in rows):
        with closing(load_workbook(file, read_only=True)) as book:
            _require_results(where, islice(_rows(book[sheet.title]), top, None), rows, top)
    if not rows:
        raise FastclozeError(f"{where} is empty. It needs a header row and rows.")

    # Only the filled cells are kept, since one stray cell can make a sheet 16,384 columns wide.
    top_row, *body = (
        {at: text for at, cell in enumerate(row) if cell is not None and (text := _text(cell))}
        for row in rows
    )
    if not options.header:
        top_row, body = {}, [top_row, *body]
    filled, n_given = set(top_row).union(*body), len(body)
    header = [top_row.get(at, "").strip() for at in range(max(filled, default=-1) + 1)]
    for name in wanted:
        find_column(header, name)  # Refuse a wanted name that stands twice in the header.
    if top and options.skip_rows is None:
        log.warning(f"{where}: the header is taken from row {top + 1}.")
    body = [row for row in body if "".join(row.values()).strip()]
    if n_empty := n_given - len(body):
        log.warning(f"{where}: {n_empty:,} rows with no text in any cell are passed over.")
    columns = {at: pa.array([row.get(at, "") for row in body], pa.string()) for at in filled}
    names, empty = distinct_names(header), pa.repeat("", len(body))

    is_sparse = len(header) - len(filled) > _MOST_EMPTY_COLUMNS
    kept = sorted(filled) if is_sparse else range(len(header))
    table = pa.table({names[at]: columns.get(at, empty) for at in kept})
    return Reader(
        table.schema,
        len(body),
        lambda: iter([table]),
        f"{sheet.title} {top}{'' if options.header else ' no header'}",
        is_untyped=True,
    )


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # Some programs state a sheet's size wrongly, which would drop rows.
    return iter(sheet.iter_rows(values_only=True))


def _find_table(
    path: Path, book: Any, options: ReadOptions, wanted: Collection[str]
) -> tuple[Any, int]:
    """Find the sheet and the row whose cells name the wanted columns."""
    sheets = [sheet for sheet in book.worksheets if options.sheet in {None, sheet.title}]
    if not sheets:
        names = ", ".join(map(repr, book.sheetnames))
        raise FastclozeError(
            f"{path} has no sheet {options.sheet!r}.", f"Give {Option('sheet')} one of {names}."
        )
    first = options.skip_rows or 0
    last = HEADER_SEARCH_LINES if options.skip_rows is None else first + 1
    tables = []
    for sheet in sheets:
        heads = ({fold(_text(cell)) for cell in row} for row in islice(_rows(sheet), first, last))
        tops = [at for at, head in enumerate(heads, first) if set(map(fold, wanted)) <= head]
        tables += [(sheet, top) for top in tops[:1]]
    if len(tables) > 1:
        names = ", ".join(repr(sheet.title) for sheet, _ in tables)
        raise FastclozeError(
            f"{path} has such a table in the sheets {names}.", f"Pick with {Option('sheet')}."
        )
    if not tables and (len(sheets) > 1 or options.skip_rows is None):
        log.warning(
            f"{path}: no row has the needed names. {Option('sheet')} and {Option('skip_rows')} "
            "pick the header."
        )
    return tables[0] if tables else (sheets[0], first)


def _require_results(
    where: str, written: Iterator[tuple[Any, ...]], rows: list[tuple[Any, ...]], top: int
) -> None:
    """Refuse a column in which no formula has a stored result, as when a script wrote the file.

    A single empty result is allowed, because a formula may give empty text.
    """
    has_result: dict[int, bool] = {}
    first_row: dict[int, int] = {}
    for number, (formulas, values) in enumerate(zip(written, rows, strict=True), top + 1):
        for at, (formula, value) in enumerate(zip(formulas, values, strict=True)):
            if formula != value:
                has_result[at] = has_result.get(at, False) or value is not None
                first_row.setdefault(at, number)
    if lacking := [at for at, has in has_result.items() if not has]:
        at = lacking[0]
        raise FastclozeError(
            f"{where}, row {first_row[at]:,}: the formulas of column {at + 1} have no stored "
            "results.",
            "Open the workbook in a spreadsheet, and save it with their values.",
        )


def _unescaped(match: re.Match[str]) -> str:
    return bytes.fromhex(re.sub("[_x]", "", match[0])).decode("utf-16-be")


def _text(value: Any) -> str:
    if isinstance(value, str):
        return _ESCAPED.sub(_unescaped, value) if "_x" in value else value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else str(value)
