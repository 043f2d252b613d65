"""What the three tasks of `words` share: their input, and their options."""

from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.objectives.base import ContextSettings, Objective
from fastcloze.engine.options import WordsOptions
from fastcloze.engine.tasks import regions
from fastcloze.engine.tasks.regions import Regions
from fastcloze.engine.tasks.scoring import Scoring
from fastcloze.errors import FastclozeError, Option, OptionError, refuse_beside
from fastcloze.ragged import Strings
from fastcloze.tables.read.columns import WantedColumn, text_column
from fastcloze.tables.read.source import Source
from fastcloze.text.blanks import CLOSERS, MASKS
from fastcloze.text.cleaning import clean, ignoring
from fastcloze.text.doubts import Doubts
from fastcloze.text.doubts.words import check_texts
from fastcloze.text.edits import Edited
from fastcloze.text.patterns import Pattern
from fastcloze.text.status import Status, all_ok, flag
from fastcloze.text.tokens import SpanTokens, Tokens

_WITH_PUNCTUATION = r"\S+"
# The spans that cover the texts that can be scored, the text of each span, and each text's status.
Covering = tuple[SpanTokens, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class RunningText(Scoring):
    """Each input row is a text, or with `by` one word or region of a text."""

    options: WordsOptions = field(default_factory=WordsOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        options, attach = self.options, self.options.attach_punctuation
        if (options.join is not None or attach) and not options.has_cells:
            raise OptionError(
                Option("attach_punctuation", True) if attach else Option("join"),
                f"needs {Option('by')} or {Option('one_text', True)}, to say which rows make a "
                "text.",
            )
        if options.words_column and options.word_pattern:
            raise FastclozeError(
                f"Give {Option('words_column')} or {Option('word_pattern')}, not both."
            )
        if options.by:
            refuse_beside(Option("by"), one_text=options.one_text)
        if options.has_cells:
            self._refuse_own_words(Option("by") if options.by else Option("one_text", True))
        if options.context_words:  # Each word then has a window of its own.
            refuse_beside(Option("context_words"), stride=options.stride)
        for name, example in {"word_pattern": r"\S+ or \w+", "ignore": r"<EOS>|\{BR\}"}.items():
            Pattern(name, getattr(options, name) or "").require_valid(f"Try {example}.")

    def _refuse_own_words(self, other: Option) -> None:
        refuse_beside(
            other, words_column=self.options.words_column, word_pattern=self.options.word_pattern
        )

    def refuse_options_of_words(self, mode: str) -> None:
        self._refuse_own_words(Option(mode, True))
        refuse_beside(Option(mode, True), top_k=self.options.top_k, segments=self.options.segments)
        if self.options.context_words and not self.options.has_cells:
            raise OptionError(
                Option("context_words"),
                f"cuts the text around each word, and {Option(mode, True)} has no words.",
                f"Drop it, and give {Option('word_pattern', _WITH_PUNCTUATION)} for words that "
                "cover the whole text.",
            )

    @property
    def settings(self) -> ContextSettings:
        return replace(
            super().settings,
            is_running_text=not self.options.context_words,
            stride=self.options.stride,
        )

    @property
    def regions(self) -> Regions:
        return Regions(self.options)

    def columns(self) -> list[WantedColumn]:
        return self._own_columns() + self.prefix_columns()

    def _own_columns(self) -> list[WantedColumn]:
        keys = [WantedColumn(name, Option("by"), "key") for name in self.options.by or []]
        wanted = [*keys, WantedColumn(self.options.text_column, Option("text_column"))]
        if self.options.words_column:
            wanted.append(WantedColumn(self.options.words_column, Option("words_column"), "list"))
        return wanted

    def doubts(self, source: Source) -> Doubts:
        options = self.options
        self._require_quick_patterns(source)
        allowed = [*MASKS, *(CLOSERS if options.segments else ())]  # A blank has its own status.
        doubts = Doubts(allowed=[marker.decode() for marker in allowed], ignored=options.ignore)
        if options.has_cells:
            self.regions.check(source, doubts)
        elif not options.as_written:
            is_said = bool(options.per_text or options.words_column or options.word_pattern)
            columns = (self.shown_texts(table).texts for table in source.tables())
            check_texts(columns, doubts, may_be_single_words=is_said)
        return doubts

    def _require_quick_patterns(self, source: Source) -> None:
        options, first_row = self.options, 0
        for table in source.tables() if options.ignore or options.word_pattern else ():
            if options.ignore:
                cells = pc.utf8_trim_whitespace(text_column(table, options.text_column).to_arrow())
                Pattern("ignore", options.ignore).require_quick(
                    Strings.from_arrow(cells), first_row
                )
            if options.word_pattern:
                texts = self.shown_texts(table).texts
                texts = texts if options.as_written else clean(texts)
                Pattern("word_pattern", options.word_pattern).require_quick(texts, first_row)
            first_row += len(table)

    def prepared(self, source: Source) -> Source:
        return self.regions.with_whole_texts(source) if self.options.has_cells else source

    def left_out(self, names: list[str]) -> list[str]:
        if self.options.has_cells:
            return regions.ADDED.names
        return [column.name for column in self._own_columns()]

    def texts(self, table: pa.Table) -> dict[str, Strings]:
        cells = text_column(table, self.options.text_column)
        return {"text": cells, "word": cells} if self.options.has_cells else {"text": cells}

    def shown_texts(self, table: pa.Table) -> Edited:
        """Return each row's text without what the user has asked to ignore."""
        return ignoring(Edited(text_column(table, self.options.text_column)), self.options.ignore)


def cover(objective: Objective, tokens: Tokens, status: np.ndarray) -> Covering:
    """Cut whole texts into the spans that the objective scores at once."""
    first = np.flatnonzero(objective.word_tokens(tokens))
    row = np.searchsorted(tokens.offsets, first, "right") - 1
    count = np.minimum(np.append(first[1:], len(tokens.ids)), tokens.offsets[row + 1]) - first
    spans = tokens.spans(row, first, count)
    worst = all_ok(len(status))
    np.maximum.at(worst, row, objective.score_status(spans))
    status = np.where(status == Status.OK, worst, status)
    status = flag(status, np.bincount(row, minlength=len(status)) == 0, Status.NO_CONTEXT)
    is_ok = status[row] == Status.OK
    return spans[is_ok], row[is_ok], status
