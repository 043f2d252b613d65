"""Find rows that are missing, doubled or out of order, by a column that numbers the words."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.ragged import Strings, matches


def as_integers(column: pa.ChunkedArray) -> np.ndarray | None:
    """Return a column of whole numbers as floats, with NaN for a missing one, or else None."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        whole_or_missing = r"^\s*(-?\d{1,15}(\.0+)?|NA|\.)?\s*$"
        if not all(matches(part, whole_or_missing).all() for part in (column[:1], column)):
            return None
        column = pc.if_else(matches(column, r"\d"), pc.utf8_trim_whitespace(column), None)
    elif not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        return None
    values = column.cast(pa.float64(), safe=False).to_numpy()
    return None if (np.floor(values) < values).any() or np.isinf(values).any() else values


class Numbering:
    """What is known of a column of integers that may number the words of each text."""

    def __init__(self) -> None:
        self._n_steps = self._n_ones = self._n_lengths = self._n_texts = 0
        self._first, self._last, self._least = np.nan, np.nan, np.inf
        self._faults: dict[str, tuple[int, str]] = {}  # The first of each kind.
        self._falls: dict[float, tuple[int, str]] = {}  # The first to each of a few values.
        self._n_starts = Counter[float]()  # Of the texts that begin at 0, and at 1.
        self._late_starts: dict[float, tuple[int, str]] = {}

    @property
    def is_a_counter(self) -> bool:
        """The lengths of a few words can count up by chance."""
        return self._n_ones >= 3 and max(self._n_lengths, self._n_steps / 2) < self._n_ones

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
        self._n_ones += int((is_one := is_step & (step == 1)).sum())
        sizes = np.diff(words.offsets)[rows]
        self._n_lengths += int(
            (is_one & (values == sizes) & (np.diff(sizes, prepend=0) == 1)).sum()
        )

        def blamed(at: int) -> tuple[int, str]:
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
        self._n_starts.update({n: int((~is_step & (values == n)).sum()) for n in (0, 1)})
        for at in _first_of_a_few(values, ~is_step & (step != 1)):
            late = done + int(rows[at]), f"{values[at]:.0f} at the start of a text"
            self._late_starts.setdefault(values[at], late)

    def fault(self, *, minds_ties: bool) -> tuple[int, str] | None:
        """Return the first row to blame, and what it has. A tie is two words with one number."""
        faults = [fault for kind, fault in self._faults.items() if kind != "tie" or minds_ties]
        starts = {self._first, self._least}
        faults += [fault for value, fault in self._falls.items() if value not in starts]
        if self._n_starts[self._least] > self._n_texts / 2:  # So the others lack their first words.
            faults += [fault for value, fault in self._late_starts.items() if value != self._least]
        return min(faults, default=None)


def _first_of_a_few(values: np.ndarray, where: np.ndarray) -> list[int]:
    """Return the first index of each of the first three distinct values. At most two are starts."""
    indices = np.flatnonzero(where)
    return [*np.sort(indices[np.unique(values[indices], return_index=True)[1]])[:3].tolist()]
