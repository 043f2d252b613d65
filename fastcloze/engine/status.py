"""Why a row has no result, and cautions on one that has."""

from enum import IntEnum

import numpy as np
import pyarrow as pa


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


_STATUS_NAMES = pa.array([status.name.lower() for status in Status])
_NOTES = pa.array([None, "windowed", "blank_at_end", "windowed,blank_at_end"])


def all_ok(count: int) -> np.ndarray:
    return np.zeros(count, np.int8)


def flag(status: np.ndarray, where: np.ndarray, reason: Status) -> np.ndarray:
    """The first reason given for a row is the one that stays."""
    return np.where(where & (status == 0), np.int8(reason), status)


def status_column(status: np.ndarray) -> pa.Array:
    return _STATUS_NAMES.take(status)


def note_column(status: np.ndarray, windowed: np.ndarray, at_end: np.ndarray | bool) -> pa.Array:
    return _NOTES.take((windowed + 2 * at_end) * (status == 0))
