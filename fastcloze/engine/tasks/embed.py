"""Contextual vectors of words in unmasked text."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.objectives import objective_of
from fastcloze.engine.objectives.base import ContextSettings
from fastcloze.engine.options import EmbedOptions, parse_layers
from fastcloze.engine.tasks.base import (
    Columns,
    OutputSlice,
    Task,
    pooled,
    result_columns,
    slice_ranges,
    some_texts_at_a_time,
    span_columns,
    vector_columns,
)
from fastcloze.errors import Option
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs, Results
from fastcloze.ragged import Strings
from fastcloze.tables.read.columns import (
    Kind,
    WantedColumn,
    find_column,
    number_column,
    text_column,
)
from fastcloze.text import spans as find
from fastcloze.text.cleaning import cleaned
from fastcloze.text.edits import Edited, Spans
from fastcloze.text.status import Status, verdict_columns
from fastcloze.text.tokens import Encoder, SpanTokens
from fastcloze.text.typos import is_missing


@dataclass(frozen=True)
class Embed(Task):
    options: EmbedOptions = field(default_factory=EmbedOptions)

    command, unit = "embed", "words"
    hint = (
        "Mark each word with <strong> tags, or give it in a word column, or in start and end "
        "columns that count characters from 0."
    )

    @property
    def settings(self) -> ContextSettings:
        return ContextSettings(
            as_written=self.options.as_written,
            segments=self.options.segments,
            bos=self.options.bos,
            leading_space=self.options.leading_space,
            window=self.options.window,
        )

    @property
    def _offset_columns(self) -> tuple[str, str]:
        return self.options.start_column or "start", self.options.end_column or "end"

    def columns(self) -> list[WantedColumn]:
        options = self.options
        wanted = [WantedColumn(options.text_column, Option("text_column"))]
        if options.spans == "offsets" or options.start_column or options.end_column:
            flags = Option("start_column"), Option("end_column")
            wanted += map(WantedColumn, self._offset_columns, flags)
        is_needed = options.spans == "word" or options.word_column != "word"
        kind: Kind = "text" if is_needed else "optional"
        return [*wanted, WantedColumn(options.word_column, Option("word_column"), kind)]

    def left_out(self, names: list[str]) -> list[str]:
        return [self.options.text_column]

    def outputs(self, sizes: Sizes) -> Outputs:
        layers = parse_layers(self.options.layers, sizes.n_layers)
        return Outputs(layers=layers, combine=self.options.combine, segments=self.options.segments)

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        of_texts = partial(self._of_texts, encoder=encoder)
        return some_texts_at_a_time(table, self.options.text_column, encoder, of_texts)

    def _of_texts(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        texts, spans = self.find_spans(table)
        labels = span_columns(texts, spans, "span_index")
        objective = objective_of(encoder, self.settings)
        placed = objective.locate(*_carried_over(objective.read(Edited(texts)), spans))
        tokens, all_tokens, status = placed.tokens, placed.span_tokens, placed.status
        n_tokens = np.minimum(all_tokens.text_end - all_tokens.text_start, encoder.capacity)
        n_readouts = np.ones_like(n_tokens) if objective.sees_both_sides else all_tokens.count
        outputs = self.outputs(encoder.sizes)
        for some in slice_ranges(n_readouts, n_tokens, outputs, encoder):
            span_tokens = all_tokens[some][status[some] == Status.OK]
            bucket, counts = objective.embed(tokens, span_tokens, self.options.pool)
            finish = partial(_columns, span_tokens, counts, status[some], placed.notes[some])
            yield OutputSlice(spans.row[some], bucket, finish).labelled(labels, some)

    def places(self, table: pa.Table) -> tuple[pa.Array, pa.Table]:
        """Return the texts, and each span's `row`, `start`, `end` and `status`, with no model."""
        given, spans = self.find_spans(table)
        texts, spans = _carried_over(self._read(given), spans)
        verdicts = {"row": spans.row} | verdict_columns(spans.status)
        return texts.to_arrow(), pa.table(verdicts | span_columns(texts, spans, "span_index"))

    def find_spans(self, table: pa.Table) -> tuple[Strings, Spans]:
        """Return the texts without tags, and their spans. A text with none gets a failed one."""
        texts, tagged = find.from_tags(text_column(table, self.options.text_column))
        is_open = self._has_value(texts)
        groups = [find.failed(np.flatnonzero(~is_open), Status.MISSING_VALUE)]
        is_disputed, cross_checks = np.zeros(len(texts), bool), not self.options.as_written

        def keep(spans: Spans) -> None:
            groups.append(find.tightened(texts, spans[is_open[spans.row]]))
            is_open[spans.row] = False

        if has_offsets := self._uses("offsets", table, *self._offset_columns):
            start, has_start = number_column(table, self._offset_columns[0])
            end, has_end = number_column(table, self._offset_columns[1])
            rows = np.flatnonzero(has_start | has_end)
            keep(find.from_offsets(texts, rows, start[rows], end[rows]))
        if self._uses("tags", table):
            if cross_checks and has_offsets:
                claimed = find.tightened(texts, tagged)
                is_disputed |= _disagree(find.merge(groups), claimed, len(texts), np.equal)
            keep(tagged)
        if has_words := self._uses("word", table, self.options.word_column):
            rows, places = self._places_of_words(table, texts)
            if cross_checks:
                is_disputed |= _disagree(find.merge(groups), places, len(texts), np.less_equal)
            counts = np.bincount(places.row, minlength=len(texts))
            keep(places[counts[places.row] == 1])
            keep(find.failed(rows[counts[rows] > 1], Status.AMBIGUOUS_SPAN))
            keep(find.failed(rows, Status.SPAN_NOT_FOUND))
        reason = Status.MISSING_VALUE if has_offsets or has_words else Status.SPAN_NOT_FOUND
        keep(find.failed(np.flatnonzero(is_open), reason))
        spans = find.merge(groups)
        return texts, spans.flagged(is_disputed[spans.row], Status.AMBIGUOUS_SPAN)

    def _uses(self, source: str, table: pa.Table, *columns: str) -> bool:
        is_there = all(find_column(table.column_names, name) for name in columns)
        return self.options.spans in {"auto", source} and is_there

    def _read(self, cells: Strings) -> Edited:
        return Edited(cells) if self.options.as_written else cleaned(Edited(cells))

    def _has_value(self, cells: Strings) -> np.ndarray:
        return ~cells.is_blank() & (self.options.as_written or ~is_missing(cells))

    def _places_of_words(self, table: pa.Table, texts: Strings) -> tuple[np.ndarray, Spans]:
        """Return the rows that name a word, and every place at which it stands in their texts."""
        words = self._read(text_column(table, self.options.word_column)).texts
        rows, read = np.flatnonzero(self._has_value(words)), self._read(texts)
        named = pc.utf8_trim_whitespace(words.to_arrow().take(rows)).to_pylist()
        return rows, read.back(find.from_words(read.texts, rows, named))


def _carried_over(read: Edited, spans: Spans) -> tuple[Strings, Spans]:
    """Return the edited texts and the spans there. One of which nothing is left is not found."""
    return read.texts, find.tightened(read.texts, read.forward(spans)) if read.steps else spans


def _disagree(used: Spans, claimed: Spans, n_rows: int, fits: np.ufunc) -> np.ndarray:
    """Return a mask of the rows that have both kinds of span, and none in the same place.

    Offsets that count bytes or tags, or count from 1, land on another word. `fits` compares the
    edges: a word need only lie inside the span that is used, which may be a phrase.
    """
    used, claimed = used[used.status == Status.OK], claimed[claimed.status == Status.OK]
    claimed = claimed[np.isin(claimed.row, used.row)]
    nearest = used[np.searchsorted(used.start, claimed.start, "right") - 1]
    agrees = fits(nearest.start, claimed.start) & fits(claimed.end, nearest.end)
    is_disputed = np.bincount(claimed.row, minlength=n_rows) > 0
    is_disputed[claimed.row[agrees]] = False
    return is_disputed


def _columns(
    located: SpanTokens, counts: np.ndarray, status: np.ndarray, notes: np.ndarray, results: Results
) -> Columns:
    if (counts > 1).any():
        results = {name: pooled(vectors, counts, "mean") for name, vectors in results.items()}
    values = {"n_pieces": pa.array(located.count, pa.int32())} | vector_columns(results)
    return result_columns(status, notes, values, list(results.values()))
