"""Tokenize a batch of texts, and find the tokens of spans in them."""

import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer

from fastcloze.models.architectures.base import Sizes
from fastcloze.models.bundles.special_tokens import SpecialTokens
from fastcloze.options import USUAL_LIMITS, SizeLimits
from fastcloze.ragged import Records, Strings, any_between, join, offsets_of, ranges
from fastcloze.text.alignment import Alignment, space_mark, token_texts
from fastcloze.text.edits import Spans
from fastcloze.text.separators import PairForm
from fastcloze.text.status import Status, flag
from fastcloze.text.token_cache import HAS_NO_PLACES, TokenCache, can_cut, cut


@dataclass(frozen=True)
class Tokens:
    """The tokens of a batch of texts, flat, without the model's start and end tokens."""

    ids: np.ndarray
    offsets: np.ndarray  # [texts + 1]
    texts: Strings  # Each with its prefix.
    pre_tokens: Strings
    pre_token_offsets: np.ndarray  # [pre-tokens + 1], into ids
    entries: np.ndarray  # [pre-tokens], into the token cache
    token_cache: TokenCache
    own_texts: Strings  # Without their prefixes.
    firsts: np.ndarray  # [texts]: the first token after the prefix.
    is_misaligned: np.ndarray  # [texts]: that token also holds a visible part of the prefix.
    n_skipped: np.ndarray | int = 0  # [texts]: the start tokens that a prefix begins with.

    @property
    def shifts(self) -> np.ndarray:
        """For each text, what to add to a place in `own_texts` to find it in `texts`."""
        return self.texts.ends - self.own_texts.ends

    @property
    def n_prefix(self) -> np.ndarray:
        return self.firsts - self.offsets[:-1] - self.n_skipped

    def skipping(self, start: list[int]) -> "Tokens":
        """Leave these tokens out of the prefixes that begin with them."""
        has_them = self.n_prefix >= len(start)
        for step, token in enumerate(start):
            has_them[has_them] = self.ids[self.offsets[:-1][has_them] + step] == token
        return replace(self, n_skipped=len(start) * has_them)

    def spans(self, row: np.ndarray, first: np.ndarray, count: np.ndarray) -> "SpanTokens":
        return SpanTokens(first, count, self.firsts[row], self.offsets[row + 1], self.n_prefix[row])


@dataclass(frozen=True)
class SpanTokens(Records):
    """For each span: its tokens, and those of its whole text, as indices into `Tokens.ids`."""

    first: np.ndarray
    count: np.ndarray
    text_start: np.ndarray
    text_end: np.ndarray
    n_prefix: np.ndarray  # The prefix's tokens lie just before `text_start`.


class Encoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        special: SpecialTokens,
        sizes: Sizes,
        limits: SizeLimits = USUAL_LIMITS,
    ) -> None:
        self.objective = "causal" if special.mask is None else "masked"
        self.tokenizer, self.special, self.sizes = tokenizer, special, sizes
        self.limits = limits
        known = special.unscorable
        self.pair_form = PairForm.of(tokenizer, known[0]) if known else None
        # We add the start and end tokens, and want offsets that have not been trimmed.
        self.tokenizer.post_processor = None
        self.capacity = self.sizes.max_tokens - len(self.special.before + self.special.after)
        self.token_cache: TokenCache
        self._spelled: pa.RecordBatch
        self.forget()
        self._learning = threading.Lock()
        self._can_cut = can_cut(self.tokenizer)
        self._alignment = Alignment(self.tokenizer)
        self._unknown_id = _unknown_id(self.tokenizer)
        self._unscorable = np.isin(np.arange(self.sizes.vocabulary), self.special.unscorable)
        self._ends = sorted({*self.special.ends} - {self._unknown_id})

    def tokenize(
        self, own: Strings, prefixes: Strings | None = None, *, is_apart: bool = False
    ) -> Tokens:
        """Tokenize each text together with its prefix, or with `is_apart` each by itself."""
        texts = own if prefixes is None else join(prefixes.to_arrow(), own.to_arrow())
        starts = texts.ends - np.diff(own.offsets)
        pre_tokens = cut(texts) if self._can_cut else texts
        if is_apart:
            pre_tokens = Strings(texts.data, np.union1d(pre_tokens.offsets, starts))
        coded = pre_tokens.to_arrow().dictionary_encode()
        with self._learning:  # Or each thread would tokenize the common words for itself.
            token_cache, entries = self.token_cache.covering(
                coded.dictionary, self.tokenizer, self._alignment
            )
            is_full = token_cache.nbytes > self.limits.token_cache_bytes
            self.token_cache = TokenCache.empty() if is_full else token_cache
        entries = entries.take(coded.indices.to_numpy())
        gathered = pa.LargeListArray.from_arrays(token_cache.offsets, token_cache.ids).take(entries)
        pre_token_offsets = gathered.offsets.to_numpy()
        offsets = pre_token_offsets[np.searchsorted(pre_tokens.offsets, texts.offsets)]
        ids = gathered.values.to_numpy()
        by_pre_token = pre_tokens, pre_token_offsets, entries, token_cache
        tokens = Tokens(
            ids, offsets, texts, *by_pre_token, own, offsets[:-1], np.zeros(len(own), bool)
        )
        if is_apart:
            return replace(
                tokens, firsts=pre_token_offsets[np.searchsorted(pre_tokens.offsets, starts)]
            )
        return tokens if prefixes is None else _parted_at(tokens, starts)

    def is_end_token(self, tokens: Tokens, first: np.ndarray, count: np.ndarray) -> np.ndarray:
        """Return a mask of the spans that are one end token. No other special token is scored."""
        is_end = count == 1
        is_end[is_end] = np.isin(tokens.ids[first[is_end]], self._ends)
        return is_end

    def locate(self, tokens: Tokens, spans: Spans) -> tuple[SpanTokens, np.ndarray]:
        """Return the tokens that overlap each span, and the spans' updated statuses."""
        ok = np.flatnonzero(spans.status == Status.OK)
        start, end = spans.start[ok], spans.end[ok]
        index, places = _tokens_near(tokens, start, end)
        low = np.searchsorted(places[:, 1], start, "right")
        high = np.maximum(np.searchsorted(places[:, 0], end), low)

        is_own = (high > low) & (index[low - 1] >= tokens.firsts[spans.row[ok]])
        low -= is_own & _is_lone_space(tokens, places[low - 1], start)

        n_unscorable = offsets_of(self._unscorable[tokens.ids[index[:-1]]])
        unknown = (high == low) | (n_unscorable[high] > n_unscorable[low])
        unknown[unknown] = ~self.is_end_token(tokens, index[low[unknown]], (high - low)[unknown])
        spills = (places[low, 2] < start) | (places[high - 1, 3] > end)
        verdict = flag(spans.status[ok], unknown, Status.UNKNOWN_TARGET)
        verdict = flag(verdict, spills, Status.TARGET_NOT_ALIGNED)
        verdict = flag(verdict, high - low > self.capacity, Status.TOO_LONG)
        verdict = self._spelling_checked(tokens, start, end, index[low], high - low, verdict)

        status = spans.status.copy()
        first, count = tokens.firsts[spans.row], np.zeros(len(status), np.int64)
        first[ok], count[ok], status[ok] = index[low], high - low, verdict
        return tokens.spans(spans.row, first, count), status

    def has_unknown_context(
        self, tokens: Tokens, row: np.ndarray, located: SpanTokens, end: np.ndarray
    ) -> np.ndarray:
        """Return a mask of the spans whose context has an unknown token or a dropped character.

        Only the tokens before `end` count.
        """
        unknown = np.flatnonzero(tokens.ids == self._unknown_id)
        edges = (
            located.text_start - located.n_prefix,
            located.first,
            located.first + located.count,
            end,
        )
        start, first, last, stop = (np.searchsorted(unknown, edge) for edge in edges)
        return (first > start) | (stop > last) | self._loses_characters(tokens)[row]

    def _loses_characters(self, tokens: Tokens) -> np.ndarray:
        """Return a mask of the texts of which the tokenizer drops a character."""
        if not tokens.token_cache.offset_faults.any():
            return np.zeros(len(tokens.offsets) - 1, bool)
        doubtful = tokens.pre_tokens.starts[tokens.token_cache.offset_faults[tokens.entries] > 0]
        return np.diff(np.searchsorted(doubtful, tokens.texts.offsets)) > 0

    def _spelling_checked(
        self,
        tokens: Tokens,
        start: np.ndarray,
        end: np.ndarray,
        first: np.ndarray,
        count: np.ndarray,
        status: np.ndarray,
    ) -> np.ndarray:
        """Wherever offsets could mislead, compare a span's tokens with its text.

        They cannot for a span that has all the tokens of its pre-tokens, or for ASCII under a
        tokenizer that `can_cut`, whose steps then keep every character in its place.
        """
        pre_tokens = tokens.pre_tokens
        left, right = pre_tokens.row_of(start), pre_tokens.row_of(end - 1) + 1

        has_all = count == tokens.pre_token_offsets[right] - tokens.pre_token_offsets[left]
        has_all &= (start - pre_tokens.offsets[left] <= 1) & (end == pre_tokens.offsets[right])
        is_doubtful = ~has_all
        if self._can_cut:
            is_odd = pre_tokens.data - np.uint8(0x20) > 0x5E
            is_doubtful &= any_between(is_odd, pre_tokens.offsets[left], pre_tokens.offsets[right])
        loses = unplaced = np.zeros(len(start), bool)
        if tokens.token_cache.offset_faults.any():
            offset_faults = tokens.token_cache.offset_faults[tokens.entries]
            loses = any_between(offset_faults > 0, left, right)
            unplaced = any_between(offset_faults == HAS_NO_PLACES, left, right)

        status, spells = status.copy(), cache(lambda i, t: self._alignment.spells(list(i), t))
        for at in np.flatnonzero((is_doubtful & (status == Status.OK)) | loses):
            text = pre_tokens.text(start[at], end[at])
            ids = tuple(tokens.ids[first[at] : first[at] + count[at]].tolist())
            if loses[at] and self._alignment.drops_any(text):
                status[at] = Status.UNKNOWN_TARGET
            elif status[at] == Status.OK and (unplaced[at] or not spells(ids, text)):
                status[at] = Status.TARGET_NOT_ALIGNED
        return status

    def places(self, tokens: Tokens) -> tuple[np.ndarray, np.ndarray]:
        """Return every token's start and end byte, without its surrounding white space."""
        token_cache, counts = tokens.token_cache, np.diff(tokens.pre_token_offsets)
        places = token_cache.places[ranges(token_cache.offsets[tokens.entries], counts)]
        places = places + np.repeat(tokens.pre_tokens.starts, counts)[:, None]
        start, end = np.where(places[:, 2:3] < places[:, 3:], places[:, 2:], places[:, :2]).T
        return start, end

    @cached_property
    def keeps_spaces(self) -> bool:
        """Whether spaces are part of its tokens, as in GPT-2, and not dropped, as in BERT."""
        return space_mark(self.tokenizer) is not None

    @cached_property
    def marks_word_starts(self) -> bool:
        """Whether a space begins the next word's token, and does not end the last word's."""
        n_ending = sum(text.endswith(b" ") and not text.isspace() for text in self.token_texts)
        return self.keeps_spaces and n_ending < self.begins_with_a_space.sum()

    @cached_property
    def token_texts(self) -> list[bytes]:
        return token_texts(self.tokenizer, self.sizes.vocabulary)

    @cached_property
    def begins_with_a_space(self) -> np.ndarray:
        """For each token of the model's vocabulary, whether its text begins with a space."""
        return np.array([text.startswith(b" ") for text in self.token_texts])

    @cached_property
    def marks_first_word(self) -> bool:
        """Whether it puts a space before a text by itself, as SentencePiece does."""
        return bool(self.begins_with_a_space[self.tokenizer.encode("a").ids[:1]].any())

    @cached_property
    def is_only_spaces(self) -> np.ndarray:
        return np.array([set(text) == {ord(" ")} for text in self.token_texts])

    def written(self, ids: list[int]) -> str:
        """Spell special tokens as a user would write them in a text."""
        return "".join(str(self.tokenizer.id_to_token(i)) for i in ids)

    def begins_word(self, tokens: Tokens) -> np.ndarray:
        """Return a mask of the tokens that begin a word, as the tokenizer defines words."""
        distinct, place = np.unique(tokens.entries, return_inverse=True)
        begins = []
        for pre_token in tokens.token_cache.pre_tokens.take(distinct).to_pylist():
            words = self.tokenizer.encode(pre_token, add_special_tokens=False).word_ids
            begins.append([a != b for a, b in pairwise([None, *words])])
        gathered = pa.array(begins, pa.large_list(pa.bool_())).take(place)
        return gathered.flatten().to_numpy(zero_copy_only=False)

    def is_unscorable(self, tokens: Tokens) -> np.ndarray:
        """Return a mask of the texts with an unknown or special token, or with lost characters."""
        first, end = tokens.firsts, tokens.offsets[1:]
        has_unscorable = any_between(self._unscorable[tokens.ids], first, end)
        return has_unscorable | (first == end) | self._loses_characters(tokens)

    def decode(self, ids: np.ndarray) -> pa.Array:
        """Return the tokens as text, without the space that begins a word."""
        spelled = self._spelled
        place = pc.index_in(ids, spelled["id"])
        if place.null_count:
            new = np.unique(ids[place.is_null().to_numpy(zero_copy_only=False)]).astype(np.int64)
            texts = self.tokenizer.decode_batch(new[:, None].tolist(), skip_special_tokens=False)
            names = pa.array([text.strip(" ") or text or " " for text in texts], pa.string())
            both = pa.Table.from_batches([spelled, pa.record_batch({"id": new, "text": names})])
            spelled = both.combine_chunks().to_batches()[0]
            self._spelled, place = spelled, pc.index_in(ids, spelled["id"])
        return spelled["text"].take(place)

    def forget(self) -> None:
        """Empty the caches, which the vocabulary and `limits` bound."""
        self.token_cache = TokenCache.empty()
        self._spelled = pa.record_batch([[], []], pa.schema({"id": "int64", "text": "string"}))


def _unknown_id(tokenizer: Tokenizer) -> int:
    """Return the unknown token's id, or -1. A Unigram model shows it only by using it."""
    if hasattr(tokenizer.model, "unk_token"):
        token_id = tokenizer.token_to_id(tokenizer.model.unk_token or "")
        return -1 if token_id is None else token_id
    with suppress(Exception):  # It raises if it has none.
        (token,) = tokenizer.model.tokenize("\U0010fffd")
        return token.id
    return -1


def _is_lone_space(tokens: Tokens, places: np.ndarray, start: np.ndarray) -> np.ndarray:
    """A space just before a span that is a token of its own is one of that span's pieces."""
    is_one_byte = (places[:, 0] == start - 1) & (places[:, 1] == start)
    return is_one_byte & (tokens.texts.data[start - 1] == ord(" "))


def _parted_at(tokens: Tokens, starts: np.ndarray) -> Tokens:
    """Find each text's first token. A prefix's last space goes with it, as with any word."""
    firsts, is_misaligned = tokens.offsets[1:].copy(), tokens.is_misaligned.copy()
    rows = np.flatnonzero(starts < tokens.texts.ends)
    index, places = _tokens_near(tokens, starts[rows], starts[rows] + 1)
    low = np.searchsorted(places[:, 1], starts[rows], "right")
    is_misaligned[rows] = places[low, 2] < starts[rows]
    # The text's first pre-token may have no token, and `low` is then in a later text.
    ends = tokens.pre_token_offsets[tokens.pre_tokens.row_of(starts[rows]) + 1]
    found = np.minimum(index[low], ends) - _is_lone_space(tokens, places[low - 1], starts[rows])
    firsts[rows] = np.maximum(found, tokens.offsets[rows])
    return replace(tokens, firsts=firsts, is_misaligned=is_misaligned)


def _tokens_near(
    tokens: Tokens, start: np.ndarray, end: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and offsets of the tokens in the spans' pre-tokens, and a sentinel."""
    pre_tokens, token_cache = tokens.pre_tokens, tokens.token_cache
    first = pre_tokens.row_of(start)
    is_touched = np.zeros(len(pre_tokens), bool)
    is_touched[ranges(first, pre_tokens.row_of(end - 1) + 1 - first)] = True
    touched = np.flatnonzero(is_touched)
    counts = tokens.pre_token_offsets[touched + 1] - tokens.pre_token_offsets[touched]
    places = token_cache.places[ranges(token_cache.offsets[tokens.entries[touched]], counts)]
    places = places + np.repeat(pre_tokens.offsets[touched], counts)[:, None]
    index = np.append(ranges(tokens.pre_token_offsets[touched], counts), len(tokens.ids))
    return index, np.append(places, np.full((1, 4), len(pre_tokens.data) + 1), axis=0)
