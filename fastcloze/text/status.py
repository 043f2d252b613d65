"""Why a row has no result, and notes on one that has."""

from enum import IntEnum, IntFlag, auto

import numpy as np
import pyarrow as pa

from fastcloze.errors import Option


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
    ADDED_SPACE = auto()
    ODD_SPACE = auto()
    DECOMPOSED_ACCENTS = auto()
    UNSPACED_BLANK = auto()
    CONTEXT_RETOKENIZED = auto()
    UNSEGMENTED = auto()
    NO_SPACE_ADDED = auto()
    UNCOUNTED_WORDS = auto()

    def where(self, applies: np.ndarray) -> np.ndarray:
        return applies * np.int32(self)


_STATUS_NAMES = pa.array([Status(number).name.lower() for number in range(len(Status))])


def _warnings() -> dict[Note, str]:
    """The notes that are likely to be typos also draw a warning, which says what to do."""
    return {
        Note.MISTYPED_BLANK: (
            "Some contexts have no blank, but hold something like one, or end in their target "
            "(note mistyped_blank). The target is scored after all of that text. Write a blank as "
            "___, [MASK] or <mask>."
        ),
        Note.SPACED_PUNCTUATION: (
            "Some punctuation is scored after a space, which this model finds very surprising "
            f"(note spaced_punctuation). With {Option('by')}, add "
            f"{Option('attach_punctuation', True)}. Otherwise leave out the space."
        ),
        Note.TARGET_LINE_BREAK: (
            "Some targets end in a line break, which is scored with them (note target_line_break). "
            "If it is not meant, remove it."
        ),
        Note.ADDED_SPACE: (
            "A space was put before some words where a writer would have none: in a script without "
            "spaces, or after a hyphen, an elision or an opening mark (note added_space). In a "
            f"context, write a blank (___) where the word goes. With {Option('by')}, give "
            f"{Option('join', '')} and write any spaces in the cells, or for opening marks add "
            f"{Option('attach_punctuation', True)}."
        ),
        Note.NO_SPACE_ADDED: (
            "Some contexts end in a hyphen, an apostrophe or an opening mark, so their words "
            "follow with no space (note no_space_added). To choose, write a blank (___) where the "
            "word goes."
        ),
        Note.UNCOUNTED_WORDS: (
            f"{Option('context_words')} counts words at white space, and some texts are in a "
            "script without spaces, so the model sees more words than you asked for (note "
            "uncounted_words). Cut those contexts yourself, and give them to score."
        ),
        Note.ODD_SPACE: (
            "Some words follow a double space, a no-break space or the like, which changes their "
            "scores with this model (note odd_space). If that is not meant, write one plain space."
        ),
        Note.DECOMPOSED_ACCENTS: (
            "Some texts have accents as separate characters, which this model reads as other "
            "tokens (note decomposed_accents). If that is not meant, normalize the text to "
            "Unicode's NFC."
        ),
        Note.UNSPACED_BLANK: (
            "Some blanks touch a word or a closing mark, where hardly any word can stand (note "
            "unspaced_blank). Their words are scored with no space. Write a space before the blank."
        ),
        Note.CONTEXT_RETOKENIZED: (
            "Some targets change the tokens of the text that they touch, so the model sees "
            "another context for each (note context_retokenized). To keep it fixed, write a space "
            "on either side of the blank."
        ),
        Note.UNSEGMENTED: (
            "Some text is in a script without spaces, so this tokenizer takes a whole phrase for "
            "one word, and masks it as one (note unsegmented). Give "
            f"{Option('multi_piece', 'original')} to mask one token at a time."
        ),
    }


def warnings_for(notes: np.ndarray) -> tuple[str, ...]:
    present = np.bitwise_or.reduce(notes, initial=0)
    return (
        tuple(warning for note, warning in _warnings().items() if present & note) if present else ()
    )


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
