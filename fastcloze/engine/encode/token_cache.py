"""Tokenize each distinct pre-token once, and remember a bounded number of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer

from fastcloze.engine.encode.alignment import Alignment
from fastcloze.tables.ragged import Strings, classify, next_true, offsets_of, past_previous_true

_PRE_TOKENS_PER_CALL = 8192  # The tokenizer's own result objects are large.
_PRE_TOKENS_PER_TEXT = 64
# The tokenizer drops a character of the pre-token. In the second case, its tokens then merge across
# it.
LOSES_CHARACTERS, HAS_NO_PLACES = 1, 2


@dataclass(frozen=True)
class TokenCache:
    """Pre-tokens and their tokens. Places are bytes from the start of the token's pre-token."""

    pre_tokens: pa.Array
    offsets: np.ndarray  # [pre-tokens + 1]
    ids: np.ndarray
    places: np.ndarray  # [tokens, 4]: start and end, then both without white space
    doubts: np.ndarray  # [pre-tokens]: 0, LOSES_CHARACTERS or HAS_NO_PLACES

    @classmethod
    def empty(cls) -> "TokenCache":
        tokens = np.zeros(0, np.int32), np.zeros((0, 4), np.int32), np.zeros(0, np.int8)
        return cls(pa.array([], pa.large_string()), np.zeros(1, np.int64), *tokens)

    @property
    def nbytes(self) -> int:
        arrays = self.pre_tokens, self.offsets, self.ids, self.places, self.doubts
        return sum(array.nbytes for array in arrays)

    def covering(
        self, distinct: pa.Array, tokenizer: Tokenizer, alignment: Alignment
    ) -> tuple["TokenCache", np.ndarray]:
        """A token cache that has all of these pre-tokens, and the entry of each."""
        entries = pc.fill_null(pc.index_in(distinct, self.pre_tokens), -1).to_numpy().copy()
        new = np.flatnonzero(entries < 0)
        if not len(new):
            return self, entries
        entries[new] = len(self.pre_tokens) + np.arange(len(new))
        batches = np.split(new, range(_PRE_TOKENS_PER_CALL, len(new), _PRE_TOKENS_PER_CALL))
        parts = [
            self,
            *(_tokenize(distinct.take(batch), tokenizer, alignment) for batch in batches),
        ]
        return TokenCache(
            pa.concat_arrays([part.pre_tokens for part in parts]),
            offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])),
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.places for part in parts]),
            np.concatenate([part.doubts for part in parts]),
        ), entries


def _tokenize(pre_tokens: pa.Array, tokenizer: Tokenizer, alignment: Alignment) -> TokenCache:
    # Each "word" of a pre-tokenized text is tokenized on its own, and a result for each pre-token
    # would cost several times the tokenizing.
    texts, firsts = pre_tokens.to_pylist(), range(0, len(pre_tokens), _PRE_TOKENS_PER_TEXT)
    batches = [texts[first : first + _PRE_TOKENS_PER_TEXT] for first in firsts]
    encodings = alignment.marking.encode_batch(
        batches, is_pretokenized=True, add_special_tokens=False
    )
    ids = np.fromiter(chain.from_iterable(e.ids for e in encodings), np.int32)
    owner = np.fromiter(chain.from_iterable(e.word_ids for e in encodings), np.int64)
    owner += np.repeat(firsts, list(map(len, encodings)))
    pairs = chain.from_iterable(e.offsets for e in encodings)
    characters = np.fromiter(chain.from_iterable(pairs), np.int64).reshape(-1, 2)

    doubts = np.zeros(len(texts), np.int8)
    if (is_dropped := ids == alignment.dropped_id).any():
        doubts[owner[is_dropped]] = LOSES_CHARACTERS
        ids, owner, characters = ids[~is_dropped], owner[~is_dropped], characters[~is_dropped]
    for pre_token in np.flatnonzero(doubts)[::-1]:
        # Without the character its neighbours may merge. The model must get those very tokens.
        first, stop = np.searchsorted(owner, [pre_token, pre_token + 1])
        true = tokenizer.encode(texts[pre_token], add_special_tokens=False).ids
        if true != ids[first:stop].tolist():
            doubts[pre_token], whole = HAS_NO_PLACES, [[0, len(texts[pre_token])]] * len(true)
            ids = _spliced(ids, first, stop, true)
            owner = _spliced(owner, first, stop, [pre_token] * len(true))
            characters = _spliced(characters, first, stop, whole)
    counts = np.bincount(owner, minlength=len(texts))

    strings = Strings.from_arrow(pre_tokens)
    origin = np.repeat(strings.starts, counts)
    start, end = characters.T + np.searchsorted(strings.character_starts, origin)
    solid = ~classify(strings.code_points, str.isspace)
    inner_start = np.minimum(next_true(solid)[start], end)
    inner_end = np.maximum(past_previous_true(solid)[end], start)
    places = strings.character_starts[np.stack([start, end, inner_start, inner_end], axis=1)]
    places = (places - origin[:, None]).astype(np.int32)
    return TokenCache(pre_tokens, offsets_of(counts), ids, places, doubts)


def _spliced(array: np.ndarray, start: int, stop: int, new: Sequence[object]) -> np.ndarray:
    return np.concatenate([array[:start], np.array(new, array.dtype), array[stop:]])
