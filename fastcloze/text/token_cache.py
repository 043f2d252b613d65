"""Cut texts into pre-tokens, tokenize each distinct one once, and remember a bounded number.

A text is cut at spaces where the tokenizer gives the same tokens for the parts as for the whole.
"""

import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer

from fastcloze.ragged import Strings, classify, next_true, offsets_of, past_previous_true
from fastcloze.text.alignment import Alignment

_SPACE = 0x20
# These rewrite a character, or a character with its accents, with no regard to other words.
_LOCAL_NORMALIZERS = {
    *("BertNormalizer", "Lowercase", "Precompiled", "StripAccents"),
    *("NFC", "NFD", "NFKC", "NFKD"),
}
# The patterns of Qwen2 and Llama 3. No alternative matches a space after another kind of
# character, and the one look-ahead follows white space, which never ends a pre-token but the last.
_SAFE_PATTERNS = {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")
}

_PRE_TOKENS_PER_CALL = 8192  # The tokenizer's own result objects are large.
_PRE_TOKENS_PER_TEXT = 64
# The tokenizer drops a character of the pre-token. In the second case, tokens merge across it.
LOSES_CHARACTERS, HAS_NO_PLACES = 1, 2


def can_cut(tokenizer: Tokenizer) -> bool:
    """Whether no token, and no rule, of this tokenizer reaches across a cut."""
    for token in tokenizer.get_added_tokens_decoder().values():
        if token.rstrip or any(map(str.isspace, token.content.lstrip(" "))):
            return False
    splitters = _steps(tokenizer.pre_tokenizer, "pretokenizers")
    return (
        # After ByteLevel a space is another character, which a later step would not split at.
        all(step["type"] != "ByteLevel" for step in splitters[:-1])
        and all(map(_is_local, _steps(tokenizer.normalizer, "normalizers")))
        and any(map(_splits_at_spaces, splitters))
        and all(_splits_at_spaces(step) or _is_neutral(step) for step in splitters)
        and not getattr(tokenizer.model, "dropout", None)
    )


def cut(texts: Strings) -> Strings:
    """Return the pre-tokens: the texts cut before each space that follows a visible character."""
    data = texts.data
    is_cut = np.zeros(len(data) + 1, bool)
    before = data[:-1]
    np.logical_and(data[1:] == _SPACE, before - np.uint8(0x21) < 0x5E, out=is_cut[1:-1])
    if data.max(initial=0) >= 0x80:
        spaces = np.flatnonzero((data[1:] == _SPACE) & (before >= 0x80)) + 1
        is_cut[spaces] = classify(texts.character_before(spaces), _is_solid)
    is_cut[texts.offsets] = True
    return Strings(data, np.flatnonzero(is_cut))


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    step = json.loads(component.__getstate__())
    return list(step.get(key, [step]))


def _is_local(normalizer: dict[str, Any]) -> bool:
    if normalizer["type"] == "Replace":
        literal = normalizer["pattern"].get("String", " ")
        keeps_solid = normalizer["content"] and " " not in literal + normalizer["content"]
        return bool(keeps_solid) or normalizer["pattern"] == {"Regex": " {2,}"}
    return normalizer["type"] in _LOCAL_NORMALIZERS


def _splits_at_spaces(splitter: dict[str, Any]) -> bool:
    if splitter["type"] == "ByteLevel":
        return bool(splitter["use_regex"]) and not splitter["add_prefix_space"]
    if splitter["type"] == "Split":
        keeps_all = splitter["behavior"] == "Isolated" and not splitter["invert"]
        return keeps_all and splitter["pattern"].get("Regex") in _SAFE_PATTERNS
    if splitter["type"] == "Metaspace":
        return bool(splitter["split"]) and splitter["prepend_scheme"] == "always"
    return splitter["type"] in {"BertPreTokenizer", "WhitespaceSplit"}


def _is_neutral(splitter: dict[str, Any]) -> bool:
    """Whether it treats a pre-token as it does that part of a text, though it ignores spaces."""
    if splitter["type"] == "ByteLevel":  # Without its pattern, it only spells out the bytes.
        return not splitter["add_prefix_space"]
    return bool(splitter["type"] == "Digits")


@dataclass(frozen=True)
class TokenCache:
    """Pre-tokens and their tokens. Places are bytes from the start of the token's pre-token."""

    pre_tokens: pa.Array
    offsets: np.ndarray  # [pre-tokens + 1]
    ids: np.ndarray
    places: np.ndarray  # [tokens, 4]: start and end, then both without white space
    offset_faults: np.ndarray  # [pre-tokens]: 0, LOSES_CHARACTERS or HAS_NO_PLACES

    @classmethod
    def empty(cls) -> "TokenCache":
        tokens = np.zeros(0, np.int32), np.zeros((0, 4), np.int32), np.zeros(0, np.int8)
        return cls(pa.array([], pa.large_string()), np.zeros(1, np.int64), *tokens)

    @property
    def nbytes(self) -> int:
        arrays = self.pre_tokens, self.offsets, self.ids, self.places, self.offset_faults
        return sum(array.nbytes for array in arrays)

    def covering(
        self, distinct: pa.Array, tokenizer: Tokenizer, alignment: Alignment
    ) -> tuple["TokenCache", np.ndarray]:
        """Return a cache that has all of these pre-tokens, and the index of each in it."""
        entries = pc.fill_null(pc.index_in(distinct, self.pre_tokens), -1).to_numpy().copy()
        new = np.flatnonzero(entries < 0)
        if not len(new):
            return self, entries
        entries[new] = len(self.pre_tokens) + np.arange(len(new))
        batches = np.split(new, range(_PRE_TOKENS_PER_CALL, len(new), _PRE_TOKENS_PER_CALL))
        parts = [self, *(_tokenize(distinct.take(some), tokenizer, alignment) for some in batches)]
        return TokenCache(
            pa.concat_arrays([part.pre_tokens for part in parts]),
            offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])),
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.places for part in parts]),
            np.concatenate([part.offset_faults for part in parts]),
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

    offset_faults = np.zeros(len(texts), np.int8)
    if (is_dropped := ids == alignment.dropped_id).any():
        offset_faults[owner[is_dropped]] = LOSES_CHARACTERS
        ids, owner, characters = ids[~is_dropped], owner[~is_dropped], characters[~is_dropped]
    for pre_token in np.flatnonzero(offset_faults)[::-1]:
        # Without the character its neighbours may merge. The model must get those very tokens.
        first, stop = np.searchsorted(owner, [pre_token, pre_token + 1])
        true = tokenizer.encode(texts[pre_token], add_special_tokens=False).ids
        if true != ids[first:stop].tolist():
            offset_faults[pre_token], whole = (
                HAS_NO_PLACES,
                [[0, len(texts[pre_token])]] * len(true),
            )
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
    return TokenCache(pre_tokens, offsets_of(counts), ids, places, offset_faults)


def _spliced(array: np.ndarray, start: int, stop: int, new: Sequence[object]) -> np.ndarray:
    return np.concatenate([array[:start], np.array(new, array.dtype), array[stop:]])


def _is_solid(character: str) -> bool:
    """Whether no tokenizer drops the character or makes white space of it."""
    category = unicodedata.category(character)
    visible = category[0] in "LNP" or category == "Mc"
    return visible and " " not in unicodedata.normalize("NFKC", character)
