"""Spans of texts, and edits of texts that keep a map between the old places and the new."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastcloze.ragged import Records, Strings, offsets_of, ranges
from fastcloze.text.status import Status, flag

# Takes one text, and gives the character offsets and the new text of each edit, in order.
Editor = Callable[[str], Iterable[tuple[int, int, str]]]


@dataclass(frozen=True)
class Spans(Records):
    """Stretches of texts, in the order of their rows. Only those that are `ok` have a place."""

    row: np.ndarray
    start: np.ndarray
    end: np.ndarray
    status: np.ndarray

    def moved(self, shifts: np.ndarray) -> "Spans":
        return Spans(self.row, self.start + shifts, self.end + shifts, self.status)

    def flagged(self, where: np.ndarray, reason: Status) -> "Spans":
        return Spans(self.row, self.start, self.end, flag(self.status, where, reason))


class _Stretches(NamedTuple):
    start: np.ndarray
    end: np.ndarray


@dataclass(frozen=True)
class Edited:
    """Texts, with the edits that made them from those that the user gave."""

    texts: Strings
    steps: tuple[tuple[_Stretches, _Stretches], ...] = ()  # What each replaced, and what it wrote.

    def replacing(self, start: np.ndarray, end: np.ndarray, new: Strings | str = "") -> "Edited":
        """Replace stretches that are in order and do not overlap. A `str` replaces every one."""
        if not len(start):
            return self
        if isinstance(new, str):
            new = Strings.from_arrow(pa.repeat(new, len(start)))
        texts, removed = self.texts, offsets_of(end - start)
        kept, shift = np.delete(texts.data, ranges(start, end - start)), new.offsets - removed
        data = np.insert(kept, np.repeat(start - removed[:-1], np.diff(new.offsets)), new.data)
        offsets = texts.offsets + shift[np.searchsorted(start, texts.offsets)]
        step = _Stretches(start, end), _Stretches(start + shift[:-1], end + shift[1:])
        return Edited(Strings(data, offsets), (*self.steps, step))

    def rewriting(self, rows: np.ndarray, editor: Editor) -> "Edited":
        """Let the editor go through some rows, one at a time."""
        texts = self.texts
        chosen = zip(rows.tolist(), texts.to_arrow().take(rows).to_pylist(), strict=True)
        edits = [(row, *edit) for row, text in chosen for edit in editor(text)]
        if not edits:
            return self
        row, start, end, new = zip(*edits, strict=True)
        firsts = np.searchsorted(texts.character_starts, texts.starts[list(row)])
        start_byte, end_byte = texts.character_starts[firsts + np.array([start, end])]
        return self.replacing(start_byte, end_byte, Strings.from_arrow(pa.array(new)))

    def cut_to(self, starts: np.ndarray, ends: np.ndarray) -> "Edited":
        """Keep one stretch of each text."""
        start = np.stack([self.texts.starts, ends], axis=1).ravel()
        end = np.stack([starts, self.texts.ends], axis=1).ravel()
        return self.replacing(start[start < end], end[start < end])

    def forward(self, spans: Spans) -> Spans:
        """Return the places in `texts` of spans in the user's texts."""
        for old, new in self.steps:
            spans = _moved(spans, old, new)
        return spans

    def back(self, spans: Spans) -> Spans:
        """Return the places in the user's texts of spans in `texts`."""
        for old, new in reversed(self.steps):
            spans = _moved(spans, new, old)
        return spans


def _moved(spans: Spans, old: _Stretches, new: _Stretches) -> Spans:
    """A span that reaches into an edit gets all of it. What is inserted at its edge stays out."""
    shift = np.append(0, new.end - old.end)
    n_before = np.searchsorted(old.end, spans.start, "right")
    next_edit = np.append(new.start, np.iinfo(np.int64).max)[n_before]
    start = np.minimum(spans.start + shift[n_before], next_edit)
    n_begun = np.searchsorted(old.start, spans.end)
    end = np.maximum(spans.end + shift[n_begun], np.append(0, new.end)[n_begun])
    return Spans(spans.row, start, np.maximum(start, end), spans.status)
