"""The surprisal of each word of running text, and the choice among the tasks of `words`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from fastcloze.engine.objectives import objective_of
from fastcloze.engine.objectives.base import Objective
from fastcloze.engine.options import WordsOptions
from fastcloze.engine.tasks import regions
from fastcloze.engine.tasks.base import OutputSlice, some_texts_at_a_time, span_columns
from fastcloze.engine.tasks.per_text import PerText
from fastcloze.engine.tasks.per_token import PerToken
from fastcloze.engine.tasks.running_text import RunningText
from fastcloze.errors import Option
from fastcloze.ragged import Strings
from fastcloze.tables.read.columns import list_column, text_column
from fastcloze.text.cleaning import cleaned, ignoring
from fastcloze.text.edits import Edited, Spans
from fastcloze.text.joining import without_region_marks
from fastcloze.text.spans import (
    are_phrases,
    as_listed,
    at_every_space,
    at_white_space,
    by_pattern,
    failed,
    merge,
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

    unit = "words"

    @property
    def command(self) -> str:
        return "words --by" if self.options.has_cells else "words"

    @property
    def hint(self) -> str:
        if self.options.has_cells:
            return regions.HINT
        listed = Option("words_column")
        return f"A text needs words and no blank. A {listed} must list all of them, in order."

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        objective, column = objective_of(encoder, self.settings), self.options.text_column
        if self.options.has_cells:
            return self._of_cells(table, objective)
        return some_texts_at_a_time(table, column, encoder, lambda t: self._of_texts(t, objective))

    def _of_cells(self, table: pa.Table, objective: Objective) -> Iterator[OutputSlice]:
        texts, spans, seams, _, prefixes = self.regions.cells_of(table, objective)
        for some, output in self.score_targets(texts, spans, objective.encoder, 0, seams, prefixes):
            yield replace(output, rows=np.arange(some.start, some.stop))  # Each row is a span.

    def _of_texts(self, table: pa.Table, objective: Objective) -> Iterator[OutputSlice]:
        options, read = self.options, objective.read(self.shown_texts(table))
        texts, spans = read.texts, self._words(table, read.texts, objective.text_status(read.texts))
        given = text_column(table, options.text_column)
        labels = span_columns(given, read.back(spans), "word_index")
        if not options.as_written:
            if options.words_column or options.word_pattern:
                read = objective.read(without_region_marks(texts, spans, options.word_pattern))
                texts, spans = read.texts, read.forward(spans)
            else:
                spans = spans.flagged(are_phrases(texts, spans), Status.NO_WORD_BOUNDARIES)
        prefixes = objective.keeping_spaces(objective.prefixes(table), given, texts)[spans.row]
        for some, output in self.score_targets(texts, spans, objective.encoder, prefixes=prefixes):
            yield output.labelled(labels, some)

    def _words(self, table: pa.Table, texts: Strings, status: np.ndarray) -> Spans:
        """Return the word spans. A text with no words gets one span, with the reason."""
        options = self.options
        if options.words_column:
            words = as_listed(texts, self._listed(list_column(table, options.words_column)))
        elif options.word_pattern:
            words = by_pattern(texts, options.word_pattern)
        elif options.correct_boundaries:  # The correction keeps punctuation.
            words = at_every_space(texts)
        else:
            words = at_white_space(texts)
        words = words[status[words.row] == Status.OK]
        wordless = np.flatnonzero(np.bincount(words.row, minlength=len(texts)) == 0)
        reasons = np.where(status == Status.OK, Status.SPAN_NOT_FOUND, status)
        return merge([words, failed(wordless, reasons[wordless])])

    def _listed(self, lists: list[list[str | None] | None]) -> list[list[str]]:
        """Return the user's lists of words, with the edits that their texts have had."""
        given = pa.array(lists, pa.large_list(pa.large_string())).fill_null([])
        words = ignoring(Edited(Strings.from_arrow(given.flatten())), self.options.ignore)
        flat = (words if self.options.as_written else cleaned(words)).texts.to_arrow()
        return list(pa.LargeListArray.from_arrays(given.offsets, flat).to_pylist())
