"""Read an .xlsx sheet as text. A sheet has at most about a million rows, so it is held whole.

openpyxl is used, though fastexcel is faster. To fastexcel, a formula with no stored result and an
error such as #N/A are both empty cells, so a broken sheet could not be told.
"""

import datetime
import re
import warnings
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import count, islice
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
_PART_ROWS = 4096

Cells = dict[int, Any]  # A row's values by their columns, from 0.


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
        rows = _Rows(islice(_rows(sheet), top, None), top, has_header=options.header)
    where = f"{path}, sheet {sheet.title!r}"
    if rows.valueless:
        with closing(load_workbook(file, read_only=True)) as book:
            _require_results(
                where, islice(_rows(book[sheet.title], "data_type"), top, None), rows.valueless, top
            )
    if not rows.n_read:
        raise FastclozeError(f"{where} is empty. It needs a header row and rows.")

    filled = rows.filled
    header = [rows.header.get(at, "").strip() for at in range(max(filled, default=-1) + 1)]
    for name in wanted:
        find_column(header, name)  # Refuse a wanted name that stands twice in the header.
    if top and options.skip_rows is None:
        log.warning(f"{where}: the header is taken from row {top + 1}.")
    if n_empty := rows.n_read - options.header - rows.n_kept:
        log.warning(f"{where}: {n_empty:,} rows with no text in any cell are passed over.")

    names, is_sparse = distinct_names(header), len(header) - len(filled) > _MOST_EMPTY_COLUMNS
    kept = sorted(filled) if is_sparse else range(len(header))
    table = pa.table({names[at]: rows.column(at) for at in kept})
    return Reader(
        table.schema,
        rows.n_kept,
        lambda: iter([table]),
        f"{sheet.title} {top}{'' if options.header else ' no header'}",
        is_untyped=True,
    )


def _rows(sheet: Any, part: str = "value") -> Iterator[Cells]:
    """Yield only the cells that the file has. openpyxl would fill each row up to its last cell,
    which one stray cell can put in column 16,384."""
    sheet.reset_dimensions()  # Some programs state a sheet's size wrongly, which would drop rows.
    sheet._get_row = lambda cells, *_: [(cell["column"] - 1, cell[part]) for cell in cells]
    return map(dict, sheet.iter_rows(values_only=True))


class _Rows:
    """A sheet's rows as text, which go into Arrow some at a time."""

    def __init__(self, rows: Iterator[Cells], top: int, *, has_header: bool) -> None:
        self.n_read = self.n_kept = 0
        self.filled: set[int] = set()  # The columns that have any text.
        # By column, the rows whose cell has no value: it has only a style, or is a formula.
        self.valueless: dict[int, array[int]] = defaultdict(partial(array, "i"))
        texts = map(self._texts, count(top + 1), rows)
        self.header = next(texts, {}) if has_header else {}
        body = (row for row in texts if "".join(row.values()).strip())
        self._parts: list[tuple[int, dict[int, pa.Array]]] = []
        while some := list(islice(body, _PART_ROWS)):
            columns = {at: [row.get(at, "") for row in some] for at in set().union(*some)}
            self._parts.append(
                (len(some), {at: pa.array(c, pa.string()) for at, c in columns.items()})
            )
            self.n_kept += len(some)

    def _texts(self, number: int, cells: Cells) -> dict[int, str]:
        for at, value in cells.items():
            if value is None:
                self.valueless[at].append(number)
        texts = {at: text for at, value in cells.items() if (text := _text(value))}
        self.filled.update(texts)
        self.n_read += 1
        return texts

    def column(self, at: int) -> pa.ChunkedArray:
        parts = [columns.get(at, pa.repeat("", size)) for size, columns in self._parts]
        return pa.chunked_array(parts, pa.string())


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
        heads = (
            {fold(_text(cell)) for cell in row.values()}
            for row in islice(_rows(sheet), first, last)
        )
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
    where: str, written: Iterator[Cells], valueless: Mapping[int, Sequence[int]], top: int
) -> None:
    """Refuse a column in which no formula has a stored result, as when a script wrote the file.

    A single empty result is allowed, because a formula may give empty text.
    """
    has_result: dict[int, bool] = {}
    first_row: dict[int, int] = {}
    for number, cells in enumerate(written, top + 1):
        for at, kind in cells.items():
            if kind == "f" and at in valueless:
                place = bisect_left(valueless[at], number)
                has_result[at] = (
                    has_result.get(at) or number not in valueless[at][place : place + 1]
                )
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
