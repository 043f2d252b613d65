"""Find the words to embed: by character offsets, by <strong> tags, or by their spelling."""

import re
import unicodedata

import numpy as np

from fastcloze.engine.encode import spacing
from fastcloze.engine.encode.blanks import Spans, has_blank, without_markers
from fastcloze.engine.encode.status import Status, all_ok, flag
from fastcloze.tables.ragged import Strings, expand, offsets_of, ranges

_OPEN, _CLOSE = b"<strong>", b"</strong>"
_NEGATED = re.compile(r"n['’]t\b")  # There is no `won` in `won't`.


def from_tags(tagged: Strings) -> tuple[Strings, Spans]:
    """The texts without their tags, and a span for each pair of tags."""
    opens, closes = tagged.find(_OPEN), tagged.find(_CLOSE)
    at = np.sort(np.concatenate([opens, closes]))
    is_open = np.isin(at, opens)
    sizes = np.where(is_open, len(_OPEN), len(_CLOSE))
    removed = offsets_of(sizes)
    texts = Strings(
        np.delete(tagged.data, ranges(at, sizes)),
        tagged.offsets - removed[np.searchsorted(at, tagged.offsets)],
    )
    counts = np.bincount(tagged.row_of(at), minlength=len(tagged))
    row, place = expand(counts)
    is_broken = counts % 2 == 1
    is_broken[row[is_open != (place % 2 == 0)]] = True
    edges = (at - removed[:-1])[~is_broken[row]]
    paired = row[~is_broken[row]][::2]
    found = Spans(paired, edges[::2], edges[1::2], all_ok(len(paired)))
    return texts, merge([found, failed(np.flatnonzero(is_broken), Status.SPAN_NOT_FOUND)])


def from_offsets(texts: Strings, rows: np.ndarray, start: np.ndarray, end: np.ndarray) -> Spans:
    """`start` and `end` count characters, and may be any floats."""
    characters = np.searchsorted(texts.character_starts, texts.offsets)
    fits = (start >= 0) & (start < end) & (end <= np.diff(characters)[rows])
    fits &= (start == np.floor(start)) & (end == np.floor(end))
    edges = np.where(fits, [start, end], 0).astype(np.int64) + characters[rows]
    status = flag(all_ok(len(rows)), ~fits, Status.SPAN_NOT_FOUND)
    return Spans(rows, texts.character_starts[edges[0]], texts.character_starts[edges[1]], status)


def from_words(texts: Strings, rows: np.ndarray, words: list[str]) -> Spans:
    """Each word must stand in its text exactly once, as a whole word, in any case."""
    chosen = texts.to_arrow().take(rows).to_pylist()
    places = list(map(occurrences, chosen, words))
    start = np.array([found[0] if found else -1 for found in places], np.int64)
    spans = from_offsets(texts, rows, start, start + np.array(list(map(len, words)), np.int64))
    is_repeated = np.array(list(map(_is_repeated, places, chosen, words)), bool)
    return spans.flagged(is_repeated, Status.AMBIGUOUS_SPAN)


def _is_repeated(found: list[int], text: str, word: str) -> bool:
    """An accent may be composed in one place and not in another."""
    if not word.isascii():
        found = occurrences(*(unicodedata.normalize("NFC", part) for part in (text, word)))
    return len(found) > 1


def occurrences(text: str, word: str) -> list[int]:
    text, word = _lower(text), _lower(word)
    found = []
    at = text.find(word)
    while at >= 0:
        end = at + len(word)
        is_part = _joins(text[at - 1 : at], word[0]) or _joins(text[end : end + 1], word[-1])
        if not (is_part or _NEGATED.match(text, end - 1)):
            found.append(at)
        at = text.find(word, at + 1)
    return found


def _lower(text: str) -> str:
    """Keeps every character in its place, which `lower` does not for İ."""
    return text.replace("İ", "i").lower()


def _joins(neighbour: str, edge: str) -> bool:
    return all(spacing.is_in_a_word(c) and not spacing.is_unspaced(c) for c in (neighbour, edge))


def text_status(texts: Strings) -> np.ndarray:
    """Of running text. A blank in it would be one too many beside the word being scored."""
    status = flag(all_ok(len(texts)), np.greater_equal(*texts.trimmed()), Status.MISSING_VALUE)
    return flag(status, has_blank(texts), Status.MULTIPLE_BLANKS)


def failed(rows: np.ndarray, reason: Status | np.ndarray) -> Spans:
    nowhere = np.zeros(len(rows), np.int64)
    return Spans(rows, nowhere, nowhere, np.full(len(rows), reason, np.int8))


def merge(groups: list[Spans]) -> Spans:
    joined = Spans.joined(*groups)
    return joined[np.argsort(joined.row, kind="stable")]


def tightened(texts: Strings, spans: Spans) -> Spans:
    """White space at a span's edges is not part of it."""
    words = texts.gather(spans.start, spans.end)
    first, last = words.trimmed()
    shift = spans.start - words.starts
    tight = Spans(spans.row, first + shift, np.maximum(first, last) + shift, spans.status)
    return tight.flagged(first >= last, Status.SPAN_NOT_FOUND)


def drop_markers(texts: Strings, spans: Spans) -> tuple[Strings, Spans]:
    """Give the texts without a written [CLS] and [SEP], and the spans' places in them."""
    return cut_to(texts, spans, *without_markers(texts))


def cut_to(
    texts: Strings, spans: Spans, starts: np.ndarray, ends: np.ndarray
) -> tuple[Strings, Spans]:
    """Keep a stretch of each text. A span that reaches outside it is not found."""
    kept = Strings.from_arrow(texts.between(starts, ends))
    is_outside = (spans.start < starts[spans.row]) | (spans.end > ends[spans.row])
    shift, nowhere = (kept.starts - starts)[spans.row], kept.starts[spans.row]
    start, end = np.where(is_outside, nowhere, [spans.start + shift, spans.end + shift])
    return kept, Spans(spans.row, start, end, spans.status).flagged(
        is_outside, Status.SPAN_NOT_FOUND
    )
