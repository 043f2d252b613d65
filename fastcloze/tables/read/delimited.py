"""Read CSV, TSV and other delimited text.

The file's dialect is worked out first, and tried on every line before any row is scored. That pass
uses Python's parser, which is strict. Arrow's parser then reads the rows: it is fast, but alone it
would quietly read `"Stop," she said` as `Stop, she said`.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.errors import FastclozeError, Option, log
from fastcloze.tables.read.columns import (
    WantedColumn,
    distinct_names,
    find_column,
    fold,
    no_such_column,
)
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.reader import (
    HEADER_SEARCH_LINES,
    MAX_LINE_CHARACTERS,
    Batches,
    Reader,
    compression_of,
    find_encoding,
    in_batches,
    read_lines,
)

_SEPARATORS = "\t,;"
_ENCLOSED = re.compile(r'"(?:[^"]|"")*+"')
_QUOTED_NAMES = re.compile(r'"[^"]*"( "[^"]*")+\s*')  # The header of R's plain `write.table`.


class _BrokenError(FastclozeError):
    """The file cannot be read in this dialect."""


@dataclass(frozen=True)
class Dialect:
    """How one file is written."""

    path: Path
    encoding: str
    separator: str
    quote: str | None
    skip_rows: int
    is_spaced: bool = False  # A space follows each separator, as people type it.
    has_row_names: bool = False  # Each row begins with a cell for which the header has no name.
    is_escaped: bool = False  # A quote mark inside a cell is written \", and is not doubled.
    alignment: str | None = None  # The pattern of the spaces that pad its columns, if any do.
    n_unnamed: int = 0  # The number of columns, if the file has no header.

    def lines(self) -> Iterator[str]:
        """Yield the lines from the header on, with R's forms changed into those of plain CSV."""
        lines: Iterator[str] = islice(read_lines(self.path, self.encoding), self.skip_rows, None)
        if self.alignment:
            lines = (re.sub(self.alignment, "\t", line.strip()) + "\n" for line in lines)
        if self.n_unnamed:
            names = (f"column_{number}" for number in range(1, self.n_unnamed + 1))
            lines = chain([self.separator.join(names) + "\n"], lines)
        if self.has_row_names:
            lines = chain([self.separator + next(lines)], lines)
        if self.is_escaped:  # R leaves other backslashes as they are, so `escapechar` cannot serve.
            lines = (line.replace('\\"', '""') for line in lines)
        return lines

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

    def line_number(self, n_read: int) -> int:
        """Return the file's own number for the line after the first `n_read` of `lines`."""
        return self.skip_rows + n_read + (not self.n_unnamed)

    def header(self) -> list[str]:
        return [name.strip() for name in next(self.records())]

    def count_rows(self) -> int:
        """Count the rows below the header. One with another number of cells must be empty."""
        count, n_columns, n_lines = -1, 0, 0
        records = self.records()
        try:
            for cells in records:
                n_columns = n_columns or len(cells)
                if len(cells) == n_columns:
                    count += 1
                elif "".join(cells).strip():
                    raise _BrokenError(
                        f"{self.path}, line {self.line_number(n_lines):,}: {len(cells)} cells, "
                        f"where the header has {n_columns}.",
                        f"Put quotes around a cell that holds {self.separator!r}, or check "
                        f"{Option('separator')}, {Option('quote')} and {Option('skip_rows')}.",
                    )
                n_lines = records.line_num
        except csv.Error as error:
            raise _BrokenError(
                f"{self.path}, line {self.line_number(n_lines):,}: a cell opens with a quote "
                f"mark that does not close at its end ({error}).",
                "Quote the cell and double the marks inside it, or give "
                f"{Option('quote', 'none')} if quote marks are ordinary text in this file.",
            ) from None
        return count


def read_delimited(path: Path, options: ReadOptions, wanted: Sequence[WantedColumn]) -> Reader:
    encoding = find_encoding(path, options.encoding)
    quote = None if options.quote == "none" else options.quote or '"'
    usual = Dialect(path, encoding, ",", quote, 0)
    dialect = _find_header(usual, options, wanted) if options.header else _unnamed(usual, options)
    if len(wanted) == 1 and options.header:
        _refuse_plain_text(dialect, options, wanted[0])
    try:
        if dialect.separator == "\t" and not (options.quote or dialect.alignment):
            dialect, n_stated = _detect_quoting(dialect)
        else:
            n_stated = dialect.count_rows()
    except _BrokenError as error:
        if dialect.n_unnamed or dialect.alignment:
            raise
        dialect, n_stated = _as_r_writes(dialect, options, error)
    header = dialect.header()
    for column in wanted:
        find_column(header, column.name)  # Refuse a wanted name that stands twice in the header.
    schema = pa.schema([(name, pa.string()) for name in distinct_names(header)])

    # Arrow would take the quote marks after a space for text, and does not know R's forms.
    is_plain = not (dialect.is_spaced or dialect.has_row_names or dialect.is_escaped)
    suits_arrow = dialect.encoding == "utf-8" and is_plain and not dialect.alignment
    parse = _parse_with_arrow if suits_arrow else _parse_with_python
    try:
        n_parsed, n_rows = _count(parse(dialect, schema)) if n_stated else (0, 0)
    except pa.ArrowInvalid:  # Some empty rows have too few or too many cells.
        parse = _parse_with_python
        n_parsed, n_rows = _count(parse(dialect, schema))

    def batches() -> Batches:
        return map(_without_empty_rows, parse(dialect, schema) if n_rows else ())

    if n_parsed != n_stated:
        raise FastclozeError(
            f"{path} has {n_stated:,} rows by one reading and {n_parsed:,} by another.",
            "Check its quote marks and line ends, or save it as parquet.",
        )
    if dialect.skip_rows and options.skip_rows is None and options.header:
        log.warning(f"{path}: the header is taken from line {dialect.skip_rows + 1}.")
    if dialect.has_row_names:
        log.warning(
            f"{path}: each row has one cell more than the header, so its first cell is read as R's "
            f"row name, into the column {schema.names[0]!r}."
        )
    if n_rows < n_parsed:
        log.warning(f"{path}: {n_parsed - n_rows:,} rows with no text in any cell are passed over.")
    reading = f"{dialect.encoding} {dialect.separator} {dialect.quote} {dialect.skip_rows}"
    reading += "" if options.header else " no header"
    return Reader(schema, n_rows, batches, reading, is_untyped=True)


def _count(batches: Batches) -> tuple[int, int]:
    """Count all rows, and those that are not empty."""
    counts = [(len(batch), len(_without_empty_rows(batch))) for batch in batches]
    return sum(n for n, _ in counts), sum(n for _, n in counts)


def _first_lines(dialect: Dialect, options: ReadOptions) -> list[tuple[int, str]]:
    """Return the first lines that have any text, with their numbers from 0."""
    first = options.skip_rows or 0
    lines = islice(replace(dialect, skip_rows=first).lines(), HEADER_SEARCH_LINES)
    filled = [(at, line) for at, line in enumerate(lines, first) if line.strip(" \r\n,;\t")]
    if not filled:
        raise FastclozeError(f"{dialect.path} is empty. It needs a header line and rows.")
    return filled


def _unnamed(dialect: Dialect, options: ReadOptions) -> Dialect:
    """Find the separator of a file with no header: the first that parts all lines alike."""
    filled = _first_lines(dialect, options)
    dialect = replace(dialect, skip_rows=filled[0][0])
    forms = [replace(dialect, separator=each) for each in options.separator or "\t;,"]
    if options.separator in {None, " "}:
        has_numbers = all(re.search(r"(^| )[\d.]+\s*( |$)", line) for _, line in filled)
        if aligned := _aligned(dialect, filled, needs_runs=not has_numbers):
            forms.insert(0 if options.separator else len(forms), aligned)
    fitting = [fit for form in forms if (fit := _with_its_columns(form, len(filled)))]
    if fitting:  # A separator that stands inside quoted cells would cut their quote marks apart.
        return min(fitting, key=lambda fit: fit[1])[0]
    return replace(forms[0], n_unnamed=len(filled[0][1].split(forms[0].separator)))


def _with_its_columns(form: Dialect, n_rows: int) -> tuple[Dialect, int] | None:
    """If a form parts the first rows alike, return it with their number of cells, and the number
    of cells that it leaves with a lone quote mark."""
    for reading in form, replace(form, quote=None):
        with suppress(csv.Error):
            rows = [cells for cells in islice(reading.records(), n_rows) if any(cells)]
            if len(sizes := set(map(len, rows))) == 1 and (size := sizes.pop()) > 1:
                is_spaced = all(cell.startswith(" ") for row in rows for cell in row[1:])
                is_spaced &= form.separator != "\t"
                n_cut = sum(cell.count('"') % 2 for row in rows for cell in row)
                return replace(form, n_unnamed=size, is_spaced=is_spaced), n_cut
    return None


def _aligned(
    dialect: Dialect, filled: list[tuple[int, str]], *, needs_runs: bool = True
) -> Dialect | None:
    """Return the dialect of columns that runs of spaces align, if the first lines have such.

    Where the cells hold single spaces themselves, only longer runs part them.
    """
    lines = [line.strip() for _, line in filled]
    if needs_runs and not any("  " in line for line in lines):
        return None
    quote = dialect.quote if all(map(_ENCLOSED.search, lines[1:] or lines)) else None
    for pattern in r"[ \t]+", r"[ \t]{2,}|\t":
        sizes = {len(re.split(pattern, line)) for line in lines}
        if len(sizes) == 1 and sizes != {1}:
            return replace(dialect, separator="\t", quote=quote, alignment=pattern)
    return None


def _find_header(dialect: Dialect, options: ReadOptions, wanted: Sequence[WantedColumn]) -> Dialect:
    """Find the first line that names the wanted columns, and the separator between them."""
    filled, names = _first_lines(dialect, options), {fold(column.name) for column in wanted}
    candidates = []
    for at, line in filled[:1] if options.skip_rows is not None else filled:
        for separator in options.separator or _SEPARATORS:
            cells = line.split(separator)
            matched = names & {fold(cell).strip(dialect.quote or "") for cell in cells}
            is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            score = matched == names, -at, len(matched), len(cells)
            candidates.append((score, at, separator, is_spaced and separator != "\t"))
    (has_names, *_), at, separator, is_spaced = max(candidates, key=lambda candidate: candidate[0])
    if options.separator in {None, " "} and not (names and has_names and not options.separator):
        aligned = _aligned(replace(dialect, skip_rows=filled[0][0]), filled)
        if aligned and names and names <= set(map(fold, aligned.header())):
            return aligned
        if not options.separator and _has_spaces_between(filled, names):
            return replace(dialect, separator=" ", skip_rows=filled[0][0])
    return replace(dialect, separator=separator, skip_rows=at, is_spaced=is_spaced)


def _has_spaces_between(lines: list[tuple[int, str]], names: set[str]) -> bool:
    """Whether the first line is a header with spaces between its names, as R writes by default.

    A sentence can hold one wanted name too, so that counts only if the rows are numbered.
    """
    header, *rows = (line for _, line in lines)
    if _QUOTED_NAMES.fullmatch(header):
        return True
    is_numbered = bool(rows) and all(re.match(r"[\d.]+ ", row) for row in rows)
    is_telling = len(names) > 1 or (len(names) == 1 and is_numbered)
    return is_telling and names <= set(map(fold, header.split(" ")))


def _as_r_writes(
    dialect: Dialect, options: ReadOptions, error: _BrokenError
) -> tuple[Dialect, int]:
    """Find the form of R's `write.table` that reads a file, and count the rows, or raise `error`.

    Only a file that is broken as plain CSV comes here, so no other reading is changed by this.
    """
    header = next(dialect.lines())
    # R quotes the header if it quotes any cell.
    is_quoted = dialect.quote == '"' and header.startswith('"')
    if not is_quoted and not options.quote and dialect.separator in "\t ":
        dialect = replace(dialect, quote=None)
    is_one_name = is_quoted and _ENCLOSED.fullmatch(header.strip()) and not options.separator
    escapes = is_quoted and any('\\"' in line for line in dialect.lines())
    separators = f"{_SEPARATORS} " if is_one_name else dialect.separator
    for has_row_names, separator in product((False, True) if escapes else (True,), separators):
        form = replace(
            dialect, separator=separator, has_row_names=has_row_names, is_escaped=escapes
        )
        with suppress(_BrokenError):
            n_rows = form.count_rows()
            if not has_row_names or _begins_with_row_names(form):
                return form, n_rows
    if escapes:
        raise FastclozeError(
            error.cause,
            f'{error.hint} If R wrote its quote marks as \\", save the table with write.csv.',
        )
    raise error


def _begins_with_row_names(dialect: Dialect) -> bool:
    """Tell row names from a separator that ends every line, or stands in a text in every row."""
    first_row = next(islice(dialect.lines(), 1, None), "")
    is_quoted = first_row[:1] == dialect.quote
    names: set[str] = set()
    has_last_column = False
    for cells in islice(dialect.records(), 1, None):
        if not "".join(cells).strip():
            continue
        is_cut_text = dialect.separator in ",;" and any(cell.startswith(" ") for cell in cells)
        could_be_text = not is_quoted and (is_cut_text or " " in cells[0])
        if not cells[0] or cells[0] in names or could_be_text:
            return False
        names.add(cells[0])
        has_last_column |= bool(cells[-1].strip())
    return has_last_column


def _refuse_plain_text(dialect: Dialect, options: ReadOptions, column: WantedColumn) -> None:
    """A file of sentences has no header, and would lose the line that was taken for one."""
    try:
        names = dialect.header()
    except csv.Error:
        names = [next(dialect.lines()).strip()]
    hint = f"If the file is plain text with one text a line, give {Option('lines', True)}."
    if find_column(names, column.name) is None:
        other = "add or rename a column"
        if column.option:
            other = f"name the right column with {column.option}"
        problem = no_such_column(dialect.path, names, column.name)
        unnamed = f"If it is a table with no header, give {Option('header', False)}."
        raise FastclozeError(problem, f"{hint} {unnamed} If that line is a header, {other}.")
    above = islice(replace(dialect, skip_rows=0).lines(), dialect.skip_rows)
    could_be_prose = len(names) == 1 or dialect.is_spaced
    if could_be_prose and options.skip_rows is None and any(map(str.strip, above)):
        raise FastclozeError(
            f"{dialect.path}, line {dialect.skip_rows + 1}: this could be a header, but the text "
            "above it would then be lost.",
            f"{hint} If the lines above it are a title, set {Option('skip_rows')} to "
            f"{dialect.skip_rows}.",
        )


def _detect_quoting(quoted: Dialect) -> tuple[Dialect, int]:
    """Decide whether quote marks in a tab-separated file enclose cells or belong to the text.

    Both kinds of file are common. If this one could be either, the user is asked for --quote.
    """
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

    # Both readings are possible so far, so look for cells that only one kind of file would have.
    signs = {sign for cells in plain.records() for sign in _signs(cells, quoted.path)}
    try:
        same_rows = quoted.count_rows() == n_plain
    except _BrokenError:
        same_rows = True
    if same_rows and len(signs) == 1:
        return plain if "bare" in signs else quoted, n_plain
    if ".csv" in quoted.path.name.lower() and len(quoted.header()) == 1:
        with suppress(_BrokenError):  # One column shows no separator, but the file is valid CSV.
            replace(quoted, separator=",").count_rows()
            return quoted, quoted.count_rows()
    as_text, as_enclosing = Option("quote", "none"), Option("quote", '"')
    raise FastclozeError(
        f"{quoted.path}, line {quoted.line_number(line - 1):,}: a cell begins with a quote mark, "
        "which could be part of the text or could enclose it.",
        f"Give {as_text} to keep such marks, or {as_enclosing} to read them as enclosing.",
    )


def _signs(cells: list[str], path: Path) -> Iterator[str]:
    """Yield "bare" for a row whose quote marks are text, and "quoting" if they enclose cells.

    `"Stop," she said` is bare. `"a ""b"" c"` shows quoting, and so does a row in which every cell
    with a word is enclosed.
    """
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


def _parse_with_python(dialect: Dialect, schema: pa.Schema) -> Batches:
    rows = (cells for cells in islice(dialect.records(), 1, None) if len(cells) == len(schema))
    for batch in in_batches(rows, lambda cells: sum(map(len, cells))):
        yield pa.record_batch(list(map(list, zip(*batch, strict=True))), schema=schema)


def _parse_with_arrow(dialect: Dialect, schema: pa.Schema) -> Batches:
    """Arrow must be given nothing of Python's: no handler of invalid rows, and no encoding.

    It reads ahead on a thread of its own, which may be the last to let go of such an object. If
    Python is exiting by then, the thread is killed as it asks for the GIL, and the process aborts.
    """
    from pyarrow import csv

    read = csv.ReadOptions(
        use_threads=False,
        block_size=4 * MAX_LINE_CHARACTERS,
        skip_rows=dialect.skip_rows,
        column_names=schema.names,
    )
    parse = csv.ParseOptions(
        delimiter=dialect.separator,
        quote_char=dialect.quote or False,
        newlines_in_values=bool(dialect.quote),
    )
    convert = csv.ConvertOptions(column_types=schema, strings_can_be_null=False)
    with pa.input_stream(dialect.path, compression=compression_of(dialect.path)) as stream:
        batches = csv.open_csv(stream, read, parse, convert)
        yield next(iter(batches)).slice(0 if dialect.n_unnamed else 1)  # Without the header.
        yield from batches


def _without_empty_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    is_empty = pa.scalar(True)
    for column in batch.columns:
        is_empty = pc.and_(is_empty, pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)))
        if not pc.any(is_empty).as_py():
            return batch
    return batch.filter(pc.invert(is_empty))
