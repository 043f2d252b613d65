"""Causal language models, such as GPT-2: a token is predicted from the text before it.

docs/methods.md states the conventions for the start token, windows and word boundaries.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from fastcloze.engine.objectives.base import ContextSettings, Objective, ScoreReadouts
from fastcloze.engine.objectives.prefix_trees import pack_trees
from fastcloze.errors import FastclozeError, Option, OptionError
from fastcloze.models.batch import Outputs, Results
from fastcloze.options import Pool
from fastcloze.ragged import Strings, expand, matches, offsets_of, past_previous_true, ranges
from fastcloze.runtime.batching import Schedule
from fastcloze.text.blanks import has_blank
from fastcloze.text.edits import Edited, Spans
from fastcloze.text.prefixes import Prefixes, chat_prompt, spaces_its_answers
from fastcloze.text.status import Note, Status, all_ok, flag
from fastcloze.text.tokens import Encoder, SpanTokens, Tokens

_DEFAULT_WINDOW_TOKENS = 2048  # On the CPU, attention's memory grows with the square of this.
_SPAN_TOKENS = 2048
_PACKING_COST = 4  # Packing a token takes this many times the memory of writing it out.


class Causal(Objective):
    total_name, sees_both_sides = "log_prob_nats", False

    def __init__(self, encoder: Encoder, settings: ContextSettings) -> None:
        super().__init__(encoder, settings)
        limit = encoder.sizes.max_tokens
        window = settings.window or min(limit, _DEFAULT_WINDOW_TOKENS)
        least = max(len(encoder.special.before), 1) + 1
        if not least <= window <= limit:
            raise OptionError(
                Option("window"), f"must be from {least} to this model's {limit:,} tokens."
            )
        if settings.chat and not encoder.special.chat:
            raise OptionError(
                Option("chat", True),
                "needs a chat template, and this model has none.",
                "Use its instruction-tuned version, or drop that. A bundle from before 0.4.0 must "
                "be exported again.",
            )
        has_start = settings.bos and not settings.chat  # A chat template writes any start token.
        if has_start and not encoder.special.before:
            raise FastclozeError(
                "This model has no special token that could start a text.",
                f'Add {Option("bos", False)}, or if it was trained with one, set "bos_token" in '
                "its tokenizer_config.json.",
            )
        if settings.multi_piece != "l2r":
            self.notices = (f"{Option('multi_piece')} does not apply to a causal model.",)
        self._start = encoder.special.before if has_start else []
        self.start_tokens = tuple(encoder.written([token]).encode() for token in self._start)
        self._window = window
        self.capacity = window - len(self._start)  # For a prefix and the text's own tokens.
        if (settings.stride or 0) > window - max(len(self._start), 1) and settings.is_running_text:
            raise OptionError(
                Option("stride"), f"must be less than the window's {window:,} tokens."
            )
        if settings.segments:
            raise OptionError(
                Option("segments", True),
                "is for masked models, and this one is causal.",
                "Drop it.",
            )
        if settings.correct_boundaries and not encoder.marks_word_starts:
            raise OptionError(
                Option("correct_boundaries", True),
                "is for tokens that begin with a space, and this model's do not.",
                "If they mark the end of a word, the plain figure is already right. Drop it.",
            )

    def fill(self, contexts: Strings, targets: Strings) -> tuple[Strings, Spans, np.ndarray]:
        texts, spans, after = self.filled(contexts, targets, is_continuation=True)
        is_kept = self.settings.as_written and has_blank(contexts)
        texts, spans = self._with_end_tokens_attached(texts, spans, is_kept)
        return texts, spans, Note.RIGHT_CONTEXT_UNUSED.where(matches(after, r"[\pL\pN]"))

    def _with_end_tokens_attached(
        self, texts: Strings, spans: Spans, is_kept: np.ndarray | bool
    ) -> tuple[Strings, Spans]:
        """No space comes before an end token in the texts that a model has learned from."""
        is_end = np.zeros(len(spans), bool)
        for end in self.encoder.special.ends:
            spaced = f" {self.encoder.written([end])}".encode()
            fits = (spans.end - spans.start == len(spaced) - 1) & (spans.start > texts.starts)
            is_end[fits] |= texts.has_at(spans.start[fits] - 1, spaced, spans.end[fits])
        is_end &= np.logical_not(is_kept)
        edited = Edited(texts).replacing(spans.start[is_end] - 1, spans.start[is_end])
        return edited.texts, edited.forward(spans)

    def prefixes(self, table: pa.Table) -> Prefixes:
        prefixes = super().prefixes(table)
        if self.settings.chat and (chat := self.encoder.special.chat):
            return prefixes.rewritten(partial(chat_prompt, chat, self.settings.chat_date))
        return prefixes

    def room(self, located: SpanTokens) -> np.ndarray:
        """Return how many of a text's own tokens fit into each span's window, after the prefix."""
        return self.capacity - located.n_prefix

    def _strides(self, located: SpanTokens) -> np.ndarray:
        usual = (self._window - located.n_prefix) // 2
        return np.maximum(np.minimum(self.settings.stride or usual, self.room(located)), 1)

    def spaced(self, edited: Edited) -> Edited:
        """Put the space that the user or a chat template wants before each text, unless it has
        one or the tokenizer adds one itself."""
        settings, is_wanted = self.settings, self.settings.leading_space
        if settings.chat and (chat := self.encoder.special.chat):
            is_wanted = is_wanted or spaces_its_answers(chat, settings.chat_date)
        if not is_wanted or (self.encoder.marks_first_word and not settings.chat):
            return edited
        firsts = edited.texts.starts[edited.texts.ends > edited.texts.starts]
        bare = firsts[edited.texts.data[firsts] > ord(" ")]
        return edited.replacing(bare, bare, " ")

    def span_tokens(self, tokens: Tokens, spans: Spans) -> tuple[SpanTokens, np.ndarray]:
        located, status = super().span_tokens(tokens, spans)
        if self.settings.correct_boundaries:  # All of the spaces before a word belong to it.
            after_text = past_previous_true(~self.encoder.is_only_spaces[tokens.ids])
            first = after_text[located.first].clip(located.text_start, located.first)
            located = replace(located, first=first, count=located.count + located.first - first)
        return located, flag(status, located.count > self.room(located), Status.TOO_LONG)

    def score_status(self, located: SpanTokens) -> np.ndarray:
        is_first = located.first == located.text_start
        if not self.settings.is_running_text:  # Its window would hold nothing before it.
            is_first |= located.count == self.capacity
        status = flag(all_ok(len(is_first)), self.room(located) < 1, Status.TOO_LONG)
        return flag(
            status, is_first & (located.n_prefix == 0) & (not self._start), Status.NO_CONTEXT
        )

    def seen_to(self, located: SpanTokens) -> np.ndarray:
        return located.first + located.count

    def is_windowed(self, located: SpanTokens) -> np.ndarray:
        return self.seen_to(located) - located.text_start > self.room(located)

    def cost(self, located: SpanTokens) -> tuple[np.ndarray, np.ndarray]:
        if self.settings.is_running_text:
            n_tokens = located.count * -(-self.capacity // self._strides(located))
        else:
            n_tokens = np.minimum(self.seen_to(located) - located.text_start, self.capacity)
        n_tokens = n_tokens + located.n_prefix
        return located.count * (1 + self.settings.reads_own_vectors) + 1, _PACKING_COST * n_tokens

    def word_tokens(self, tokens: Tokens) -> np.ndarray:
        """A whole text is one span, which without a start token begins at its second token.

        With vectors it is several, so that a long text's vectors need not be in memory together.
        """
        begins = np.zeros(len(tokens.ids), bool)
        first = tokens.firsts + ((tokens.n_prefix == 0) & (not self._start))
        n_scored = np.maximum(tokens.offsets[1:] - first, 0)
        is_cut = self.settings.reads_own_vectors and not self.settings.correct_boundaries
        size = _SPAN_TOKENS if is_cut else len(tokens.ids) + 1
        text, step = expand(-(-n_scored // size))
        begins[first[text] + step * size] = True
        return begins

    def score(self, tokens: Tokens, located: SpanTokens, outputs: Outputs) -> ScoreReadouts:
        span, step = expand(located.count)
        token, bounds = located.first[span] + step, offsets_of(located.count)
        start = self._window_starts(located[span], token)
        read, target = token - 1, tokens.ids[token]  # A token is predicted at the one before it.
        correction = None
        if outputs.boundaries:  # What follows a span is predicted at its own last token.
            last = bounds[1:] - 1
            start, read = np.append(start, start[last]), np.append(read, token[last])
            target = np.append(target, np.zeros_like(last))
            is_spaced = self.encoder.begins_with_a_space[tokens.ids[located.first]]
            is_first = located.first == located.text_start
            if not self.settings.chat:  # After a prefix's last word, a text does not begin anew.
                prefixed = np.flatnonzero(is_first & ~is_spaced & (located.n_prefix > 0))
                lasts = (
                    self.encoder.token_texts[i] for i in tokens.ids[located.first[prefixed] - 1]
                )
                is_first[prefixed] = [not text[-1:].strip() for text in lasts]
            correction = partial(_correction, bounds, is_spaced, is_first)
        own_tokens = None
        if (
            self.settings.reads_own_vectors
        ):  # Where it predicts the next token, the readout is shared.
            own_tokens = slice(len(read), len(read) + len(token))
            start, read = np.append(start, start[: len(token)]), np.append(read, token)
            target = np.append(target, tokens.ids.take(token + 1, mode="clip"))
        pack = partial(self._pack, tokens, start, read, target)
        return ScoreReadouts(pack, bounds[:-1], correction, own_tokens)

    def embed(
        self, tokens: Tokens, located: SpanTokens, pool: Pool
    ) -> tuple[Callable[[], Schedule], np.ndarray]:
        """Texts that begin alike share a tree, where a span's tokens need not be neighbours."""
        counts = located.count if pool == "mean" else np.ones_like(located.count)
        span, step = expand(counts)
        token = (self.seen_to(located) - 1 if pool == "last" else located.first)[span] + step
        start = self._window_starts(located[span], token)
        return partial(self._pack, tokens, start, token, np.zeros_like(token)), counts

    def _window_starts(self, located: SpanTokens, token: np.ndarray) -> np.ndarray:
        """Return the start of the window in which each token is scored.

        Running text has windows at fixed places, and that is the first that holds the token. A
        target has one that ends where it does.
        """
        if not self.settings.is_running_text:
            return np.maximum(located.text_start, self.seen_to(located) - self.room(located))
        stride = self._strides(located)
        n_strides = (token - located.text_start - self.room(located)) // stride + 1
        return located.text_start + np.maximum(n_strides, 0) * stride

    def _pack(
        self, tokens: Tokens, start: np.ndarray, read: np.ndarray, target: np.ndarray
    ) -> Schedule:
        starts, sequence = np.unique(start, return_inverse=True)
        ends = starts.copy()  # A window runs as far as the last token that is read in it.
        np.maximum.at(ends, sequence, read + 1)
        ids, n_before = self.written_out(tokens, starts, ends - starts)
        readouts = sequence, read - start + n_before[sequence], target
        schedule = pack_trees(ids, n_before + ends - starts, readouts, self.encoder.sizes)
        return (
            schedule.with_classes(self._classes) if self.settings.correct_boundaries else schedule
        )

    def written_out(
        self, tokens: Tokens, starts: np.ndarray, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return windows end to end, each after the start token and its text's prefix, and how
        many tokens those put before each."""
        text = np.searchsorted(tokens.offsets, starts, "right") - 1
        n_prefix = tokens.n_prefix[text]
        n_before = len(self._start) + n_prefix
        ids = tokens.ids.take(ranges(starts - n_before, n_before + lengths), mode="clip")
        firsts = offsets_of(n_before + lengths)[:-1]
        for step, token in enumerate(self._start):
            ids[firsts + step] = token
        prefixes = tokens.ids[ranges(tokens.firsts[text] - n_prefix, n_prefix)]
        ids[ranges(firsts + len(self._start), n_prefix)] = prefixes
        return ids, n_before

    @cached_property
    def _classes(self) -> np.ndarray:
        """The tokens that end a word, and those that can begin a text's first word."""
        ends_a_word = self.encoder.begins_with_a_space.copy()
        ends_a_word[self.encoder.special.ends] = True
        return np.stack([ends_a_word, ~self.encoder.begins_with_a_space], axis=1).astype(np.float32)


def _correction(
    bounds: np.ndarray, is_spaced: np.ndarray, is_first: np.ndarray, results: Results
) -> np.ndarray:
    """Pimentel and Meister (2024): a word pays for its own end, and not for the previous one's."""
    with np.errstate(divide="ignore"):
        log_probs = np.log(results["class_probs"].astype(np.float64))
    before = np.where(is_spaced, log_probs[bounds[:-1], 0], log_probs[bounds[:-1], 1])
    after = log_probs[bounds[-1] : bounds[-1] + len(before), 0]
    with np.errstate(invalid="ignore"):
        return np.where(is_spaced | is_first, after - before, np.nan)
