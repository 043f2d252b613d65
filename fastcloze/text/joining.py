"""Join pieces of text as a writer would: a table's cells, marked regions, or a context and its
target. `spacing.py` has the rules for one pair of pieces."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.ragged import Strings, classify, join, matches, ranges
from fastcloze.text import spacing
from fastcloze.text.edits import Edited, Spans
from fastcloze.text.patterns import Pattern
from fastcloze.text.status import all_ok

# A zero-width space. It marks where two cells meet with no space, until the text is cleaned.
SEAM = "\u200b"
_REGION_MARKS = np.frombuffer(b"*/|", np.uint8)
_CLITIC_START = r"^[nN]['’]"


def needless_spaces(texts: Strings, at: np.ndarray, is_ours: np.ndarray | bool) -> np.ndarray:
    """Return a mask of the spaces at `at`, each inside a text, that a writer would leave out.

    A space that the user wrote, and that is not ours, goes only before closing punctuation or a
    clitic.
    """
    closes = spacing.where_it_closes(texts, at)
    attached = Edited(texts).replacing(at[closes], at[closes] + 1)
    is_open = is_ours & ~closes
    rest = (at - np.cumsum(closes))[is_open]
    closes[is_open] = spacing.where_text_runs_on(attached.texts, rest, rest + 1)
    return closes


@dataclass(frozen=True)
class Joining:
    """How the cells of a text are joined."""

    separator: str | None = None  # With None, the cells may bring their own spaces.
    attaches: bool = True  # The separator is left out where a writer would have no space.
    marks_seams: bool = False  # Put a `SEAM` where cells meet in a script without spaces.
    keeps_first_space: bool = False  # A space before a text's first cell parts it from a prefix.

    def texts_of(self, cells: Strings, firsts: np.ndarray) -> tuple[Strings, Spans]:
        """Return the texts that begin at the cells `firsts`, and each cell's span."""
        bounds = np.append(firsts, len(cells))
        text = np.repeat(np.arange(len(firsts)), np.diff(bounds))
        pieces, has_gap, is_ours = self._pieces(cells, text)
        if self.attaches and has_gap.any():
            spaced = join(pc.if_else(has_gap, " ", ""), pieces.to_arrow())
            texts = Strings(spaced.data, spaced.offsets[bounds])
            has_gap[has_gap] = ~needless_spaces(texts, spaced.starts[has_gap], is_ours[has_gap])
        gaps = pc.if_else(has_gap, self.separator or " ", "")
        if self.marks_seams:
            gaps = pc.if_else(_are_seams(pieces) & ~has_gap, SEAM, gaps)
        if self.keeps_first_space:
            had, has = (each.has_at(each.starts, b" ", each.ends) for each in (cells, pieces))
            gaps = pc.if_else(had & ~has & (np.diff(text, prepend=-1) > 0), " ", gaps)
        joined = join(gaps, pieces.to_arrow())
        spans = Spans(text, joined.ends - np.diff(pieces.offsets), joined.ends, all_ok(len(text)))
        return Strings(joined.data, joined.offsets[bounds]), spans

    def _pieces(self, cells: Strings, text: np.ndarray) -> tuple[Strings, np.ndarray, np.ndarray]:
        """Return the cells as they go into the text, which of them have a gap before them, and
        which of those gaps the user did not write."""
        is_ours = np.ones(len(cells), bool)
        if self.separator == "":
            return cells, ~is_ours, is_ours
        given = cells.to_arrow()
        trimmed = pc.utf8_trim_whitespace(given) if self.separator else pc.ascii_trim(given, " \t")
        pieces = Strings.from_arrow(trimmed)
        filled = np.flatnonzero(pieces.ends > pieces.starts)
        later = filled[1:][np.diff(text[filled]) == 0]
        has_gap = np.zeros(len(cells), bool)
        sides = pieces.data[pieces.starts[later] - 1], pieces.data[pieces.starts[later]]
        has_gap[later] = (sides[0] != ord("\n")) & (sides[1] != ord("\n"))
        if self.separator is None and len(pieces.data) < len(cells.data):
            is_written, keeps_own, is_lacking = _own_spaces(cells, pieces, text, has_gap)
            pieces = Strings.from_arrow(pc.if_else(keeps_own, given, trimmed))
            has_gap, is_ours = has_gap & (~keeps_own | is_lacking), ~is_written
        return pieces, has_gap, is_ours


def _own_spaces(
    cells: Strings, pieces: Strings, text: np.ndarray, has_gap: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return masks of the cells after a written space, of those whose text brings its own spaces,
    and of those that need one all the same, since they cannot be the rest of a word.

    A speech recogniser writes a space before most words, and spaCy one after nearly all. Stray
    spaces and padding must not be taken for that, or `dog` and `ran` would become `dogran`.
    """

    def count(where: np.ndarray) -> np.ndarray:
        return np.bincount(text[where], minlength=text[-1] + 1)

    is_filled = pieces.ends > pieces.starts
    leads = cells.has_at(cells.starts, b" ", cells.ends)
    trails = cells.has_at(cells.ends - 1, b" ", cells.ends) & (cells.ends > cells.starts)
    is_written = has_gap & (leads | cells.has_at(cells.starts - 1, b" ", cells.starts))
    is_word = matches(pieces.to_arrow(), r"^[\pL\pN]") & ~matches(pieces.to_arrow(), _CLITIC_START)
    wants_space = has_gap & is_word & ~is_written
    last = pieces.character_before(pieces.starts[wants_space])
    follows_a_stop = wants_space.copy()
    follows_a_stop[wants_space] = classify(last, spacing.is_closing)
    wants_space[wants_space] = ~classify(last, spacing.may_run_on)
    has_regions = count(matches(pieces.to_arrow(), " ")) > 0
    is_lacking = wants_space & has_regions[text]
    is_lacking |= follows_a_stop & matches(pieces.to_arrow(), r"^\pL")
    n_leading, n_trailing = count(leads & is_filled), count(trails & is_filled)
    least = count(wants_space) * np.where(n_trailing > 0, 4, 1)
    is_a_convention = (count(is_written & is_word) > least) & ((n_leading == 0) | (n_trailing == 0))
    keeps_own = is_a_convention & (count(has_gap & ~is_written) > 0)
    return is_written & is_a_convention[text], keeps_own[text], is_lacking


def _are_seams(pieces: Strings) -> np.ndarray:
    is_seam = (pieces.starts > 0) & (pieces.ends > pieces.starts)
    at = pieces.starts[is_seam]
    sides = pieces.character_before(at), pieces.character_at(at)
    is_seam[is_seam] = np.logical_or(*(classify(s, spacing.is_in_unspaced_text) for s in sides))
    return is_seam


def without_region_marks(texts: Strings, units: Spans, pattern: str | None) -> Edited:
    """Read a `*`, `/` or `|` between two regions as a space, as in `The pilot*landed*the plane`.

    A text's units are regions if one of them holds a space. So they are if only marks part them,
    and they were listed, or are matches of a `pattern` that could hold a space.
    """
    edited, at = Edited(texts), np.flatnonzero(np.isin(texts.data, _REGION_MARKS))
    is_in_a_unit = np.zeros(len(texts.data), bool)
    is_in_a_unit[ranges(units.start, units.end - units.start)] = True
    if not len(at := at[~is_in_a_unit[at]]):
        return edited
    spaces = np.flatnonzero(texts.data == ord(" "))
    n_inside, n_between = (
        np.bincount(texts.row_of(spaces[is_in_a_unit[spaces] == where]), minlength=len(texts))
        for where in (True, False)
    )
    may_hold_spaces = pattern is None or Pattern("word_pattern", pattern).is_whole_match("a b")
    has_regions = (n_inside > 0) | ((n_between == 0) & may_hold_spaces)
    at = at[has_regions[texts.row_of(at)]]

    # A run of marks is one gap. It needs no space beside white space, or at an edge of its text.
    is_first = (np.diff(at, prepend=-2) > 1) | np.isin(at, texts.starts)
    start, end = at[is_first], at[np.roll(is_first, -1)] + 1
    is_gap = ~np.isin(start, texts.starts) & ~np.isin(end, texts.ends)
    is_gap[is_gap] = np.minimum(texts.data[start[is_gap] - 1], texts.data[end[is_gap]]) > ord(" ")
    edited = edited.replacing(start, end, Strings.from_arrow(pc.if_else(pa.array(is_gap), " ", "")))
    gaps = edited.forward(Spans(start, start, end, all_ok(len(start)))).start[is_gap]
    gaps = gaps[needless_spaces(edited.texts, gaps, is_ours=True)]
    return edited.replacing(gaps, gaps + 1)
