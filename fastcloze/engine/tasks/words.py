"""The surprisal of each word of running text, and the choice among the tasks of `words`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.objectives import objective_of
from fastcloze.engine.options import WordsOptions
from fastcloze.engine.tasks import regions
from fastcloze.engine.tasks.base import OutputSlice, span_columns
from fastcloze.engine.tasks.per_text import PerText
from fastcloze.engine.tasks.per_token import PerToken
from fastcloze.engine.tasks.running_text import RunningText
from fastcloze.errors import Option, log
from fastcloze.ragged import Strings
from fastcloze.tables.read.columns import list_column, text_column
from fastcloze.tables.read.source import Source
from fastcloze.text import spacing
from fastcloze.text.blanks import Spans
from fastcloze.text.spans import (
    as_listed,
    at_white_space,
    by_pattern,
    failed,
    merge,
    text_status,
)
from fastcloze.text.status import Status
from fastcloze.text.tokens import Encoder


def words_task(options: WordsOptions) -> RunningText:
    """Choose among the three ways to add up a text's tokens: by word, by token or by text."""
    if options.per_text:
        return PerText(options)
    return PerToken(options) if options.per_token else Words(options)


@dataclass(frozen=True)
class Words(RunningText):
    """A row for each word of each text, or with `by` for each input row."""

    @property
    def command(self) -> str:
        return "words --by" if self.options.by else "words"

    @property
    def hint(self) -> str:
        if self.options.by:
            return regions.HINT
        listed = Option("words_column")
        return f"A text needs words and no blank. A {listed} must list all of them, in order."

    def prepared(self, source: Source) -> Source:
        if self.options.by:
            return super().prepared(source)
        if re.compile(self.options.word_pattern or "").groups:
            log.warning(
                f"{Option('word_pattern')} has a group, which is ignored: each whole match is a "
                "word, and the text is scored as it stands, marks included. Write a group as "
                "(?:...) if that is meant. To score a marked word, use score with "
                f"{Option('target_pattern')}."
            )
        texts = (
            text_column(table, self.options.text_column).to_arrow() for table in source.tables()
        )
        if source.n_rows and not any(map(_has_several_words, texts)):
            log.warning(
                "Every text is a single word, and is scored with no context. If the rows are the "
                "words of longer texts, name the column that tells the texts apart with "
                f"{Option('by')}."
            )
        return source

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        return self._of_cells(table, encoder) if self.options.by else self._of_texts(table, encoder)

    def _of_cells(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        texts, spans, notes = self.regions.spans_of_cells(
            table, objective_of(encoder, self.settings)
        )
        for some, output in self.score_targets(texts, spans, encoder, notes):
            yield replace(output, rows=np.arange(some.start, some.stop))  # Each row is a span.

    def _of_texts(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        given = text_column(table, self.options.text_column)
        starts, ends = objective_of(encoder, self.settings).without_markers(given)
        texts = Strings.from_arrow(given.between(starts, ends))
        spans = self._words(table, texts)
        shift = (starts - texts.starts)[spans.row] * (spans.status == Status.OK)
        as_given = Spans(spans.row, spans.start + shift, spans.end + shift, spans.status)
        labels = span_columns(given, as_given, "word_index")
        notices = (
            ()
            if self.options.words_column or self.options.word_pattern
            else _unspaced(labels["word"])
        )
        for some, output in self.score_targets(texts, spans, encoder):
            yield replace(output.labelled(labels, some), notices=notices + output.notices)

    def _words(self, table: pa.Table, texts: Strings) -> Spans:
        """Return the word spans. A text with no words gets one span, with the reason."""
        if self.options.words_column:
            words = as_listed(texts, list_column(table, self.options.words_column))
        elif (
            self.options.word_pattern or self.options.correct_boundaries
        ):  # The correction keeps punctuation.
            words = by_pattern(texts, self.options.word_pattern or r"\S+")
        else:
            words = at_white_space(texts)
        status = text_status(texts)
        words = words[status[words.row] == Status.OK]
        wordless = np.flatnonzero(np.bincount(words.row, minlength=len(texts)) == 0)
        reasons = np.where(status == Status.OK, Status.SPAN_NOT_FOUND, status)
        return merge([words, failed(wordless, reasons[wordless])])


def _has_several_words(texts: pa.Array) -> bool:
    if pc.any(pc.match_substring_regex(texts, r"\S\s+\S")).as_py():
        return True
    strings = Strings.from_arrow(texts)
    return bool((spacing.count_unspaced(strings, strings.starts, strings.ends) >= 5).any())


def _unspaced(words: pa.Array) -> tuple[str, ...]:
    not_ascii = pc.unique(words.filter(pc.invert(pc.string_is_ascii(words))))
    if not any(map(spacing.looks_like_a_phrase, not_ascii.to_pylist())):
        return ()
    return (
        "Some text is in a script that has no spaces, such as Japanese, so a whole phrase is taken "
        f"as one word. Segment it yourself and name that column with {Option('words_column')}, "
        "or score each character with " + str(Option("word_pattern", r"\w")) + ".",
    )
