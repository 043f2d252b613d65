"""Cut the text around each span to a few words, for `--context-words`."""

from collections.abc import Iterator

import numpy as np

from fastcloze.engine.encode import spacing
from fastcloze.engine.encode.blanks import Spans
from fastcloze.engine.encode.status import Note, Status
from fastcloze.engine.encode.words import at_every_space
from fastcloze.tables.ragged import Strings, split_by_cost


def limited_contexts(
    texts: Strings, spans: Spans, n_before: int, n_after: int, max_bytes: int
) -> Iterator[tuple[slice, Strings, Spans]]:
    """Give each span a text of its own, and yield as many of those at a time as fit `max_bytes`.

    Words are split at white space. A part of one that touches the span, such as a quote mark,
    counts as a word.
    """
    words = at_every_space(texts)
    text_start, text_end = texts.starts[spans.row], texts.ends[spans.row]
    word_starts, word_ends = np.append(-1, words.start), np.append(words.end, len(texts.data))
    first = np.searchsorted(words.start, spans.start) - n_before  # The first word that is kept.
    has_more_before = word_starts[first.clip(0)] >= text_start
    start = np.where(
        has_more_before, word_starts[(first + 1).clip(0, len(words.start))], text_start
    )
    last = np.searchsorted(words.end, spans.end, "right") + n_after - 1
    end = np.minimum(word_ends[last.clip(0, len(words.end))], text_end) if n_after else spans.end

    is_ok = spans.status == Status.OK
    start, end = start * is_ok, end * is_ok
    for some in split_by_cost(end - start, max_bytes):
        cut = texts.gather(start[some], end[some])
        within = (np.array([spans.start[some], spans.end[some]]) - start[some]) * is_ok[some]
        moved = within + cut.starts
        yield some, cut, Spans(np.arange(len(cut)), moved[0], moved[1], spans.status[some])


def uncounted_notes(texts: Strings, spans: Spans) -> np.ndarray:
    """Note each cut text in which white space does not part the words."""
    found = spacing.count_unspaced(texts, texts.starts, texts.ends) > 0
    for at in np.flatnonzero(found):
        sides = (texts.starts[at], spans.start[at]), (spans.end[at], texts.ends[at])
        before, after = (texts.data[start:end].tobytes().decode() for start, end in sides)
        touches = any(map(spacing.is_in_unspaced_text, before[-1:] + after[:1]))
        found[at] = touches or any(map(spacing.looks_like_a_phrase, f"{before} {after}".split()))
    return Note.UNCOUNTED_WORDS.where(found)
