"""Contextual vectors of words in unmasked text."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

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
    span_columns,
    vector_columns,
)
from fastcloze.errors import Option, log
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs, Results
from fastcloze.ragged import Strings
from fastcloze.tables.read.columns import WantedColumn, find_column, number_column, text_column
from fastcloze.text import spans as find
from fastcloze.text.blanks import Spans, without_markers
from fastcloze.text.status import Status, verdict_columns
from fastcloze.text.tokens import Encoder, SpanTokens


@dataclass(frozen=True)
class Embed(Task):
    options: EmbedOptions = field(default_factory=EmbedOptions)

    command = "embed"
    hint = (
        "Mark each word with <strong> tags, or give it in a word column, or in start and end "
        "columns that count characters from 0."
    )

    @property
    def settings(self) -> ContextSettings:
        return ContextSettings(
            segments=self.options.segments,
            bos=self.options.bos,
            leading_space=self.options.leading_space,
            window=self.options.window,
        )

    def columns(self) -> list[WantedColumn]:
        wanted = [WantedColumn(self.options.text_column, Option("text_column"))]
        if self.options.spans == "offsets":
            wanted += [WantedColumn("start"), WantedColumn("end")]
        if self.options.spans == "word" or self.options.word_column != "word":
            wanted.append(WantedColumn(self.options.word_column, Option("word_column")))
        return wanted

    def left_out(self, names: list[str]) -> list[str]:
        return [self.options.text_column]

    def outputs(self, sizes: Sizes) -> Outputs:
        layers = parse_layers(self.options.layers, sizes.n_layers)
        return Outputs(layers=layers, combine=self.options.combine, segments=self.options.segments)

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        texts, spans = self.find_spans(table)
        labels = span_columns(texts, spans, "span_index")
        self._warn_of_other_words(table, spans.row, labels["word"])
        texts, spans = find.cut_to(texts, spans, *without_markers(texts))
        objective = objective_of(encoder, self.settings)
        placed = objective.locate(texts, spans)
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
        texts, spans = self.find_spans(table)
        verdicts = {"row": spans.row} | verdict_columns(spans.status)
        return texts.to_arrow(), pa.table(verdicts | span_columns(texts, spans, "span_index"))

    def find_spans(self, table: pa.Table) -> tuple[Strings, Spans]:
        """Return the texts without tags, and their spans. A text with none gets a failed one."""
        texts, tagged = find.from_tags(text_column(table, self.options.text_column))
        is_open = ~texts.is_blank()
        groups = [find.failed(np.flatnonzero(~is_open), Status.MISSING_VALUE)]

        def keep(spans: Spans) -> None:
            groups.append(spans)
            is_open[spans.row] = False

        has_offsets = self._uses("offsets", table, "start", "end")
        if has_offsets:
            (start, has_start), (end, has_end) = (number_column(table, n) for n in ("start", "end"))
            rows = np.flatnonzero(is_open & (has_start | has_end))
            keep(find.from_offsets(texts, rows, start[rows], end[rows]))
        if self._uses("tags", table):
            keep(tagged[is_open[tagged.row]])
        if has_words := self._uses("word", table, self.options.word_column):
            words = self._words(table)
            rows = np.flatnonzero(is_open & (pc.binary_length(words).to_numpy() > 0))
            keep(find.from_words(texts, rows, words.take(rows).to_pylist()))
        reason = Status.MISSING_VALUE if has_offsets or has_words else Status.SPAN_NOT_FOUND
        keep(find.failed(np.flatnonzero(is_open), reason))
        return texts, find.tightened(texts, find.merge(groups))

    def _uses(self, source: str, table: pa.Table, *columns: str) -> bool:
        is_there = all(find_column(table.column_names, name) for name in columns)
        return self.options.spans in {"auto", source} and is_there

    def _words(self, table: pa.Table) -> pa.Array:
        return pc.utf8_trim_whitespace(text_column(table, self.options.word_column).to_arrow())

    def _warn_of_other_words(self, table: pa.Table, rows: np.ndarray, span_words: pa.Array) -> None:
        """Offsets that count bytes or tags, or count from 1, can land on another word."""
        if self.options.spans != "auto":
            return
        claims: list[dict[str, Any]] = []
        if self._uses("word", table, self.options.word_column):
            claims.append({"row": np.arange(len(table)), "word": self._words(table)})
        if self._uses("offsets", table, "start", "end"):
            texts, tagged = find.from_tags(text_column(table, self.options.text_column))
            claims.append({"row": tagged.row, "word": span_columns(texts, tagged, "")["word"]})
        if not claims:
            return
        used = [(row, word) for row, word in zip(rows, span_words.to_pylist(), strict=True) if word]
        for claim in claims:
            if odd := _disagreements(used, claim["row"], claim["word"]):
                used_word, other = next(iter(odd.values()))
                log.warning(
                    f"In {len(odd):,} rows, offsets, tags and the word column do not agree, and "
                    f"the first of them is used ({used_word!r}, not {other!r}). Offsets count "
                    "characters from 0 without the tags, and end is one past the last. Choose "
                    f"with {Option('spans')}."
                )


def _disagreements(
    used: list[tuple[int, str]], rows: np.ndarray, words: pa.Array
) -> dict[int, tuple[str, str]]:
    """Return (word used, word claimed) for each row in which the two never agree."""
    claimed = defaultdict(list)
    for row, word in zip(rows.tolist(), words.to_pylist(), strict=True):
        if word and word.strip():
            claimed[row].append(word)
    pairs = [(row, word, other) for row, word in used for other in claimed.get(row, ())]
    agreeing = {row for row, word, other in pairs if word.strip().lower() == other.strip().lower()}
    return {row: (word, other) for row, word, other in pairs if row not in agreeing}


def _columns(
    located: SpanTokens, counts: np.ndarray, status: np.ndarray, notes: np.ndarray, results: Results
) -> Columns:
    if (counts > 1).any():
        results = {name: pooled(vectors, counts, "mean") for name, vectors in results.items()}
    values = {"n_pieces": pa.array(located.count, pa.int32())} | vector_columns(results)
    return result_columns(status, notes, values, list(results.values()))
