"""An objective is the way a kind of model predicts. It turns spans into sequences and readouts."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import pyarrow as pa

from fastcloze.errors import FastclozeError, Option
from fastcloze.models.batch import Outputs, Results
from fastcloze.options import MultiPiece, Pool
from fastcloze.ragged import Strings, matches
from fastcloze.runtime.batching import Schedule
from fastcloze.text import typos
from fastcloze.text.blanks import (
    CLOSERS,
    Filled,
    fill_blanks,
    find_blanks,
    has_blank,
    without_markers,
)
from fastcloze.text.cleaning import cleaned, without_edge_spaces
from fastcloze.text.contexts import fill_template
from fastcloze.text.edits import Edited, Spans
from fastcloze.text.prefixes import NO_PREFIXES, Prefixes
from fastcloze.text.separators import count_separators, joined_as_pairs
from fastcloze.text.status import Note, Status, all_ok, flag
from fastcloze.text.tokens import Encoder, SpanTokens, Tokens


@dataclass(frozen=True, kw_only=True)
class ContextSettings:
    """How a task's texts are shown to the model. An objective refuses the settings it lacks."""

    as_written: bool = False
    multi_piece: MultiPiece = "l2r"
    segments: bool = False
    correct_boundaries: bool = False
    bos: bool = True
    leading_space: bool = False
    window: int | None = None
    prefix: str | None = None  # A template, whose braces name columns.
    chat: bool = False
    chat_date: str | None = None
    has_stand_ins: bool = False  # The targets only hold the places of blanks.
    reads_own_vectors: bool = False  # Vectors are of a span's own tokens, and not of its blank.
    # Running text has its windows at fixed places, `stride` apart. A target has one of its own.
    is_running_text: bool = False
    stride: int | None = None


@dataclass(frozen=True)
class ScoreReadouts:
    """The readouts that score some spans: one for each of their tokens, in order, and then any
    others that the objective needs."""

    bucket: Callable[[], Schedule]
    at_blank: np.ndarray  # For each span, the readout that gives its distribution and its vector.
    # With --correct-boundaries: what to add to each span's log probability, or NaN for nothing.
    correction: Callable[[Results], np.ndarray] | None = None
    # With `ContextSettings.reads_own_vectors`: a readout of each token itself.
    own_tokens: slice | None = None


@dataclass(frozen=True)
class Located:
    tokens: Tokens
    spans: Spans
    span_tokens: SpanTokens
    status: np.ndarray
    notes: np.ndarray

    def __getitem__(self, some: slice) -> "Located":
        by_span = self.spans[some], self.span_tokens[some], self.status[some], self.notes[some]
        return Located(self.tokens, *by_span)


class Objective(ABC):
    total_name: ClassVar[str]  # The name of the column with a whole text's log probability.
    sees_both_sides: ClassVar[bool]  # Whether the text after a span affects it.
    start_tokens: tuple[bytes, ...] = ()  # Written at a text's start, these stand for ours.
    notices: tuple[str, ...] = ()  # Warnings about the options, each of which is shown once.

    def __init__(self, encoder: Encoder, settings: ContextSettings) -> None:
        self.encoder, self.settings = encoder, settings
        if settings.segments and not encoder.pair_form:
            raise FastclozeError(
                "This model's tokenizer does not join pairs.", f"Drop {Option('segments', True)}."
            )

    @abstractmethod
    def fill(self, contexts: Strings, targets: Strings) -> tuple[Strings, Spans, np.ndarray]:
        """Return the contexts with their targets put in, the targets' spans, and notes."""

    def filled(
        self, contexts: Strings, targets: Strings, *, is_continuation: bool = False
    ) -> Filled:
        return fill_blanks(
            contexts,
            targets,
            self.start_tokens,
            is_continuation=is_continuation,
            as_written=self.settings.as_written,
        )

    def stand_ins(self, contexts: Strings) -> Strings:
        """Return a placeholder target for each context, which only keeps the blank's place."""
        return Strings.from_arrow(pa.repeat(f" {self.plain_word}", len(contexts)))

    @cached_property
    def plain_word(self) -> str:
        """A short word that the tokenizer knows."""
        if self.encoder.tokenizer.token_to_id("x") is not None:
            return "x"
        letters = (token for token in self.encoder.tokenizer.get_vocab() if token.isalpha())
        return min(letters, key=lambda token: (len(token), not token.islower(), token))

    def read(self, given: Edited) -> Edited:
        """Return whole texts as a reader saw them, without any written start and end tokens."""
        if self.settings.as_written:
            return given.cut_to(*without_markers(given.texts, self.start_tokens))
        texts = (edited := cleaned(given)).texts
        starts, ends = without_markers(texts, self.start_tokens)
        return edited.cut_to(*without_edge_spaces(texts, starts, ends))

    def spaced(self, edited: Edited) -> Edited:
        """Apply --leading-space."""
        return edited

    def prefixes(self, table: pa.Table) -> Prefixes:
        """Return each row's prefix, as the model is to see it."""
        if not self.settings.prefix:
            return NO_PREFIXES
        given = fill_template(self.settings.prefix, table, self.settings.as_written, trims=False)
        return Prefixes(given.to_arrow().dictionary_encode())

    def keeping_spaces(
        self,
        prefixes: Prefixes,
        given: Strings,
        shown: Strings,
        targets: Strings | None = None,
        rows: np.ndarray | slice = slice(None),
    ) -> Prefixes:
        """A space that began a `given` text, and that the `shown` one lacks, goes to its prefix.

        So does a target's, whose blank began the text. `rows` has the text of each prefix.
        """
        if prefixes.coded is None or self.settings.chat:
            return prefixes
        had_one = _begins_with_a_space(given)
        if targets is not None:
            had_one |= _begins_with_a_space(targets) & np.isin(given.starts, find_blanks(given)[0])
        return prefixes.with_spaces((had_one & ~_begins_with_a_space(shown))[rows])

    def tokenize(self, texts: Strings, prefixes: Prefixes) -> Tokens:
        """A start token that is written at a prefix's beginning stands for ours.

        A chat's answer is tokenized apart, unless the tokenizer would then put a space before it.
        """
        if self.settings.chat:
            is_apart = not self.encoder.marks_first_word
            return self.encoder.tokenize(texts, prefixes.texts, is_apart=is_apart)
        tokens = self.encoder.tokenize(texts, prefixes.texts)
        has_start = self.settings.bos and self.settings.prefix
        return tokens.skipping(self.encoder.special.before) if has_start else tokens

    def whole_texts(self, texts: Strings, prefixes: Prefixes) -> tuple[Tokens, np.ndarray]:
        """Return the tokens and the statuses of texts that are scored from end to end."""
        tokens = self.tokenize(texts, prefixes)
        status = flag(
            self.text_status(texts), prefixes.is_missing(len(texts)), Status.MISSING_VALUE
        )
        return tokens, flag(status, tokens.is_misaligned, Status.TARGET_NOT_ALIGNED)

    def text_status(self, texts: Strings) -> np.ndarray:
        """Return each whole text's status. It must have a value, and hold no blank."""
        is_missing = texts.is_blank()
        if not self.settings.as_written:
            is_missing |= typos.is_missing(texts)
        status = flag(all_ok(len(texts)), is_missing, Status.MISSING_VALUE)
        status = flag(status, has_blank(texts), Status.MULTIPLE_BLANKS)
        return flag(status, self._has_unknown_marker(texts), Status.UNKNOWN_MARKER)

    def _has_unknown_marker(self, texts: Strings) -> np.ndarray:
        if self.settings.as_written:
            return np.zeros(len(texts), bool)
        separators = CLOSERS if self.settings.segments else ()
        return typos.has_unknown_marker(texts, self.encoder.tokenizer, separators)

    def locate(self, texts: Strings, spans: Spans, prefixes: Prefixes = NO_PREFIXES) -> Located:
        """Tokenize the texts, and find each span's tokens, its status and the notes on its text.

        `prefixes` has one for each span.
        """
        spans = spans.flagged(prefixes.is_missing(len(spans)), Status.MISSING_VALUE)
        if self.settings.segments and (form := self.encoder.pair_form):
            texts, spans = joined_as_pairs(texts, spans, form.separator)
        spans = spans.flagged(self._has_unknown_marker(texts)[spans.row], Status.UNKNOWN_MARKER)
        spaced = self.spaced(Edited(texts))
        texts, spans, prefixes = prefixes.by_text(spaced.texts, spaced.forward(spans))
        tokens = self.tokenize(texts, prefixes)
        spans = spans.moved(tokens.shifts[spans.row])
        located, status = self.span_tokens(tokens, spans)
        if self.settings.segments:  # A window might leave out the separator.
            is_pair = count_separators(texts)[spans.row] > 0
            status = flag(status, self.is_windowed(located) & is_pair, Status.TOO_LONG)
        notes = self.context_notes(tokens, spans.row, located)
        return Located(tokens, spans, located, status, notes)

    def target_status(self, targets: Located) -> np.ndarray:
        """Return the statuses that the spans have when they are scored, and not only embedded."""
        is_ok = targets.status == Status.OK
        return np.where(is_ok, self.score_status(targets.span_tokens), targets.status)

    def context_notes(self, tokens: Tokens, row: np.ndarray, located: SpanTokens) -> np.ndarray:
        """Return the notes on what the model sees around each span. `row` is the span's text."""
        is_unknown = self.encoder.has_unknown_context(tokens, row, located, self.seen_to(located))
        n_separators = count_separators(tokens.own_texts)[row]
        if n_separators.any():  # The span itself may be one.
            n_separators -= self.encoder.is_end_token(tokens, located.first, located.count)
        has_separator = n_separators > int(self.settings.segments)
        notes = Note.WINDOWED.where(self.is_windowed(located))
        notes |= Note.UNKNOWN_CONTEXT.where(is_unknown)
        return notes | Note.INNER_SEPARATOR.where(has_separator)

    def span_tokens(self, tokens: Tokens, spans: Spans) -> tuple[SpanTokens, np.ndarray]:
        return self.encoder.locate(tokens, spans)

    @abstractmethod
    def score_status(self, located: SpanTokens) -> np.ndarray:
        """Return each span's status: OK if this kind of model can score it."""

    @abstractmethod
    def seen_to(self, located: SpanTokens) -> np.ndarray:
        """Return, for each span, the index after the last token that the model sees."""

    @abstractmethod
    def is_windowed(self, located: SpanTokens) -> np.ndarray:
        """Return a mask of the spans whose context is cut to fit the window."""

    @abstractmethod
    def cost(self, located: SpanTokens) -> tuple[np.ndarray, np.ndarray]:
        """Return estimates of each span's number of readouts, and of its input tokens."""

    @abstractmethod
    def word_tokens(self, tokens: Tokens) -> np.ndarray:
        """Return a mask of the tokens that begin a span when a whole text is scored."""

    @abstractmethod
    def score(self, tokens: Tokens, located: SpanTokens, outputs: Outputs) -> ScoreReadouts: ...

    @abstractmethod
    def embed(
        self, tokens: Tokens, located: SpanTokens, pool: Pool
    ) -> tuple[Callable[[], Schedule], np.ndarray]:
        """Return a function that makes the schedule, and each span's number of readouts.

        The spans are read in their unmasked texts. A span's readouts are still to be pooled.
        """


def _begins_with_a_space(texts: Strings) -> np.ndarray:
    return matches(texts.to_arrow(), r"^\p{Zs}")
