"""Tokenize each distinct chunk once, and remember a bounded number of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer

from fastcloze.engine.encode.alignment import Alignment
from fastcloze.tables.ragged import Strings, classify, next_true, offsets_of, past_previous_true

MAX_BYTES = 96 << 20
_CHUNKS_PER_CALL = 8192  # The tokenizer's own result objects are large.
_CHUNKS_PER_TEXT = 64
# The tokenizer drops a character of the chunk. In the second case, its tokens then merge across it.
LOSES_CHARACTERS, HAS_NO_PLACES = 1, 2


@dataclass(frozen=True)
class TokenCache:
    """Chunks and their tokens. Places are bytes from the start of the token's chunk."""

    chunks: pa.Array
    offsets: np.ndarray  # [chunks + 1]
    ids: np.ndarray
    places: np.ndarray  # [tokens, 4]: start and end, then both without white space
    doubts: np.ndarray  # [chunks]: 0, LOSES_CHARACTERS or HAS_NO_PLACES

    @classmethod
    def empty(cls) -> "TokenCache":
        tokens = np.zeros(0, np.int32), np.zeros((0, 4), np.int32), np.zeros(0, np.int8)
        return cls(pa.array([], pa.large_string()), np.zeros(1, np.int64), *tokens)

    @property
    def nbytes(self) -> int:
        arrays = self.chunks, self.offsets, self.ids, self.places, self.doubts
        return sum(array.nbytes for array in arrays)

    def covering(
        self, distinct: pa.Array, tokenizer: Tokenizer, alignment: Alignment
    ) -> tuple["TokenCache", np.ndarray]:
        """A lexicon that has all of these chunks, and the entry of each."""
        entries = pc.fill_null(pc.index_in(distinct, self.chunks), -1).to_numpy().copy()
        new = np.flatnonzero(entries < 0)
        if not len(new):
            return self, entries
        entries[new] = len(self.chunks) + np.arange(len(new))
        lots = np.split(new, range(_CHUNKS_PER_CALL, len(new), _CHUNKS_PER_CALL))
        parts = [self, *(_tokenize(distinct.take(lot), tokenizer, alignment) for lot in lots)]
        return TokenCache(
            pa.concat_arrays([part.chunks for part in parts]),
            offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])),
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.places for part in parts]),
            np.concatenate([part.doubts for part in parts]),
        ), entries


def _tokenize(chunks: pa.Array, tokenizer: Tokenizer, alignment: Alignment) -> TokenCache:
    # Each "word" of a pre-tokenized text is tokenized on its own, and a result for each chunk
    # would cost several times the tokenizing.
    texts, firsts = chunks.to_pylist(), range(0, len(chunks), _CHUNKS_PER_TEXT)
    lots = [texts[first : first + _CHUNKS_PER_TEXT] for first in firsts]
    encodings = alignment.marking.encode_batch(lots, is_pretokenized=True, add_special_tokens=False)
    ids = np.fromiter(chain.from_iterable(e.ids for e in encodings), np.int32)
    owner = np.fromiter(chain.from_iterable(e.word_ids for e in encodings), np.int64)
    owner += np.repeat(firsts, list(map(len, encodings)))
    pairs = chain.from_iterable(e.offsets for e in encodings)
    characters = np.fromiter(chain.from_iterable(pairs), np.int64).reshape(-1, 2)

    doubts = np.zeros(len(texts), np.int8)
    if (is_dropped := ids == alignment.dropped_id).any():
        doubts[owner[is_dropped]] = LOSES_CHARACTERS
        ids, owner, characters = ids[~is_dropped], owner[~is_dropped], characters[~is_dropped]
    for chunk in np.flatnonzero(doubts)[::-1]:
        # Without the character its neighbours may merge. The model must get those very tokens.
        first, stop = np.searchsorted(owner, [chunk, chunk + 1])
        true = tokenizer.encode(texts[chunk], add_special_tokens=False).ids
        if true != ids[first:stop].tolist():
            doubts[chunk], whole = HAS_NO_PLACES, [[0, len(texts[chunk])]] * len(true)
            ids = _spliced(ids, first, stop, true)
            owner = _spliced(owner, first, stop, [chunk] * len(true))
            characters = _spliced(characters, first, stop, whole)
    counts = np.bincount(owner, minlength=len(texts))

    strings = Strings.from_arrow(chunks)
    origin = np.repeat(strings.starts, counts)
    start, end = characters.T + np.searchsorted(strings.character_starts, origin)
    solid = ~classify(strings.code_points, str.isspace)
    inner_start = np.minimum(next_true(solid)[start], end)
    inner_end = np.maximum(past_previous_true(solid)[end], start)
    places = strings.character_starts[np.stack([start, end, inner_start, inner_end], axis=1)]
    places = (places - origin[:, None]).astype(np.int32)
    return TokenCache(chunks, offsets_of(counts), ids, places, doubts)


def _spliced(array: np.ndarray, start: int, stop: int, new: Sequence[object]) -> np.ndarray:
    return np.concatenate([array[:start], np.array(new, array.dtype), array[stop:]])
