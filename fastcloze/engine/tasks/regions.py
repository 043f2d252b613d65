"""Reading-time corpora, which have one word or region in each row."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.objectives.base import Objective
from fastcloze.errors import FastclozeError, Option, log
from fastcloze.ragged import Strings, join
from fastcloze.tables.read.columns import MAX_CELL_BYTES, column_of, text_column
from fastcloze.tables.read.source import Source
from fastcloze.text import spacing
from fastcloze.text.blanks import Spans
from fastcloze.text.spans import cut_to, text_status, tightened
from fastcloze.text.status import Note, Status, all_ok
from fastcloze.text.typos import has_needless_space, repeats_itself

# Each row is given its whole text, and its place there, so that a shard may end anywhere. The
# names begin with a control character, which keeps them apart from the user's.
_TEXT, _START, _END = "\x01text", "\x01start", "\x01end"
_TEXT_TYPE = pa.dictionary(pa.int32(), pa.large_string())
# The struct keeps `blocks` from counting a text's bytes again for each of its rows.
ADDED = pa.schema({_TEXT: pa.struct({"text": _TEXT_TYPE}), _START: pa.int64(), _END: pa.int64()})

HINT = "Each row needs a word, and a text must not hold a blank."


@dataclass(frozen=True)
class Regions:
    """How rows are joined into texts."""

    by: list[str]
    text_column: str
    separator: str
    attach_punctuation: bool

    def with_whole_texts(self, source: Source) -> Source:
        """Add the columns `ADDED`: each row's whole text, and its byte offsets in that text."""
        self._require_neighbours(source)

        def tables() -> Iterator[pa.Table]:
            return (self._with_texts(table, starts) for table, starts in self._whole_texts(source))

        schema = pa.schema([*source.schema, *ADDED])
        return replace(source, schema=schema, tables=tables, parquet=None)

    def spans_of_cells(
        self, table: pa.Table, objective: Objective
    ) -> tuple[Strings, Spans, np.ndarray]:
        """Return the distinct texts of rows from `with_whole_texts`, each row's span, and notes."""
        distinct, rows, done = [pa.array([], pa.large_string())], [np.zeros(0, np.int64)], 0
        for chunk in table[_TEXT].chunks:
            coded = chunk.field("text")
            used, row = np.unique(coded.indices.to_numpy(), return_inverse=True)
            distinct.append(coded.dictionary.take(used))
            rows.append(row + done)
            done += len(used)
        texts, row = Strings.from_arrow(pa.concat_arrays(distinct)), np.concatenate(rows)
        start, end = (table[name].to_numpy() + texts.starts[row] for name in (_START, _END))

        # A written start or end token is no part of a word. In a cell of its own it has no score.
        first, last = objective.without_markers(texts)
        if separator := self.separator.encode():  # The text's first word has none before it.
            is_separated = (first > texts.starts) & texts.has_at(first, separator, last)
            first += len(separator) * is_separated
        is_word = (end > first[row]) & (start < last[row])
        start, end = np.where(is_word, np.clip([start, end], first[row], last[row]), [start, end])
        spans = tightened(texts, Spans(row, start, end, all_ok(len(row))))
        status = np.where(spans.status == Status.OK, text_status(texts)[row], Status.MISSING_VALUE)
        texts, spans = cut_to(texts, replace(spans, status=status.astype(np.int8)), first, last)

        notes = np.zeros(len(row), np.int32)
        if self.separator == " ":
            is_spaced = texts.has_at(spans.start - 1, b" ", spans.start)
            is_spaced &= spans.status == Status.OK
            added = np.flatnonzero(is_spaced & (spans.start > texts.starts[row] + 1))
            is_needless = has_needless_space(texts, spans.start[added], objective.encoder)
            notes[added] = Note.ADDED_SPACE.where(is_needless)
        return texts, spans, notes

    def _keys(self, table: pa.Table) -> list[pa.ChunkedArray]:
        return [column_of(table, name) for name in self.by]

    def _whole_texts(self, source: Source) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """Yield tables that hold only whole texts, each with the first row of every text."""
        held = source.no_rows()
        for table in filter(len, source.tables()):
            held = pa.concat_tables([held, table])
            starts = _changes(self._keys(held))
            if starts[-1]:
                yield held.slice(0, starts[-1]), starts[:-1]
            held = held.slice(starts[-1])
            if len(text_column(held, self.text_column).data) > MAX_CELL_BYTES:
                raise FastclozeError(
                    f"A text is over the limit of {MAX_CELL_BYTES:,} bytes.",
                    f"Add a {Option('by')} column.",
                )
        if len(held):
            yield held, np.zeros(1, np.int64)

    def _require_neighbours(self, source: Source) -> None:
        seen: dict[str, int] = {}
        done = n_repeats = 0
        repeating = None  # The first row of a text that repeats itself.
        for table, starts in self._whole_texts(source):
            values = zip(*(key.take(starts).to_pylist() for key in self._keys(table)), strict=True)
            for row, key in zip((starts + done).tolist(), values, strict=True):
                name = ", ".join(f"{c} {v!r}" for c, v in zip(self.by, key, strict=True))
                if any(value is None or value != value or value == "" for value in key):
                    raise FastclozeError(
                        f"Row {row:,} (counting from 0) has {name}.",
                        f"Fill in {Option('by')} for every row.",
                    )
                if seen.setdefault(name, row) != row:
                    raise FastclozeError(
                        f"Row {row:,} (counting from 0) goes back to {name}, which began in row "
                        f"{seen[name]:,}.",
                        "Sort the rows so that each text's words are together and in order, or "
                        f"add another {Option('by')} column, such as the participant.",
                    )
            words = text_column(table, self.text_column).to_arrow()
            n_repeats += pc.sum(pc.equal(words[1:], words[:-1]), min_count=0).as_py()
            cells, bounds = words.to_pylist(), pairwise([*starts.tolist(), len(table)])
            if repeating is None:
                repeating = next((done + a for a, b in bounds if repeats_itself(cells[a:b])), None)
            done += len(table)
        if 3 * n_repeats > done:
            log.warning(
                "Many rows repeat the word of the row before, and are scored as such a text. If "
                "they are other participants' rows, sort by participant, and add that to "
                f"{Option('by')}."
            )
        elif repeating is not None:
            log.warning(
                f"The text that begins in row {repeating:,} (counting from 0) repeats itself, and "
                "a model finds a repeat far less surprising. If these are several readings, add "
                f"the column that tells them apart, such as the participant, to {Option('by')}."
            )

    def _with_texts(self, table: pa.Table, starts: np.ndarray) -> pa.Table:
        words = text_column(table, self.text_column).to_arrow()
        if self.separator:  # Otherwise the cells' own spaces are all that part them.
            words = pc.utf8_trim_whitespace(words)
        sizes, bounds = pc.binary_length(words).to_numpy(), np.append(starts, len(table))
        text = np.repeat(np.arange(len(starts), dtype=np.int32), np.diff(bounds))
        is_filled = sizes > 0
        before = np.cumsum(is_filled) - is_filled
        has_separator = is_filled & (before > before[starts][text])
        if self.attach_punctuation:
            has_separator &= ~_is_attached(words.to_pylist(), bounds, self.separator)
        joined = join(pc.if_else(has_separator, self.separator, ""), words)
        texts = Strings(joined.data, joined.offsets[bounds]).to_arrow()
        start = (joined.ends - sizes - joined.starts[starts][text]) * is_filled
        coded = pa.StructArray.from_arrays([pa.DictionaryArray.from_arrays(text, texts)], ["text"])
        columns = [*table.columns, coded, start, start + sizes]
        return pa.table(columns, [*table.column_names, *ADDED.names])


def _is_attached(cells: list[str], bounds: np.ndarray, separator: str) -> np.ndarray:
    """Find the cells that punctuation joins to the one before. `bounds` has each text's first."""
    is_attached = np.zeros(len(cells), bool)
    for first, end in pairwise(bounds.tolist()):
        text = ""
        for at in (at for at in range(first, end) if cells[at]):
            later = map(cells.__getitem__, range(at + 1, end))
            is_attached[at] = bool(text) and spacing.attaches(text, cells[at], later)
            between = separator if text and not is_attached[at] else ""
            text = text[-spacing.LOOK_BACK :] + between + cells[at]
    return is_attached


def _changes(keys: list[pa.ChunkedArray]) -> np.ndarray:
    """Return row 0, and each row whose keys differ from those of the row before it."""
    differs = np.zeros(len(keys[0]) - 1, bool)
    for key in keys:
        plain = key.cast(key.type.value_type) if pa.types.is_dictionary(key.type) else key
        differs |= pc.fill_null(pc.not_equal(plain[1:], plain[:-1]), True).to_numpy()
    return np.append(0, np.flatnonzero(differs) + 1)
