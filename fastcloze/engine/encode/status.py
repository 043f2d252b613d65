"""Why a row has no result, and cautions on one that has."""

from enum import IntEnum, IntFlag, auto

import numpy as np
import pyarrow as pa

from fastcloze.errors import option


class Status(IntEnum):
    OK = 0
    NO_BLANK = 1
    MULTIPLE_BLANKS = 2
    MISSING_VALUE = 3
    UNKNOWN_TARGET = 4
    TARGET_NOT_ALIGNED = 5
    TOO_LONG = 6
    SPAN_NOT_FOUND = 7
    AMBIGUOUS_SPAN = 8
    NON_FINITE = 9
    UNKNOWN_PRIME = 10
    NO_CONTEXT = 11
    NO_SHARED_TOKENS = 12


class Note(IntFlag):
    """A row may have several, so an array of notes holds sums of these."""

    WINDOWED = auto()
    BLANK_AT_END = auto()
    UNKNOWN_CONTEXT = auto()
    INNER_SEPARATOR = auto()
    VOCABULARY_PIECE = auto()
    RIGHT_CONTEXT_UNUSED = auto()
    FIRST_TOKEN_UNSCORED = auto()
    MISTYPED_BLANK = auto()
    SPACED_PUNCTUATION = auto()
    TARGET_LINE_BREAK = auto()
    SEARCH_CUT_SHORT = auto()

    def where(self, applies: np.ndarray) -> np.ndarray:
        return applies * np.int16(self)


_STATUS_NAMES = pa.array([status.name.lower() for status in Status])
_NOTES = pa.array(
    ",".join(str(note.name).lower() for note in Note if note & total) or None
    for total in range(1 << len(Note))
)
# The notes that are likely to be typos also draw a warning, which says what to do.
_WARNINGS = {
    Note.MISTYPED_BLANK: (
        "Some contexts have no blank, but hold something like one, or end in their target (note "
        "mistyped_blank). The target is scored after all of that text. Write a blank as ___, "
        "[MASK] or <mask>."
    ),
    Note.SPACED_PUNCTUATION: (
        "Some punctuation is scored after a space, which this model finds very surprising (note "
        f"spaced_punctuation). With {option('by')}, add {option('attach_punctuation', True)}. "
        "Otherwise leave out the space."
    ),
    Note.TARGET_LINE_BREAK: (
        "Some targets end in a line break, which is scored with them (note target_line_break). "
        "If it is not meant, remove it."
    ),
}


def warnings_for(notes: np.ndarray) -> tuple[str, ...]:
    present = np.bitwise_or.reduce(notes, initial=0)
    return tuple(warning for note, warning in _WARNINGS.items() if present & note)


def all_ok(count: int) -> np.ndarray:
    return np.zeros(count, np.int8)


def flag(status: np.ndarray, where: np.ndarray, reason: Status) -> np.ndarray:
    """The first reason given for a row is the one that stays."""
    return np.where(where & (status == 0), np.int8(reason), status)


def verdict_columns(status: np.ndarray, notes: np.ndarray | int = 0) -> dict[str, pa.Array]:
    """Make the columns `status` and `note`. Only a row that is ok has notes."""
    return {"status": _STATUS_NAMES.take(status), "note": _NOTES.take(notes * (status == 0))}
