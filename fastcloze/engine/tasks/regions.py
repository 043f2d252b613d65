"""Reading-time corpora, which have one word or region in each row."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.objectives.base import Objective
from fastcloze.engine.options import WordsOptions
from fastcloze.errors import FastclozeError, Option
from fastcloze.ragged import Strings
from fastcloze.tables.read.columns import MAX_CELL_BYTES, column_of, find_column, text_column
from fastcloze.tables.read.source import Source
from fastcloze.text.cleaning import cleaned, ignoring, with_brackets
from fastcloze.text.doubts import Doubts
from fastcloze.text.doubts.words import CellChecks
from fastcloze.text.edits import Edited, Spans
from fastcloze.text.joining import SEAM, Joining
from fastcloze.text.prefixes import Prefixes
from fastcloze.text.spans import tightened
from fastcloze.text.status import Status, all_ok

# Each row is given its whole text, and its place there, so that a shard may end anywhere. The
# names begin with a control character, which keeps them apart from the user's.
_TEXT, _START, _END = "\x01text", "\x01start", "\x01end"
_TEXT_TYPE = pa.dictionary(pa.int32(), pa.large_string())
# The struct keeps `blocks` from counting a text's bytes again for each of its rows.
ADDED = pa.schema({_TEXT: pa.struct({"text": _TEXT_TYPE}), _START: pa.int64(), _END: pa.int64()})

HINT = "Each row needs a word, and a text must not hold a blank."


class Cells(NamedTuple):
    """Some rows' cells, in the texts that the model is to see."""

    texts: Strings
    spans: Spans
    seams: np.ndarray | None  # Where cells meet in a script without spaces.
    n_skipped: np.ndarray  # The bytes of a written start token, at the beginning of each cell.
    prefixes: Prefixes


@dataclass(frozen=True)
class Regions:
    """How rows are joined into texts."""

    options: WordsOptions

    @property
    def _joining(self) -> Joining:
        options, attaches = self.options, self.options.attach_punctuation
        is_plain = options.as_written or attaches is False
        separator = " " if options.join is None and is_plain else options.join
        marks_seams = bool(options.context_words) and not options.as_written
        has_prefix = bool(options.prefix) and not options.chat
        return Joining(separator, separator is None or bool(attaches), marks_seams, has_prefix)

    def read(self, cells: Strings) -> Edited:
        """Return the cells as they go into their texts."""
        shown = ignoring(Edited(cells), self.options.ignore)
        return shown if self.options.as_written else with_brackets(cleaned(shown))

    def check(self, source: Source, doubts: Doubts) -> None:
        """Go through the whole input, and add what is wrong with it to `doubts`."""
        column, first_rows, done = self.options.text_column, dict[str, int](), 0
        checks = CellChecks(doubts, column, keeps_spaces=self.options.join == "")
        used = {find_column(source.schema.names, n) for n in [*(self.options.by or []), column]}
        for table, firsts in self._whole_texts(source):
            self._look_at_keys(table, firsts, done, first_rows, doubts)
            if not self.options.as_written:
                given = text_column(table, column)
                checks.add(given, self.read(given).texts, firsts, table.drop_columns([*used]), done)
            done += len(table)
        checks.finish()

    def with_whole_texts(self, source: Source) -> Source:
        """Add the columns `ADDED`: each row's whole text, and its byte offsets in that text."""

        def tables() -> Iterator[pa.Table]:
            return (self._with_texts(table, firsts) for table, firsts in self._whole_texts(source))

        schema = pa.schema([*source.schema, *ADDED])
        return replace(source, schema=schema, tables=tables, parquet=None)

    def cells_of(self, table: pa.Table, objective: Objective) -> Cells:
        """Return the distinct texts of rows from `with_whole_texts`, and each row's span."""
        joined, cells = _joined(table)
        read = self._without_first_separator(joined, objective.read(Edited(joined)))
        spans = tightened(read.texts, read.forward(cells)) if read.steps else cells
        status = objective.text_status(read.texts)[cells.row]
        # A cell that is only a written start or end token is not found.
        status = np.where(status == Status.OK, spans.status, status)
        is_empty = cells.status != Status.OK
        status[is_empty] = Status.MISSING_VALUE
        if self.options.ignore:
            was_filled = ~text_column(table, self.options.text_column).is_blank()
            status[is_empty & was_filled] = Status.IGNORED
        seams = None
        if self._joining.marks_seams:
            at = joined.find(SEAM.encode())
            seams = read.forward(Spans(at, at, at, all_ok(len(at)))).start
        spans = replace(spans, status=status)
        prefixes = objective.prefixes(table)
        prefixes = objective.keeping_spaces(prefixes, joined, read.texts, rows=cells.row)
        return Cells(read.texts, spans, seams, read.back(spans).start - cells.start, prefixes)

    def _without_first_separator(self, joined: Strings, read: Edited) -> Edited:
        """A text's first word has no separator before it, even after a written start token."""
        texts, separator = read.texts, (self._joining.separator or "").encode()
        whole = Spans(np.arange(len(texts)), texts.starts, texts.ends, all_ok(len(texts)))
        is_cut = read.back(whole).start > joined.starts
        is_separated = is_cut & texts.has_at(texts.starts, separator, texts.ends)
        return read.cut_to(texts.starts + len(separator) * is_separated, texts.ends)

    def _keys(self, table: pa.Table) -> list[pa.ChunkedArray]:
        return [column_of(table, name) for name in self.options.by or []]

    def _whole_texts(self, source: Source) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """Yield tables that hold only whole texts, each with the first row of every text."""
        held = source.no_rows()
        for table in filter(len, source.tables()):
            held = pa.concat_tables([held, table])
            starts = _changes(self._keys(held), len(held))
            if starts[-1]:
                yield held.slice(0, starts[-1]), starts[:-1]
            held = held.slice(starts[-1])
            if len(text_column(held, self.options.text_column).data) > MAX_CELL_BYTES:
                raise FastclozeError(
                    f"A text is over the limit of {MAX_CELL_BYTES:,} bytes.",
                    f"Part it with a {Option('by')} column.",
                )
        if len(held):
            yield held, np.zeros(1, np.int64)

    def _look_at_keys(
        self, table: pa.Table, firsts: np.ndarray, done: int, seen: dict[str, int], doubts: Doubts
    ) -> None:
        """Each row needs its text's name, and a text's rows must be neighbours."""
        values = zip(*(key.take(firsts).to_pylist() for key in self._keys(table)), strict=True)
        for row, key in zip((firsts + done).tolist(), values, strict=False):
            name = ", ".join(f"{c} {v!r}" for c, v in zip(self.options.by or [], key, strict=True))
            if any(value is None or value != value or value == "" for value in key):
                doubts.add("key", row, f"has {name}. Fill in {Option('by')} for every row.")
            elif seen.setdefault(name, row) != row:
                doubts.add(
                    "key",
                    row,
                    f"goes back to {name}, which began in row {seen[name]:,}. Sort the rows so "
                    "that each text's words are together and in order, or add another "
                    f"{Option('by')} column, such as the participant.",
                )
        doubts.is_certain = "key" in doubts.faults

    def _with_texts(self, table: pa.Table, firsts: np.ndarray) -> pa.Table:
        cells = self.read(text_column(table, self.options.text_column)).texts
        texts, spans = self._joining.texts_of(cells, firsts)
        coded = pa.DictionaryArray.from_arrays(spans.row.astype(np.int32), texts.to_arrow())
        start, end = np.array([spans.start, spans.end]) - texts.starts[spans.row]
        columns = [*table.columns, pa.StructArray.from_arrays([coded], ["text"]), start, end]
        return pa.table(columns, [*table.column_names, *ADDED.names])


def _joined(table: pa.Table) -> tuple[Strings, Spans]:
    """Return the distinct texts in the columns `ADDED`, and each row's span without white space."""
    distinct, rows, done = [pa.array([], pa.large_string())], [np.zeros(0, np.int64)], 0
    for chunk in table[_TEXT].chunks:
        coded = chunk.field("text")
        used, row = np.unique(coded.indices.to_numpy(), return_inverse=True)
        distinct.append(coded.dictionary.take(used))
        rows.append(row + done)
        done += len(used)
    texts, row = Strings.from_arrow(pa.concat_arrays(distinct)), np.concatenate(rows)
    start, end = (table[name].to_numpy() + texts.starts[row] for name in (_START, _END))
    return texts, tightened(texts, Spans(row, start, end, all_ok(len(row))))


def _changes(keys: list[pa.ChunkedArray], n_rows: int) -> np.ndarray:
    """Return row 0, and each row whose keys differ from those of the row before it."""
    differs = np.zeros(n_rows - 1, bool)
    for key in keys:
        plain = key.cast(key.type.value_type) if pa.types.is_dictionary(key.type) else key
        differs |= pc.fill_null(pc.not_equal(plain[1:], plain[:-1]), True).to_numpy()
    return np.append(0, np.flatnonzero(differs) + 1)
