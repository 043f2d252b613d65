"""Masked language models, such as BERT: a token is predicted from the text on both sides."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.objectives.base import ContextSettings, Located, Objective, ScoreReadouts
from fastcloze.engine.objectives.buckets import Windows, bucket
from fastcloze.errors import FastclozeError, Option
from fastcloze.models.batch import Outputs
from fastcloze.options import MultiPiece, Pool
from fastcloze.ragged import Strings, as_bytes, classify, expand, join, offsets_of, ranges
from fastcloze.runtime.batching import Schedule
from fastcloze.text import spacing
from fastcloze.text.blanks import touches_a_word
from fastcloze.text.edits import Spans
from fastcloze.text.status import Note, Status, all_ok, flag
from fastcloze.text.tokens import Encoder, SpanTokens, Tokens


class Masked(Objective):
    total_name, sees_both_sides = "pll_nats", True

    def __init__(self, encoder: Encoder, settings: ContextSettings) -> None:
        super().__init__(encoder, settings)
        causal = {
            Option("correct_boundaries", True): settings.correct_boundaries,
            Option("bos", False): not settings.bos,
            Option("leading_space", True): settings.leading_space,
            Option("chat", True): settings.chat,
            Option("window"): settings.window is not None,
            Option("stride"): settings.stride is not None,
        }
        if given := [flag for flag, is_given in causal.items() if is_given]:
            raise FastclozeError(
                f"{given[0]} is for causal models, and this one is masked.", "Drop it."
            )

    def fill(self, contexts: Strings, targets: Strings) -> tuple[Strings, Spans, np.ndarray]:
        texts, spans, _ = self.filled(contexts, targets)
        notes = np.zeros(len(contexts), np.int32)
        if not self.settings.has_stand_ins and (rows := touches_a_word(texts, spans)).any():
            notes[rows] = Note.CONTEXT_RETOKENIZED.where(self._changes_context(texts, spans[rows]))
        return texts, spans, notes

    def stand_ins(self, contexts: Strings) -> Strings:
        """A word would change the tokens of letters that it touches, so there one token serves."""
        plain = pa.repeat(self.plain_word, len(contexts))
        touches = touches_a_word(*self.filled(contexts, Strings.from_arrow(plain))[:2])
        return Strings.from_arrow(pc.if_else(touches, self._lone_token, plain))

    @property
    def _lone_token(self) -> str:
        """SentencePiece puts a space after a written mask, but not after an unknown character."""
        mask = self.encoder.written([self.encoder.special.mask or 0])
        return "\U0010fffd" if self.encoder.marks_first_word else mask

    def _changes_context(self, texts: Strings, spans: Spans) -> np.ndarray:
        """Return a mask of the targets that change the tokens of the text around them."""
        before = texts.between(texts.starts[spans.row], spans.start)
        after, around = texts.between(spans.end, texts.ends[spans.row]), []
        for filler in texts.between(spans.start, spans.end), self._lone_token:
            filled = join(before, filler, after)
            start = filled.starts + (spans.start - texts.starts[spans.row])
            end = filled.ends - (texts.ends[spans.row] - spans.end)
            tokens, rows = self.encoder.tokenize(filled), np.arange(len(spans))
            pieces, _ = self.encoder.locate(tokens, Spans(rows, start, end, spans.status))
            ids = np.delete(tokens.ids, ranges(pieces.first, pieces.count))
            around.append(as_bytes(ids, tokens.offsets - offsets_of(pieces.count)))
        return pc.not_equal(*around).to_numpy(zero_copy_only=False)

    def span_tokens(self, tokens: Tokens, spans: Spans) -> tuple[SpanTokens, np.ndarray]:
        located, status = super().span_tokens(tokens, spans)
        if self.settings.has_stand_ins:  # It may be a token that could not be a target.
            is_held = (status == Status.UNKNOWN_TARGET) & (located.count > 0)
            status = np.where(is_held, spans.status, status)
        return located, status

    def score_status(self, located: SpanTokens) -> np.ndarray:
        is_long = located.count > self.encoder.capacity
        is_long |= self.is_windowed(located) & (located.n_prefix > 0)  # A window could lose it.
        return flag(all_ok(len(is_long)), is_long, Status.TOO_LONG)

    def seen_to(self, located: SpanTokens) -> np.ndarray:
        return located.text_end

    def target_status(self, targets: Located) -> np.ndarray:
        """In place of a last word with no punctuation after it, the model expects a full stop."""
        status = super().target_status(targets)
        if self.settings.as_written:
            return status
        located, spans, texts = targets.span_tokens, targets.spans, targets.tokens.texts
        at_end = located.first + located.count == located.text_end
        at_end = (at_end | (spans.end >= texts.trimmed()[1][spans.row])) & (status == Status.OK)
        last = texts.character_before(spans.end[at_end])
        at_end[at_end] = ~classify(last, spacing.is_punctuation)
        return flag(status, at_end, Status.BLANK_AT_END)

    def is_windowed(self, located: SpanTokens) -> np.ndarray:
        return located.text_end - located.text_start + located.n_prefix > self.encoder.capacity

    def cost(self, located: SpanTokens) -> tuple[np.ndarray, np.ndarray]:
        n_passes = located.count * (1 + self.settings.reads_own_vectors) + (located.count > 1)
        length = located.text_end - located.text_start + located.n_prefix
        return n_passes, n_passes * np.minimum(length, self.encoder.capacity)

    def word_tokens(self, tokens: Tokens) -> np.ndarray:
        """In a script without spaces, SentencePiece would take a whole phrase for one word."""
        begins, texts = self.encoder.begins_word(tokens), tokens.texts
        if not self.settings.as_written and texts.data.max(initial=0) >= 0x80:
            is_unspaced = spacing.count_unspaced(texts, *self.encoder.places(tokens)) > 0
            begins |= is_unspaced | np.append(False, is_unspaced)[:-1]
        begins[ranges(tokens.offsets[:-1], tokens.firsts - tokens.offsets[:-1])] = False
        begins[tokens.firsts[tokens.firsts < tokens.offsets[1:]]] = True
        return begins

    def score(self, tokens: Tokens, located: SpanTokens, outputs: Outputs) -> ScoreReadouts:
        capacity = self.encoder.capacity
        windows = _per_piece(located, self.settings.multi_piece, capacity)
        at_blank = offsets_of(located.count)[:-1]
        has_own = self.settings.reads_own_vectors
        if outputs.top_k or (outputs.layers and not has_own):  # These are defined under one mask.
            several = np.flatnonzero(located.count > 1)
            at_blank[several] = len(windows) + np.arange(len(several))
            windows = windows.joined(_one_mask(located[several], capacity))
        own_tokens = None
        if has_own:  # They are read in the unmasked text, as `embed` reads them.
            span, step = expand(located.count)
            unmasked = _unmasked(located, "first", capacity)[span]
            own_tokens = slice(len(windows), len(windows) + len(span))
            windows = windows.joined(replace(unmasked, position=unmasked.position + step))
        return ScoreReadouts(partial(self._bucket, tokens, windows), at_blank, None, own_tokens)

    def embed(
        self, tokens: Tokens, located: SpanTokens, pool: Pool
    ) -> tuple[Callable[[], Schedule], np.ndarray]:
        """The graph pools a span's tokens, so each span has one readout."""
        windows = _unmasked(located, pool, self.encoder.capacity)
        return partial(self._bucket, tokens, windows), np.ones_like(located.count)

    def _bucket(self, tokens: Tokens, windows: Windows) -> Schedule:
        special, form = self.encoder.special, self.encoder.pair_form
        schedule = bucket(tokens.ids, windows, special, special.mask or 0)
        if self.settings.segments and form and form.second_type:
            for batch in schedule.buckets:
                is_separator = batch.ids == form.last_id
                is_second = is_separator.cumsum(axis=1) > is_separator
                batch.per_token["segment_ids"] = is_second.astype(np.int32)
        return schedule


def _per_piece(pieces: SpanTokens, method: MultiPiece, capacity: int) -> Windows:
    """Return one forward pass for each token of each span, in order."""
    left, length = _window(pieces, pieces.count, capacity)
    span, step = expand(pieces.count)
    first = left[span]
    position = first + step
    return Windows(
        start=(pieces.first - left)[span],
        length=length[span],
        hide_from=first if method == "joint" else position,
        hide_to=position + 1 if method == "original" else first + pieces.count[span],
        skipped=np.zeros_like(span),
        position=position,
        width=np.ones_like(span),
    )


def _one_mask(pieces: SpanTokens, capacity: int) -> Windows:
    """Return one pass for each span, with a single mask in place of all its tokens."""
    one = np.ones_like(pieces.count)
    left, length = _window(pieces, one, capacity)
    return Windows(pieces.first - left, length, left, left + 1, pieces.count - 1, left, one)


def _unmasked(pieces: SpanTokens, pool: Pool, capacity: int) -> Windows:
    """Return one pass for each span through its unmasked text. Equal ones later merge."""
    left, length = _window(pieces, pieces.count, capacity)
    position = left + pieces.count - 1 if pool == "last" else left
    width = pieces.count if pool == "mean" else np.ones_like(left)
    return Windows(pieces.first - left, length, left, left, np.zeros_like(left), position, width)


def _window(pieces: SpanTokens, width: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Return how many tokens each span's window keeps before the span, and in all.

    The window is centred on the span. Room that one side does not need goes to the other.
    """
    before = pieces.first - pieces.text_start + pieces.n_prefix
    after = pieces.text_end - pieces.first - pieces.count
    room = capacity - width
    left = np.minimum(before, np.maximum(room // 2, room - after))
    return left, left + width + np.minimum(after, room - left)
