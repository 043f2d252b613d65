"""Take out of a text what its reader could not see. docs/text.md has the rules."""

import re
import unicodedata
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow.compute as pc
import regex

from fastcloze.ragged import Strings, classify
from fastcloze.text.edits import Edited
from fastcloze.text.patterns import Pattern
from fastcloze.text.spacing import character_test, is_letter, is_unspaced

_SPACE, _RETURN = ord(" "), ord("\r")
# Hints for breaking lines and for the direction of writing, and the byte order mark. The joiners
# U+200C and U+200D are not among them, since Persian, Hindi and emoji are spelled with those.
_is_invisible = character_test(r"\u00ad\u200b\u2060\ufeff\p{Bidi_Control}")
_is_odd_space = character_test(r"\p{Zs}--[\u0020\u1680\u3000]")
_may_compose = character_test(r"\P{NFC_QC=Y}\P{ccc=0}")
_INNER_MARKS = {*"-'’"}
_BRACKETS = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}"}
_SPACES = re.compile(r"(?P<at_end> *+\r?(?=\n)(?<=[ \r]))|(?<=\n)[ \t]++(?!\r?\n)|(?P<run> {2,})")


def cleaned(edited: Edited) -> Edited:
    """Drop invisible characters, compose accents, and make each gap in a line one plain space."""
    texts = edited.texts
    if texts.data.max(initial=0) >= 0x80:
        at = np.flatnonzero(texts.data >= 0xC0)  # Only the characters beyond ASCII are decoded.
        codes = texts.character_at(at)
        with_accents = np.unique(texts.row_of(at[classify(codes, _may_compose)]))
        is_space = classify(codes, _is_odd_space)
        is_odd = is_space | classify(codes, _is_invisible)
        new = Strings.from_arrow(pc.if_else(is_space[is_odd], " ", ""))
        edited = edited.replacing(at[is_odd], texts.character_ends(at[is_odd]), new)
        edited = edited.rewriting(with_accents, _composed)
    data = edited.texts.data
    at = np.flatnonzero(np.maximum(data[:-1], data[1:]) <= _SPACE)
    at = at[(data[at] == _SPACE) | (data[at] == _RETURN)]
    return edited.rewriting(np.unique(edited.texts.row_of(at)), _single_spaces)


def clean(texts: Strings) -> Strings:
    """Return the cleaned texts, where no place in them needs to be traced back."""
    return cleaned(Edited(texts)).texts


def composed(texts: Strings) -> Strings:
    """Return the texts with their accents composed, and no other change."""
    rows = np.unique(texts.row_of(np.flatnonzero(texts.data >= 0xC0)))
    return Edited(texts).rewriting(rows, _composed).texts


def _composed(text: str) -> Iterator[tuple[int, int, str]]:
    if not unicodedata.is_normalized("NFC", text):
        for cluster in regex.finditer(r"\X", text):
            if (new := unicodedata.normalize("NFC", cluster[0])) != cluster[0]:
                yield cluster.start(), cluster.end(), new


def _single_spaces(text: str) -> Iterator[tuple[int, int, str]]:
    """Indentation matches too, but in no group, and so stays."""
    for match in _SPACES.finditer(text):
        if match.lastgroup:
            yield match.start() + (match.lastgroup == "run"), match.end(), ""


def with_brackets(edited: Edited) -> Edited:
    """Read the cells in which a treebank spells a bracket, such as -LRB-, as that bracket."""
    cells = edited.texts
    rows = np.flatnonzero(cells.has_at(cells.starts + 3, b"B-", cells.ends))
    return edited.rewriting(
        rows, lambda cell: [(0, 5, _BRACKETS[cell])] if cell in _BRACKETS else []
    )


def without_edge_spaces(
    texts: Strings, starts: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Narrow stretches of cleaned texts, in which one space stands for any run of them."""
    starts = starts + texts.has_at(starts, b" ", ends)
    return starts, ends - (texts.has_at(ends - 1, b" ", ends) & (ends > starts))


def ignoring(edited: Edited, pattern: str | None) -> Edited:
    """Drop what the user's pattern matches in each text, which it sees without its outer spaces."""
    if not pattern:
        return edited
    return edited.rewriting(
        np.arange(len(edited.texts)), partial(_matches, Pattern("ignore", pattern))
    )


def _matches(pattern: Pattern, text: str) -> Iterator[tuple[int, int, str]]:
    """A match that cuts a word does not count, so `sp` for a pause leaves `spoon` whole."""
    skipped = len(text) - len(text.lstrip())
    for match in pattern.matches(text.strip()):
        start, end = match.start() + skipped, match.end() + skipped
        if start < end and not (_is_inside_a_word(text, start) or _is_inside_a_word(text, end)):
            yield start, end, ""


def _is_inside_a_word(text: str, at: int) -> bool:
    """A hyphen or an apostrophe between two letters is part of their word, as in `uh-huh`."""
    before, after = text[max(at - 2, 0) : at], text[at : at + 2]
    sides = [(before[-1:], after[:1])]
    sides += [(before[-1:], after[1:])] if after[:1] in _INNER_MARKS else []
    sides += [(before[:-1], after[:1])] if before[-1:] in _INNER_MARKS else []
    return any(all(is_letter(c) and not is_unspaced(c) for c in pair) for pair in sides)
