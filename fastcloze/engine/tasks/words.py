"""The surprisal of each word of running text, and the choice among the tasks of `words`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.encode import words as segment
from fastcloze.engine.encode.blanks import Spans
from fastcloze.engine.encode.spans import UNSPACED, failed, merge, text_status
from fastcloze.engine.encode.status import Status
from fastcloze.engine.encode.tokens import Encoder
from fastcloze.engine.objectives import objective_of
from fastcloze.engine.options import WordsOptions
from fastcloze.engine.tasks.base import OutputSlice, Task, span_columns
from fastcloze.engine.tasks.per_text import PerText
from fastcloze.engine.tasks.per_token import PerToken, RegionTokens
from fastcloze.engine.tasks.regions import Regions
from fastcloze.engine.tasks.score import Scoring
from fastcloze.errors import FastclozeError, log, option
from fastcloze.tables.ragged import Strings
from fastcloze.tables.read.columns import list_column, text_column
from fastcloze.tables.read.source import Source

_OF_WORDS = "words_column", "word_pattern", "top_k", "segments"


@dataclass(frozen=True, kw_only=True)
class Words(WordsOptions, Scoring):
    command = "words"
    hint = (
        f"A text needs words and no blank. A {option('words_column')} must list all of them, in "
        "order."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.words_column and self.word_pattern:
            raise FastclozeError(
                f"Give {option('words_column')} or {option('word_pattern')}, not both."
            )
        try:
            re.compile(self.word_pattern or "")
        except re.error as error:
            raise FastclozeError(
                f"{option('word_pattern')} is not a regular expression ({error}). Try \\S+ or \\w+."
            ) from None

    def prepared(self, source: Source) -> Source:
        if re.compile(self.word_pattern or "").groups:
            log.warning(
                f"{option('word_pattern')} has a group, which is ignored: each whole match is a "
                "word, and the text is scored as it stands, marks included. Write a group as "
                "(?:...) if that is meant. To score a marked word, use score with "
                f"{option('target_pattern')}."
            )
        texts = (text_column(table, self.text_column).to_arrow() for table in source.tables())
        spaced = (pc.match_substring_regex(column, rf"\S\s+\S|{UNSPACED}{{5}}") for column in texts)
        if source.n_rows and not any(pc.any(column).as_py() for column in spaced):
            log.warning(
                "Every text is a single word, and is scored with no context. If the rows are the "
                "words of longer texts, name the column that tells the texts apart with "
                f"{option('by')}."
            )
        return source

    def columns(self) -> dict[str, str]:
        listed = {self.words_column: option("words_column")} if self.words_column else {}
        return {self.text_column: option("text_column")} | listed

    def unrepeated_columns(self, names: list[str]) -> list[str]:
        return list(self.columns())

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        given = text_column(table, self.text_column)
        starts, ends = objective_of(encoder, self).without_markers(given)
        texts = Strings.from_arrow(given.between(starts, ends))
        spans = self._words(table, texts)
        shift = (starts - texts.starts)[spans.row] * (spans.status == Status.OK)
        as_given = Spans(spans.row, spans.start + shift, spans.end + shift, spans.status)
        labels = span_columns(given, as_given, "word_index")
        notices = () if self.words_column or self.word_pattern else _unspaced(labels["word"])
        for some, output in self.score_spans(texts, spans, encoder):
            yield replace(output.labelled(labels, some), notices=notices + output.notices)

    def _words(self, table: pa.Table, texts: Strings) -> Spans:
        """At least one span, if only a failed one, for each text."""
        if self.words_column:
            found = segment.as_listed(texts, list_column(table, self.words_column))
        elif self.word_pattern or self.correct_boundaries:  # The correction keeps punctuation.
            found = segment.by_pattern(texts, self.word_pattern or r"\S+")
        else:
            found = segment.at_white_space(texts)
        status = text_status(texts)
        found = found[status[found.row] == Status.OK]
        wordless = np.flatnonzero(np.bincount(found.row, minlength=len(texts)) == 0)
        reasons = np.where(status == Status.OK, Status.SPAN_NOT_FOUND, status)
        return merge([found, failed(wordless, reasons[wordless])])


def _unspaced(words: pa.Array) -> tuple[str, ...]:
    """Han characters in a long run, or on both sides of kana, are not one word. Words in the
    other such scripts can be long."""
    han = "[\u4e00-\u9fff]"
    signs = f"{han}{{5}}|{han}[がをにはでと]{han}|{UNSPACED}{{20}}|{UNSPACED}[、。，]{UNSPACED}"
    runs_on = pc.match_substring_regex(words, signs)
    if not pc.any(runs_on).as_py():
        return ()
    return (
        "Some text is in a script that has no spaces, such as Japanese, so a whole phrase is taken "
        f"as one word. Segment it yourself and name that column with {option('words_column')}, "
        "or score each character with " + option("word_pattern", r"\w") + ".",
    )


def words_task(*, per_text: bool = False, **given: Any) -> Task:
    """Make the task that some `WordsOptions` ask for."""
    values = vars(options := WordsOptions(**given))

    def refuse(names: tuple[str, ...], flag: str) -> None:
        if given := [option(name) for name in names if values[name]]:
            raise FastclozeError(f"{given[0]} has no meaning with {flag}. Drop one of them.")

    if (options.join is not None or options.attach_punctuation) and not options.by:
        flag = option("attach_punctuation", True) if options.attach_punctuation else option("join")
        raise FastclozeError(f"{flag} needs {option('by')}, to say which rows make a text.")
    if per_text:
        refuse((*_OF_WORDS, "by", "per_token"), option("per_text", True))
        return PerText(**vars(replace(options, surprisal_only=False)))
    if options.per_token:
        refuse((*_OF_WORDS, "correct_boundaries"), option("per_token", True))
        return (RegionTokens if options.by else PerToken)(**values)
    if options.by:
        refuse(("words_column", "word_pattern"), option("by"))
        return Regions(**values)
    return Words(**values)
