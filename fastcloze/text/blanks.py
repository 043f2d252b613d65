"""Put each target into its context's blank."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastcloze.ragged import Strings, classify, join, matches
from fastcloze.text import spacing, typos
from fastcloze.text.cleaning import clean, without_edge_spaces
from fastcloze.text.edits import Edited, Spans
from fastcloze.text.joining import needless_spaces
from fastcloze.text.status import Status, all_ok, flag

MASKS = b"[MASK]", b"<mask>"
_OPENERS = b"[CLS]", b"<s>"
CLOSERS = b"[SEP]", b"</s>"
_MIN_UNDERSCORES = 3
_SPACES = pa.array(["", " "], pa.large_string())


def without_markers(
    texts: Strings, start_tokens: Sequence[bytes] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Return where each text starts and ends, without a written [CLS], [SEP] or start token."""
    starts, ends = texts.starts, texts.ends
    first, last = texts.trimmed()
    for marker in _OPENERS:
        if (has_marker := texts.has_at(first, marker, last)).any():
            after = first + len(marker)
            starts = np.where(has_marker, after + texts.has_at(after, b" ", texts.ends), starts)
    for marker in CLOSERS:
        before = last - len(marker)
        if (has_marker := texts.has_at(before, marker, last) & (before >= starts)).any():
            spaced = texts.has_at(before - 1, b" ", last) & (before > starts)
            ends = np.where(has_marker, before - spaced, ends)
    for token in start_tokens:
        starts = starts + len(token) * texts.has_at(starts, token, ends)
    return starts, ends


def find_blanks(texts: Strings) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and the ends of all blanks, in no order."""
    starts = [texts.find(mask) for mask in MASKS]
    ends = [mask_starts + len(mask) for mask_starts, mask in zip(starts, MASKS, strict=True)]
    under = np.flatnonzero(texts.data == ord("_"))
    if len(under):
        breaks = (np.diff(under) > 1) | (np.diff(texts.row_of(under)) > 0)
        first, last = under[np.append(True, breaks)], under[np.append(breaks, True)] + 1
        long_enough = last - first >= _MIN_UNDERSCORES
        starts.append(first[long_enough])
        ends.append(last[long_enough])
    return np.concatenate(starts), np.concatenate(ends)


def has_blank(texts: Strings) -> np.ndarray:
    return np.bincount(texts.row_of(find_blanks(texts)[0]), minlength=len(texts)) > 0


def has_words_after_blank(contexts: Strings) -> np.ndarray:
    blank_ends, ends = find_blanks(contexts)[1], without_markers(contexts)[1]
    starts = ends.copy()
    starts[contexts.row_of(blank_ends - 1)] = blank_ends
    return matches(contexts.between(starts, ends), r"[\pL\pN]")


class Filled(NamedTuple):
    """Contexts with their targets put in."""

    texts: Strings
    spans: Spans
    after: pa.Array  # What follows each blank.


def fill_blanks(
    contexts: Strings,
    targets: Strings,
    start_tokens: Sequence[bytes] = (),
    *,
    is_continuation: bool = False,
    as_written: bool = False,
) -> Filled:
    """Put each target in its blank. A continuation ends the text, and may also follow a context
    that has no blank."""
    if not as_written:
        contexts, targets = clean(contexts), clean(targets)
    count, (all_starts, all_ends) = len(contexts), find_blanks(contexts)
    rows = contexts.row_of(all_starts)
    n_blanks = np.bincount(rows, minlength=count)
    starts, ends = without_markers(contexts, start_tokens)
    if not as_written:  # With no blank, a space at the end is the one before the target.
        starts, trimmed_ends = without_edge_spaces(contexts, starts, ends)
        ends = np.where(n_blanks > 0, trimmed_ends, ends)
    blank_starts, blank_ends = ends.copy(), ends.copy()
    blank_starts[rows], blank_ends[rows] = all_starts, all_ends

    target_starts, sizes = _without_padding(targets, is_continuation, as_written)
    missing = (sizes == 0) | contexts.is_blank()
    lacks_blank = (n_blanks == 0) & (not is_continuation)
    if not as_written:
        missing |= typos.is_missing(contexts) | typos.is_missing(targets)
        if is_continuation:
            lacks_blank = typos.has_mistyped_blank(contexts, targets, n_blanks == 0)
    status = flag(all_ok(count), missing, Status.MISSING_VALUE)
    status = flag(status, lacks_blank, Status.NO_BLANK)
    status = flag(status, n_blanks > 1, Status.MULTIPLE_BLANKS)

    has_text, has_own_space = blank_starts > starts, (sizes > 0) & (target_starts > targets.starts)
    if is_continuation:  # A space is kept or added after anything but white space.
        is_spaced = (has_own_space & (has_text | as_written)) | (has_text & (n_blanks == 0))
        is_spaced[sizes > 0] &= targets.data[target_starts[sizes > 0]] > ord(" ")
        after_text = is_spaced & has_text
        last = contexts.character_before(blank_starts[after_text])
        is_spaced[after_text] = ~classify(last, str.isspace)
    else:  # The target's own space stays if it would otherwise run into the word before it.
        is_spaced = has_own_space & has_text
        is_spaced[is_spaced] = _ends_in_a_word(contexts, blank_starts[is_spaced])
    after = contexts.between(blank_ends, ends)
    filled = join(
        contexts.between(starts, blank_starts),
        _SPACES.take(is_spaced.view(np.int8)),
        targets.between(target_starts, target_starts + sizes),
        *([] if is_continuation else [after]),
    )
    start = filled.starts + (blank_starts - starts) + is_spaced
    spans = Spans(np.arange(count), start, start + sizes, status)
    if as_written:
        return Filled(filled, spans, after)
    return Filled(*_attached(filled, spans, is_spaced & ~has_own_space), after)


def _without_padding(
    targets: Strings, is_continuation: bool, as_written: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each target's start and size, without the white space around it.

    A leading line break or tab stays, and so does a continuation that is only line breaks.
    """
    starts, ends = targets.trimmed()
    has_text = starts < ends
    for at in targets.find(b"\n"), targets.find(b"\r"), targets.find(b"\t"):
        row = targets.row_of(at)
        is_break = (targets.data[at] != ord("\t")) & is_continuation
        is_kept = has_text[row] | is_break
        np.minimum.at(starts, row[is_kept], at[is_kept])
        is_kept = is_break & (~has_text[row] | as_written)
        np.maximum.at(ends, row[is_kept], at[is_kept] + 1)
    return starts, np.maximum(ends - starts, 0)


def _attached(texts: Strings, spans: Spans, is_ours: np.ndarray) -> tuple[Strings, Spans]:
    """Drop the space before each target where a writer would have none."""
    rows = np.flatnonzero((spans.status == Status.OK) & (spans.start > texts.starts + 1))
    at = spans.start[rows] - 1
    is_a_gap = (texts.data[at] == ord(" ")) & (texts.data[at - 1] > ord(" "))
    at = at[is_a_gap]
    at = at[needless_spaces(texts, at, is_ours[rows[is_a_gap]])]
    edited = Edited(texts).replacing(at, at + 1)
    return edited.texts, edited.forward(spans)


def _ends_in_a_word(texts: Strings, ends: np.ndarray) -> np.ndarray:
    return classify(texts.character_before(ends), spacing.is_in_a_word)


def touches_a_word(texts: Strings, spans: Spans) -> np.ndarray:
    """Find the spans that have a letter or a digit right beside them."""
    is_ok, touches = spans.status == Status.OK, np.zeros(len(spans.row), bool)
    left = np.flatnonzero(is_ok & (spans.start > texts.starts[spans.row]))
    right = np.flatnonzero(is_ok & (spans.end < texts.ends[spans.row]))
    touches[left] = _ends_in_a_word(texts, spans.start[left])
    touches[right] |= classify(texts.character_at(spans.end[right]), spacing.is_in_a_word)
    return touches


def count_blanks(text: str) -> int:
    return len(find_blanks(Strings.from_arrow(pa.array([text])))[0])
