"""Put each target into its context's blank."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastcloze.ragged import Records, Strings, classify, join
from fastcloze.text import spacing
from fastcloze.text.status import Status, all_ok, flag

_MASKS = b"[MASK]", b"<mask>"
_OPENERS = b"[CLS]", b"<s>"
CLOSERS = b"[SEP]", b"</s>"
_MIN_UNDERSCORES = 3
_SPACES = pa.array(["", " "], pa.large_string())


@dataclass(frozen=True)
class Spans(Records):
    """Stretches of texts, in the order of their rows. Only those that are `ok` have a place."""

    row: np.ndarray
    start: np.ndarray
    end: np.ndarray
    status: np.ndarray

    def flagged(self, where: np.ndarray, reason: Status) -> "Spans":
        return Spans(self.row, self.start, self.end, flag(self.status, where, reason))


def without_markers(texts: Strings) -> tuple[np.ndarray, np.ndarray]:
    """Return where each text starts and ends, leaving out a written [CLS] and [SEP]."""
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
    return starts, ends


def find_blanks(texts: Strings) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and the ends of all blanks, in no order."""
    starts = [texts.find(mask) for mask in _MASKS]
    ends = [mask_starts + len(mask) for mask_starts, mask in zip(starts, _MASKS, strict=True)]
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


class Filled(NamedTuple):
    """Contexts with their targets put in."""

    texts: Strings
    spans: Spans
    after: pa.Array  # What follows each blank.
    has_added_space: np.ndarray  # It has no blank, and neither it nor its target had a space there.


def fill_blanks(contexts: Strings, targets: Strings, *, is_continuation: bool = False) -> Filled:
    """Put each target in its blank. A continuation ends the text, and may also follow a context
    that has no blank."""
    count = len(contexts)
    starts, ends = without_markers(contexts)
    all_starts, all_ends = find_blanks(contexts)
    rows = contexts.row_of(all_starts)
    n_blanks = np.bincount(rows, minlength=count)
    blank_starts, blank_ends = ends.copy(), ends.copy()
    blank_starts[rows], blank_ends[rows] = all_starts, all_ends

    # White space around a target is left out, but not a line break or a leading tab.
    target_starts, target_ends = targets.trimmed()
    for at in targets.find(b"\n"), targets.find(b"\r"), targets.find(b"\t"):
        row = targets.row_of(at)
        is_break = targets.data[at] != ord("\t")
        is_kept = (target_starts < target_ends)[row] | (is_break & is_continuation)
        np.minimum.at(target_starts, row[is_kept], at[is_kept])
        if is_continuation:
            np.maximum.at(target_ends, row[is_break], at[is_break] + 1)
    sizes = np.maximum(target_ends - target_starts, 0)
    missing = (sizes == 0) | contexts.is_blank()
    status = flag(all_ok(count), missing, Status.MISSING_VALUE)
    status = flag(status, (n_blanks == 0) & (not is_continuation), Status.NO_BLANK)
    status = flag(status, n_blanks > 1, Status.MULTIPLE_BLANKS)

    # The target's own leading space stays if it would otherwise run into the word before it.
    has_text = blank_starts > starts
    is_spaced = (sizes > 0) & (target_starts > targets.starts) & has_text
    is_spaced[is_spaced] = _ends_in_a_word(contexts, blank_starts[is_spaced])
    if is_continuation:
        # Here a space is kept or added after anything but a space, and kept at the very start.
        is_spaced = ((sizes > 0) & (target_starts > targets.starts)) | (has_text & (n_blanks == 0))
        is_spaced[sizes > 0] &= targets.data[target_starts[sizes > 0]] > ord(" ")
        after_text = is_spaced & has_text
        last = contexts.character_before(blank_starts[after_text])
        is_spaced[after_text] = ~classify(last, str.isspace)
    after = contexts.between(blank_ends, ends)
    filled = join(
        contexts.between(starts, blank_starts),
        _SPACES.take(is_spaced.view(np.int8)),
        targets.between(target_starts, target_starts + sizes),
        *([] if is_continuation else [after]),
    )
    start = filled.starts + (blank_starts - starts) + is_spaced
    spans = Spans(np.arange(count), start, start + sizes, status)
    return Filled(filled, spans, after, is_spaced & (target_starts == targets.starts))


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
