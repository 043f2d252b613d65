"""Why a row has no result, and notes on one that has."""

from collections.abc import Container, Iterable
from enum import IntEnum, IntFlag, auto

import numpy as np
import pyarrow as pa

from fastcloze.errors import FastclozeError, Option, log


class Status(IntEnum):
    OK = 0
    NO_BLANK = auto()
    MULTIPLE_BLANKS = auto()
    MISSING_VALUE = auto()
    UNKNOWN_TARGET = auto()
    TARGET_NOT_ALIGNED = auto()
    TOO_LONG = auto()
    SPAN_NOT_FOUND = auto()
    AMBIGUOUS_SPAN = auto()
    NON_FINITE = auto()
    UNKNOWN_PRIME = auto()
    NO_CONTEXT = auto()
    NO_SHARED_TOKENS = auto()
    NO_WORD_BOUNDARIES = auto()
    BLANK_AT_END = auto()
    UNSPACED_BLANK = auto()
    UNKNOWN_MARKER = auto()
    IGNORED = auto()


class Note(IntFlag):
    """Information on a right number. A row may have several, so an array holds sums of these."""

    WINDOWED = auto()
    UNKNOWN_CONTEXT = auto()
    INNER_SEPARATOR = auto()
    RIGHT_CONTEXT_UNUSED = auto()
    FIRST_TOKEN_UNSCORED = auto()
    SEARCH_CUT_SHORT = auto()
    CONTEXT_RETOKENIZED = auto()

    def where(self, applies: np.ndarray) -> np.ndarray:
        return applies * np.int32(self)


_STATUS_NAMES = pa.array([Status(number).name.lower() for number in range(len(Status))])


def _advice() -> dict[str, str]:
    return {
        "no_blank": (
            "Write a blank as ___, [MASK] or <mask>. A causal model needs none, unless the context "
            "holds something like one, or is a whole sentence with the target in it."
        ),
        "blank_at_end": (
            "Where nothing follows a word, a masked model expects a full stop in its place. End "
            "each text with its punctuation. In score, predict and choose, "
            f"{Option('context_template', '{context}.')} adds a full stop."
        ),
        "no_word_boundaries": (
            "A script without spaces does not show its words. words can take them from "
            f"{Option('words_column')}, from {Option('word_pattern', '.')}, or from rows with "
            f"{Option('by')}, which {Option('context_words')} can count."
        ),
        "unspaced_blank": "No word can begin there. Write a space before the blank.",
        "ambiguous_span": (
            "A word stands in its text twice, or its offsets, tags and word column point at "
            "different places. Offsets count characters from 0 without the tags, and the end is "
            f"one past the last. In embed, {Option('spans')} names the one to use."
        ),
        "unknown_marker": (
            "A text holds a marker, such as <EOS> or [SEP], that is not one of this model's "
            "tokens. Remove it. To join a pair of texts for a masked model, add "
            f"{Option('segments', True)}."
        ),
    }


def advise(statuses: Container[str]) -> None:
    """Say what to do about those of a run's statuses whose names do not tell."""
    for status, text in _advice().items():
        if status in statuses:
            log.warning(f"Some rows are {status}, and have no result. {text}")


def nothing_scored(statuses: Iterable[str], hint: str, by: str = "") -> FastclozeError:
    """A command's general `hint` would mislead where each status has had its own advice."""
    is_advised = set(statuses) <= _advice().keys() - {"no_blank"}
    cause = f"No row could be scored{by}: see the statuses above."
    return FastclozeError(cause, "" if is_advised else hint)


def all_ok(count: int) -> np.ndarray:
    return np.zeros(count, np.int8)


def flag(status: np.ndarray, where: np.ndarray, reason: Status) -> np.ndarray:
    """The first reason given for a row is the one that stays."""
    return np.where(where & (status == 0), np.int8(reason), status)


def verdict_columns(status: np.ndarray, notes: np.ndarray | int = 0) -> dict[str, pa.Array]:
    """Make the columns `status` and `note`. Only a row that is ok has notes."""
    coded = pa.array(notes * (status == 0)).dictionary_encode()
    names = pa.array(map(_names_of, coded.dictionary.to_pylist()), pa.string())
    return {"status": _STATUS_NAMES.take(status), "note": names.take(coded.indices)}


def _names_of(notes: int) -> str | None:
    return ",".join(str(note.name).lower() for note in Note if note & notes) or None
