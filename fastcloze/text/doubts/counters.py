"""Find rows that are missing, doubled or out of order, by a column that numbers the words."""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.ragged import Strings, matches

_PLACE = r"(id|idx|index|pos|position|n|no|nr|num|number)"
_NUMBERS_WORDS = re.compile(
    rf"(?i)(word|w|token|tok|ia)[ ._]?{_PLACE}([ ._]?(in|within).*)?|zone|position|ia"
)
_NUMBERS_ROWS = re.compile(r"(?i)id|idx|index|n|no|nr|num")  # Or perhaps words.
_MAY_TIE = re.compile(r"(?i)region|[ar]oi|time|onset|offset|^tr$")
Fault = tuple[int, str]  # A row, and what it has.


def as_integers(column: pa.ChunkedArray) -> np.ndarray | None:
    """Return a column of whole numbers as floats, with NaN for a missing one, or else None."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        whole_or_missing = r"^\s*(-?\d{1,15}(\.0+|-\d{1,3})?|NA|\.)?\s*$"
        if not all(matches(part, whole_or_missing).all() for part in (column[:1], column)):
            return None
        # CoNLL-U has a row 2-3 for a word, and then the rows 2 and 3 for its parts.
        digits = pc.replace_substring_regex(pc.utf8_trim_whitespace(column), r"\b-\d+$", "")
        column = pc.if_else(matches(column, r"\d"), digits, None)
    elif not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        return None
    values = column.cast(pa.float64(), safe=False).to_numpy()
    return None if (np.floor(values) < values).any() or np.isinf(values).any() else values


class Numbering:
    """What is known of a column of integers that may number the words of each text."""

    def __init__(self, name: str) -> None:
        self.name, self.is_named = name, bool(_NUMBERS_WORDS.fullmatch(name.strip()))
        self._may_number = self.is_named or bool(_NUMBERS_ROWS.fullmatch(name.strip()))
        self._n_steps = self._n_ones = self._n_rises = self._n_texts = 0
        self._n_sorted_ones = 0  # The steps of one, once each text's values are sorted.
        self._n_lengths = 0  # The values that are the length of their cell.
        self._are_offsets: bool | None = None  # Each step is the size of the cell before it.
        self._first, self._last, self._least = np.nan, np.nan, np.inf
        self._faults: dict[str, Fault] = {}  # The first of each kind.
        self._falls: dict[float, Fault] = {}  # The first to each of a few values.
        self._n_starts = Counter[float]()  # Of the texts that begin at 0, 1 and 2.
        self._late_starts: dict[float, Fault] = {}

    @property
    def is_a_counter(self) -> bool:
        """Whether it mostly counts up by one, or would but for filtering or sorting."""
        n_steps, n_ones = self._n_steps, self._n_ones
        if 2 * self._n_lengths > n_steps + self._n_texts or self._are_offsets:
            return False
        is_filtered = self._n_rises >= 0.9 * n_steps and 4 * n_ones >= n_steps
        is_sorted = self._n_sorted_ones >= max(n_steps / 3, 3)
        return is_sorted or (n_ones >= 3 and (2 * n_ones > n_steps or is_filtered))

    def add(
        self, values: np.ndarray, text: np.ndarray, words: Strings, codes: np.ndarray, done: int
    ) -> None:
        if not len(rows := np.flatnonzero(~np.isnan(values))):
            return
        values, earlier = values[rows], np.append(self._last, values[rows][:-1])
        is_step = np.diff(text[rows], prepend=-1) == 0
        step = values - earlier
        self._first = values[0] if np.isnan(self._first) else self._first
        self._last, self._least = values[-1], min(self._least, values.min())
        self._n_steps += int(is_step.sum())
        self._n_ones += (n_ones := int((is_step & (step == 1)).sum()))
        self._n_rises += int((is_step & (step > 0)).sum())
        if n_ones < is_step.sum():
            self._weigh(values, step, is_step, words.to_arrow().take(rows))

        def blamed(at: int) -> Fault:
            return done + int(rows[at]), f"{values[at]:.0f} after {earlier[at]:.0f}"

        is_tie = is_step & (step == 0)
        is_doubled = is_tie & (codes[rows] == np.roll(codes[rows], 1))
        # Punctuation and clitics often share the number of their word.
        is_tie[is_tie] = ~matches(words.to_arrow().take(rows[is_tie]), r"^(\pP|[nN]['’])")
        kinds = {"skip": is_step & (step > 1), "doubled": is_doubled, "tie": is_tie}
        for kind, where in kinds.items():
            if where.any():
                self._faults.setdefault(kind, blamed(int(where.argmax())))
        for at in _first_of_a_few(values, is_step & (step < 0)):
            self._falls.setdefault(values[at], blamed(at))
        self._n_texts += int((~is_step).sum())
        self._n_starts.update({n: int((~is_step & (values == n)).sum()) for n in (0, 1, 2)})
        for at in _first_of_a_few(values, ~is_step & (step != 1)):
            late = done + int(rows[at]), f"{values[at]:.0f} at the start of a text"
            self._late_starts.setdefault(values[at], late)

    def _weigh(
        self, values: np.ndarray, step: np.ndarray, is_step: np.ndarray, cells: pa.Array
    ) -> None:
        """Count what else a column that does not just count could be."""
        n_letters = pc.utf8_length(cells).to_numpy()
        n_words = pc.count_substring(cells, " ").to_numpy() + 1
        self._n_lengths += int((values == n_letters).sum())
        fits = any((step == np.roll(size, 1))[is_step].all() for size in (n_letters, n_words))
        self._are_offsets = fits and self._are_offsets is not False
        if self._may_number:
            in_order = values[np.lexsort([values, np.cumsum(~is_step)])]
            self._n_sorted_ones += int((is_step[1:] & (np.diff(in_order) == 1)).sum())

    def fault(self, *, minds_ties: bool) -> Fault | None:
        """Return the first row to blame, and what it has. A tie is two words with one number."""
        minds_ties &= not _MAY_TIE.search(self.name)
        faults = [fault for kind, fault in self._faults.items() if kind != "tie" or minds_ties]
        starts = {self._first, self._least}
        faults += [fault for value, fault in self._falls.items() if value not in starts]
        if self._n_starts[self._least] > self._n_texts / 2:  # So the others lack their first words.
            is_late = self.is_named and self._least == 2 and self._n_texts > 1  # As these all do.
            faults += [
                fault for at, fault in self._late_starts.items() if at != self._least or is_late
            ]
        return min(faults, default=None)


def first_faults(columns: Iterable[Numbering]) -> dict[str, Fault]:
    """Return the first fault of each counter, by its name.

    A faultless counter shows that the others' ties are no doubled rows. If its name says that it
    numbers the words, those with other names count something else, such as fixations.
    """
    counters = [column for column in columns if column.is_a_counter]
    sound = [counter for counter in counters if not counter.fault(minds_ties=True)]
    if any(counter.is_named for counter in sound):
        counters = [counter for counter in counters if counter.is_named]
    return {c.name: fault for c in counters if (fault := c.fault(minds_ties=not sound))}


def runs_straight(columns: pa.Table) -> bool:
    """Whether a column that numbers words counts up by one through all of these rows."""
    named = (name for name in columns.column_names if _NUMBERS_WORDS.fullmatch(name.strip()))
    numbers = (as_integers(columns[name]) for name in named)
    return any(values is not None and (np.diff(values) == 1).all() for values in numbers)


def _first_of_a_few(values: np.ndarray, where: np.ndarray) -> list[int]:
    """Return the first index of each of the first three distinct values. At most two are starts."""
    indices = np.flatnonzero(where)
    return [*np.sort(indices[np.unique(values[indices], return_index=True)[1]])[:3].tolist()]
