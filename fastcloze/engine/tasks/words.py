"""The surprisal of each word of running text, and the choice among the tasks of `words`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.encode import spacing
from fastcloze.engine.encode.blanks import Spans
from fastcloze.engine.encode.spans import (
    as_listed,
    at_white_space,
    by_pattern,
    failed,
    merge,
    text_status,
)
from fastcloze.engine.encode.status import Status
from fastcloze.engine.encode.tokens import Encoder
from fastcloze.engine.objectives import objective_of
from fastcloze.engine.options import WordsCommandOptions
from fastcloze.engine.tasks import regions
from fastcloze.engine.tasks.base import OutputSlice, span_columns
from fastcloze.engine.tasks.per_text import PerText
from fastcloze.engine.tasks.per_token import PerToken
from fastcloze.engine.tasks.running_text import RunningText
from fastcloze.errors import log, option
from fastcloze.tables.ragged import Strings
from fastcloze.tables.read.columns import list_column, text_column
from fastcloze.tables.read.source import Source


def words_task(options: WordsCommandOptions) -> RunningText:
    """Choose among the three ways to add up a text's tokens: by word, by token or by text."""
    values = dict(vars(options))
    if values.pop("per_text"):
        values["surprisal_only"] = False  # It has no ranks to leave out.
        return PerText(**values)
    return PerToken(**values) if options.per_token else Words(**values)


@dataclass(frozen=True, kw_only=True)
class Words(RunningText):
    """A row for each word of each text, or with `by` for each input row."""

    @property
    def command(self) -> str:
        return "words --by" if self.by else "words"

    @property
    def hint(self) -> str:
        if self.by:
            return regions.HINT
        listed = option("words_column")
        return f"A text needs words and no blank. A {listed} must list all of them, in order."

    def prepared(self, source: Source) -> Source:
        if self.by:
            return super().prepared(source)
        if re.compile(self.word_pattern or "").groups:
            log.warning(
                f"{option('word_pattern')} has a group, which is ignored: each whole match is a "
                "word, and the text is scored as it stands, marks included. Write a group as "
                "(?:...) if that is meant. To score a marked word, use score with "
                f"{option('target_pattern')}."
            )
        texts = (text_column(table, self.text_column).to_arrow() for table in source.tables())
        if source.n_rows and not any(map(_has_several_words, texts)):
            log.warning(
                "Every text is a single word, and is scored with no context. If the rows are the "
                "words of longer texts, name the column that tells the texts apart with "
                f"{option('by')}."
            )
        return source

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        return self._of_cells(table, encoder) if self.by else self._of_texts(table, encoder)

    def _of_cells(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        texts, spans, notes = self.regions.spans_of_cells(table, objective_of(encoder, self.view))
        for some, output in self.score_targets(texts, spans, encoder, notes):
            yield replace(output, rows=np.arange(some.start, some.stop))  # Each row is a span.

    def _of_texts(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        given = text_column(table, self.text_column)
        starts, ends = objective_of(encoder, self.view).without_markers(given)
        texts = Strings.from_arrow(given.between(starts, ends))
        spans = self._words(table, texts)
        shift = (starts - texts.starts)[spans.row] * (spans.status == Status.OK)
        as_given = Spans(spans.row, spans.start + shift, spans.end + shift, spans.status)
        labels = span_columns(given, as_given, "word_index")
        notices = () if self.words_column or self.word_pattern else _unspaced(labels["word"])
        for some, output in self.score_targets(texts, spans, encoder):
            yield replace(output.labelled(labels, some), notices=notices + output.notices)

    def _words(self, table: pa.Table, texts: Strings) -> Spans:
        """At least one span, if only a failed one, for each text."""
        if self.words_column:
            found = as_listed(texts, list_column(table, self.words_column))
        elif self.word_pattern or self.correct_boundaries:  # The correction keeps punctuation.
            found = by_pattern(texts, self.word_pattern or r"\S+")
        else:
            found = at_white_space(texts)
        status = text_status(texts)
        found = found[status[found.row] == Status.OK]
        wordless = np.flatnonzero(np.bincount(found.row, minlength=len(texts)) == 0)
        reasons = np.where(status == Status.OK, Status.SPAN_NOT_FOUND, status)
        return merge([found, failed(wordless, reasons[wordless])])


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
        f"as one word. Segment it yourself and name that column with {option('words_column')}, "
        "or score each character with " + option("word_pattern", r"\w") + ".",
    )
