"""What the three tasks of `words` share: their input, and their options."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from fastcloze.engine.encode.status import Status, all_ok, flag
from fastcloze.engine.encode.tokens import SpanTokens, Tokens
from fastcloze.engine.objectives.base import Objective, View
from fastcloze.engine.options import WordsOptions
from fastcloze.engine.tasks import regions
from fastcloze.engine.tasks.regions import Regions
from fastcloze.engine.tasks.scoring import Scoring
from fastcloze.errors import FastclozeError, option
from fastcloze.tables.ragged import Strings
from fastcloze.tables.read.columns import WantedColumn, text_column
from fastcloze.tables.read.source import Source

_WITH_PUNCTUATION = r"\S+"
# The spans that cover the texts that can be scored, the text of each span, and each text's status.
Covering = tuple[SpanTokens, np.ndarray, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class RunningText(WordsOptions, Scoring):
    """Each input row is a text, or with `by` one word or region of a text."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.join is not None or self.attach_punctuation) and not self.by:
            named = option("attach_punctuation" if self.attach_punctuation else "join")
            raise FastclozeError(f"{named} needs {option('by')}, to say which rows make a text.")
        if self.words_column and self.word_pattern:
            raise FastclozeError(
                f"Give {option('words_column')} or {option('word_pattern')}, not both."
            )
        if self.by:
            self._refuse_own_words(option("by"))
        if self.context_words:  # Each word then has a window of its own.
            self.refuse(option("context_words"), stride=self.stride)
        try:
            re.compile(self.word_pattern or "")
        except re.error as error:
            raise FastclozeError(
                f"{option('word_pattern')} is not a regular expression ({error}). Try \\S+ or \\w+."
            ) from None

    def _refuse_own_words(self, other: str) -> None:
        self.refuse(other, words_column=self.words_column, word_pattern=self.word_pattern)

    def refuse_options_of_words(self, mode: str) -> None:
        self._refuse_own_words(option(mode, True))
        self.refuse(option(mode, True), top_k=self.top_k, segments=self.segments)
        if self.context_words and not self.by:
            raise FastclozeError(
                f"{option('context_words')} cuts the text around each word, and "
                f"{option(mode, True)} has no words. Drop it, and give "
                f"{option('word_pattern', _WITH_PUNCTUATION)} for words that cover the whole text."
            )

    @property
    def view(self) -> View:
        return replace(super().view, is_running_text=not self.context_words, stride=self.stride)

    @property
    def regions(self) -> Regions:
        separator = " " if self.join is None else self.join
        return Regions(self.by or [], self.text_column, separator, self.attach_punctuation)

    def columns(self) -> list[WantedColumn]:
        keys = [WantedColumn(name, option("by"), "key") for name in self.by or []]
        wanted = [*keys, WantedColumn(self.text_column, option("text_column"))]
        if self.words_column:
            wanted.append(WantedColumn(self.words_column, option("words_column"), "list"))
        return wanted

    def prepared(self, source: Source) -> Source:
        return self.regions.with_whole_texts(source) if self.by else source

    def unrepeated_columns(self, names: list[str]) -> list[str]:
        return regions.ADDED.names if self.by else [column.name for column in self.columns()]

    def examples(self, table: pa.Table) -> dict[str, Strings]:
        cells = text_column(table, self.text_column)
        return {"text": cells, "word": cells} if self.by else {"text": cells}

    def options(self) -> dict[str, object]:
        """The separator is stored in a list, since it may be empty."""
        return super().options() | ({"join": [self.regions.separator]} if self.by else {})


def cover(objective: Objective, tokens: Tokens, status: np.ndarray) -> Covering:
    """Cut whole texts into the spans that the objective scores at once."""
    first = np.flatnonzero(objective.word_tokens(tokens))
    row = np.searchsorted(tokens.offsets, first, "right") - 1
    text_start, text_end = objective.text_starts(tokens)[row], tokens.offsets[row + 1]
    count = np.minimum(np.append(first[1:], len(tokens.ids)), text_end) - first
    spans = SpanTokens(first, count, text_start, text_end)
    worst = all_ok(len(status))
    np.maximum.at(worst, row, objective.score_status(spans))
    status = np.where(status == Status.OK, worst, status)
    status = flag(status, np.bincount(row, minlength=len(status)) == 0, Status.NO_CONTEXT)
    is_ok = status[row] == Status.OK
    return spans[is_ok], row[is_ok], status
