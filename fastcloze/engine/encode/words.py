"""Cut running text into words: at white space, by a pattern, or as the user lists them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from fastcloze.engine.encode.blanks import Spans
from fastcloze.engine.encode.spans import from_offsets, tightened
from fastcloze.engine.encode.status import all_ok
from fastcloze.tables.ragged import Strings, classify, next_true, past_previous_true

_Places = Iterable[tuple[int, int]]


def at_white_space(texts: Strings) -> Spans:
    """Punctuation at a word's edges is not part of it, and punctuation alone is no word."""
    is_space = classify(texts.code_points, str.isspace)
    is_break = np.append(True, is_space)
    is_break[np.searchsorted(texts.character_starts, texts.offsets)] = True
    starts = np.flatnonzero(is_break[:-1])
    is_core = classify(texts.code_points, _is_core)
    first = next_true(is_core)[starts]
    last = past_previous_true(is_core)[np.append(starts[1:], len(is_space))[: len(starts)]]
    start, end = (texts.character_starts[edge[first < last]] for edge in (first, last))
    return Spans(texts.row_of(start), start, end, all_ok(len(start)))


def at_every_space(texts: Strings) -> Spans:
    """Split at white space alone, so that a word keeps its punctuation."""
    is_solid = ~classify(texts.code_points, str.isspace)
    is_break = np.append(True, ~is_solid[1:] | ~is_solid[:-1])[: len(is_solid)]
    is_break = np.append(is_break, True)
    is_break[np.searchsorted(texts.character_starts, texts.offsets)] = True
    start = texts.character_starts[:-1][is_break[:-1] & is_solid]
    end = texts.character_starts[1:][is_break[1:] & is_solid]
    return Spans(texts.row_of(start), start, end, all_ok(len(start)))


def _is_core(character: str) -> bool:
    category = unicodedata.category(character)
    return not (character.isspace() or category[0] == "P" or category == "Cf")


def by_pattern(texts: Strings, pattern: str) -> Spans:
    finder = re.compile(pattern).finditer
    return _spans(
        texts, ([m.span() for m in finder(t) if m[0].strip()] for t in texts.to_arrow().to_pylist())
    )


def as_listed(texts: Strings, lists: Sequence[Sequence[str | None] | None]) -> Spans:
    return _spans(texts, map(_in_order, texts.to_arrow().to_pylist(), lists))


def _in_order(text: str, words: Sequence[str | None] | None) -> _Places:
    """The list may leave out only punctuation. If it could skip words, a place would be a guess."""
    places, end = [], 0
    for word in filter(None, (word.strip() for word in words or [] if word)):
        start = text.find(word, end)
        if start < 0 or any(map(str.isalnum, text[end:start])):
            return []
        places.append((start, end := start + len(word)))
    return [] if any(map(str.isalnum, text[end:])) else places


def _spans(texts: Strings, places: Iterable[_Places]) -> Spans:
    found = [(row, *place) for row, own in enumerate(places) for place in own]
    return tightened(texts, from_offsets(texts, *np.array(found, np.int64).reshape(-1, 3).T))
