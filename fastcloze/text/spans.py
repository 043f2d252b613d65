"""Find words in texts: a named one by its offsets, tags or spelling, or all of a running text's."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from fastcloze.ragged import (
    Strings,
    classify,
    expand,
    next_true,
    offsets_of,
    past_previous_true,
)
from fastcloze.text import spacing
from fastcloze.text.edits import Edited, Spans
from fastcloze.text.patterns import Pattern
from fastcloze.text.status import Status, all_ok, flag

_OPEN, _CLOSE = b"<strong>", b"</strong>"
_NEGATED = re.compile(r"n['’]t\b")  # There is no `won` in `won't`.

_Places = Iterable[tuple[int, int]]


def from_tags(tagged: Strings) -> tuple[Strings, Spans]:
    """Return the texts without their tags, and a span for each pair of tags."""
    opens, closes = tagged.find(_OPEN), tagged.find(_CLOSE)
    at = np.sort(np.concatenate([opens, closes]))
    is_open = np.isin(at, opens)
    sizes = np.where(is_open, len(_OPEN), len(_CLOSE))
    edited = Edited(tagged).replacing(at, at + sizes)
    counts = np.bincount(tagged.row_of(at), minlength=len(tagged))
    row, place = expand(counts)
    is_broken = counts % 2 == 1
    is_broken[row[is_open != (place % 2 == 0)]] = True
    edges = (at - offsets_of(sizes)[:-1])[~is_broken[row]]
    paired = row[~is_broken[row]][::2]
    between_tags = Spans(paired, edges[::2], edges[1::2], all_ok(len(paired)))
    broken = failed(np.flatnonzero(is_broken), Status.SPAN_NOT_FOUND)
    return edited.texts, merge([between_tags, broken])


def from_offsets(texts: Strings, rows: np.ndarray, start: np.ndarray, end: np.ndarray) -> Spans:
    """Return spans from character offsets. One that is out of range or no integer fails."""
    characters = np.searchsorted(texts.character_starts, texts.offsets)
    fits = (start >= 0) & (start < end) & (end <= np.diff(characters)[rows])
    fits &= (start == np.floor(start)) & (end == np.floor(end))
    edges = np.where(fits, [start, end], 0).astype(np.int64) + characters[rows]
    status = flag(all_ok(len(rows)), ~fits, Status.SPAN_NOT_FOUND)
    return Spans(rows, texts.character_starts[edges[0]], texts.character_starts[edges[1]], status)


def from_words(texts: Strings, rows: np.ndarray, words: list[str]) -> Spans:
    """Return every place at which a row's word stands in its text, as a whole word, in any case."""
    places = list(map(occurrences, texts.to_arrow().take(rows).to_pylist(), words))
    counts = np.array(list(map(len, places)), np.int64)
    start = np.fromiter(chain.from_iterable(places), np.int64)
    sizes = np.array(list(map(len, words)), np.int64)
    return from_offsets(texts, np.repeat(rows, counts), start, start + np.repeat(sizes, counts))


def occurrences(text: str, word: str) -> list[int]:
    text, word = _lower(text), _lower(word)
    starts = []
    at = text.find(word)
    while at >= 0:
        end = at + len(word)
        is_part = _joins(text[at - 1 : at], word[0]) or _joins(text[end : end + 1], word[-1])
        if not (is_part or _NEGATED.match(text, end - 1)):
            starts.append(at)
        at = text.find(word, at + 1)
    return starts


def _lower(text: str) -> str:
    """Return the text in lower case, with its length unchanged, which `lower` alters for İ."""
    return text.replace("İ", "i").lower()


def _joins(neighbour: str, edge: str) -> bool:
    return all(spacing.is_in_a_word(c) and not spacing.is_unspaced(c) for c in (neighbour, edge))


def failed(rows: np.ndarray, reason: Status | np.ndarray) -> Spans:
    nowhere = np.zeros(len(rows), np.int64)
    return Spans(rows, nowhere, nowhere, np.full(len(rows), reason, np.int8))


def merge(groups: list[Spans]) -> Spans:
    joined = Spans.joined(*groups)
    return joined[np.argsort(joined.row, kind="stable")]


def tightened(texts: Strings, spans: Spans) -> Spans:
    """Return the spans without the white space at their edges."""
    words = texts.gather(spans.start, spans.end)
    first, last = words.trimmed()
    shift = spans.start - words.starts
    tight = Spans(spans.row, first + shift, np.maximum(first, last) + shift, spans.status)
    return tight.flagged(first >= last, Status.SPAN_NOT_FOUND)


def at_white_space(texts: Strings) -> Spans:
    """Return the words between white space, without the punctuation at their edges."""
    is_space = classify(texts.code_points, str.isspace)
    is_break = np.append(True, is_space)
    is_break[np.searchsorted(texts.character_starts, texts.offsets)] = True
    starts = np.flatnonzero(is_break[:-1])
    is_core = classify(texts.code_points, _is_core)
    first = next_true(is_core)[starts]
    last = past_previous_true(is_core)[np.append(starts[1:], len(is_space))[: len(starts)]]
    start, end = (texts.character_starts[edge[first < last]] for edge in (first, last))
    return Spans(texts.row_of(start), start, end, all_ok(len(start)))


def at_every_space(texts: Strings, seams: np.ndarray | None = None) -> Spans:
    """Split at white space and at any `seams`, so that a word keeps its punctuation."""
    is_solid = ~classify(texts.code_points, str.isspace)
    is_break = np.append(True, ~is_solid[1:] | ~is_solid[:-1])[: len(is_solid)]
    is_break = np.append(is_break, True)
    breaks = texts.offsets if seams is None else np.append(texts.offsets, seams)
    is_break[np.searchsorted(texts.character_starts, breaks)] = True
    start = texts.character_starts[:-1][is_break[:-1] & is_solid]
    end = texts.character_starts[1:][is_break[1:] & is_solid]
    return Spans(texts.row_of(start), start, end, all_ok(len(start)))


def are_phrases(texts: Strings, words: Spans) -> np.ndarray:
    """Return a mask of the words between white space that may really be several.

    A text in a script without spaces counts as segmented if spaces cut its letters into short runs.
    """
    is_phrase = np.zeros(len(words), bool)
    if texts.data.max(initial=0) < 0x80:
        return is_phrase
    is_phrase = spacing.count_unspaced(texts, words.start, words.end) > 1
    is_unspaced = spacing.is_mostly_unspaced(texts)
    for at in np.flatnonzero(is_phrase & ~is_unspaced[words.row]):
        is_phrase[at] = spacing.looks_like_a_phrase(texts.text(words.start[at], words.end[at]))
    is_unspaced[is_unspaced] = list(
        map(spacing.is_segmented, texts.to_arrow().filter(is_unspaced).to_pylist())
    )
    return is_phrase & ~is_unspaced[words.row]


def _is_core(character: str) -> bool:
    category = unicodedata.category(character)
    return not (character.isspace() or category[0] == "P" or category == "Cf")


def by_pattern(texts: Strings, pattern: str) -> Spans:
    by_text = map(Pattern("word_pattern", pattern).matches, texts.to_arrow().to_pylist())
    return _spans(texts, ([m.span() for m in matches if m[0].strip()] for matches in by_text))


def as_listed(texts: Strings, lists: Sequence[Sequence[str | None] | None]) -> Spans:
    return _spans(texts, map(_in_order, texts.to_arrow().to_pylist(), lists))


def _in_order(text: str, words: Sequence[str | None] | None) -> _Places:
    """Return the offsets of the listed words, or none if they skip more than punctuation."""
    places, end = [], 0
    for word in filter(None, (word.strip() for word in words or [] if word)):
        start = text.find(word, end)
        if start < 0 or any(map(str.isalnum, text[end:start])):
            return []
        places.append((start, end := start + len(word)))
    return [] if any(map(str.isalnum, text[end:])) else places


def _spans(texts: Strings, places: Iterable[_Places]) -> Spans:
    edges = [(row, *place) for row, of_text in enumerate(places) for place in of_text]
    return tightened(texts, from_offsets(texts, *np.array(edges, np.int64).reshape(-1, 3).T))
