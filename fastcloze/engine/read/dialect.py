"""Work out how a delimited file is written, and prove it on every line before any is scored.

Arrow's parser is fast but forgiving: it reads `"Stop," she said` as `Stop, she said`. Python's is
strict, so it goes through the file first.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from fastcloze.engine.read.columns import fold
from fastcloze.engine.read.options import ReadOptions
from fastcloze.engine.read.text import MAX_LINE_CHARACTERS, find_encoding, read_lines
from fastcloze.errors import FastclozeError

_SEPARATORS = "\t,;"
HEADER_SEARCH_LINES = 50
_ENCLOSED = re.compile(r'"(?:[^"]|"")*+"')


class _BrokenError(FastclozeError):
    """The file cannot be read in this dialect."""


@dataclass(frozen=True)
class Dialect:
    path: Path
    encoding: str
    separator: str
    quote: str | None
    skip_rows: int
    is_spaced: bool = False  # A space follows each separator, as people type it.

    def lines(self) -> Iterator[str]:
        """From the header on."""
        return islice(read_lines(self.path, self.encoding), self.skip_rows, None)

    def records(self) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
        return csv.reader(
            self.lines(),
            delimiter=self.separator,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=self.is_spaced,
            strict=True,
        )

    def header(self) -> list[str]:
        return [name.strip() for name in next(self.records())]

    def count_rows(self) -> int:
        """Rows below the header that have its number of cells. Any other must be empty."""
        try:
            n_columns = len(self.header())
            widths = Counter(map(len, self.records()))
            if widths.keys() <= {0, n_columns}:
                return widths[n_columns] - 1
        except csv.Error:
            pass
        return self._count_rows_slowly()

    def _count_rows_slowly(self) -> int:
        count, n_columns, line = -1, 0, self.skip_rows + 1
        records = self.records()
        try:
            for cells in records:
                n_columns = n_columns or len(cells)
                if len(cells) != n_columns and "".join(cells).strip():
                    raise _BrokenError(
                        f"{self.path}, line {line:,}: {len(cells)} cells, where the header has "
                        f"{n_columns}. Put quotes around a cell that holds "
                        f"{self.separator!r}, or check --separator, --quote and --skip-rows."
                    )
                count += len(cells) == n_columns
                line = self.skip_rows + records.line_num + 1
        except csv.Error as error:
            raise _BrokenError(
                f"{self.path}, line {line:,}: a cell opens with a quote mark that does not "
                f"close at its end ({error}). Quote the cell and double the marks inside it, "
                "or give --quote none if quote marks are ordinary text in this file."
            ) from None
        return count


def find_dialect(path: Path, options: ReadOptions, wanted: Collection[str]) -> tuple[Dialect, int]:
    """The dialect, and the number of rows that it gives."""
    encoding = find_encoding(path, options.encoding)
    quote = None if options.quote == "none" else options.quote or '"'
    dialect = _find_header(Dialect(path, encoding, ",", quote, 0), options, wanted)
    if dialect.separator != "\t" or options.quote:
        return dialect, dialect.count_rows()
    return _settle_quoting(dialect)


def _find_header(dialect: Dialect, options: ReadOptions, wanted: Collection[str]) -> Dialect:
    """The first line that names the wanted columns, with the separator that shows them."""
    first = options.skip_rows or 0
    lines = islice(replace(dialect, skip_rows=first).lines(), HEADER_SEARCH_LINES)
    filled = [(at, line) for at, line in enumerate(lines, first) if line.strip(" \r\n,;\t")]
    if not filled:
        raise FastclozeError(f"{dialect.path} is empty. It needs a header line and rows.")
    if "\0" in filled[0][1]:
        raise FastclozeError(
            f"{dialect.path} is not a text file. Give parquet, Arrow, CSV, TSV, JSONL or .xlsx."
        )
    names = set(map(fold, wanted))
    candidates = []
    for at, line in filled[:1] if options.skip_rows is not None else filled:
        for separator in options.separator or _SEPARATORS:
            cells = line.split(separator)
            found = names & {fold(cell).strip(dialect.quote or "") for cell in cells}
            is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            merit = found == names, -at, len(found), len(cells)
            candidates.append((merit, at, separator, is_spaced and separator != "\t"))
    _, at, separator, is_spaced = max(candidates, key=lambda candidate: candidate[0])
    return replace(dialect, separator=separator, skip_rows=at, is_spaced=is_spaced)


def _settle_quoting(quoted: Dialect) -> tuple[Dialect, int]:
    """Tab-separated files come both with CSV's quoting and with quote marks as plain text."""
    plain = replace(quoted, quote=None)
    opening = re.compile(r'(?:^|\t)"')
    opens = (n for n, line in enumerate(quoted.lines(), 1) if '"' in line and opening.search(line))
    if (line := next(opens, None)) is None:
        return plain, plain.count_rows()
    if line == 1:
        return quoted, quoted.count_rows()
    try:
        n_plain = plain.count_rows()
    except _BrokenError:
        return quoted, quoted.count_rows()

    # Look for what only one kind of writer leaves.
    signs = {sign for cells in plain.records() for sign in _signs(cells, quoted.path)}
    try:
        same_rows = quoted.count_rows() == n_plain
    except _BrokenError:
        same_rows = True
    if same_rows and "bare" in signs and "quoting" not in signs:
        return plain, n_plain
    if same_rows and "quoting" in signs and "bare" not in signs:
        return quoted, n_plain
    raise FastclozeError(
        f"{quoted.path}, line {quoted.skip_rows + line:,}: a cell begins with a quote mark, which "
        "could be part of the text or could enclose it. Give --quote none to keep such marks, or "
        "--quote '\"' to read them as enclosing."
    )


def _signs(cells: list[str], path: Path) -> Iterator[str]:
    marked = [cell for cell in cells if '"' in cell]
    enclosed = [cell for cell in marked if _ENCLOSED.fullmatch(cell)]
    if len(enclosed) < len(marked):
        yield "bare"
    if len(enclosed) > 1 and all(c in enclosed or not re.search("[a-z]", c) for c in cells):
        yield "quoting"
    for cell in enclosed:
        # A one-column CSV file is read as tab-separated, and its writer quotes for commas.
        for_comma = "," in cell and len(cells) == 1 and ".csv" in path.name.lower()
        if '""' in cell or for_comma:
            yield "quoting"
