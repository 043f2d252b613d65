"""Check the tables that `words` gets: of whole texts, or with a word or a region in each row."""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.errors import Option
from fastcloze.ragged import Strings, matches
from fastcloze.text import spacing, typos
from fastcloze.text.blanks import without_markers
from fastcloze.text.doubts import Doubts
from fastcloze.text.doubts.counters import Numbering, as_integers
from fastcloze.text.doubts.repeats import column_of_readings, first_repeat

_NOISES = "laugh(s|ter)?|noise|inaudible|unintelligible|music|applause|silence|pause|crosstalk"
# Running text may well hold tags, braces and brackets, so there only the plainest markers count.
_MARKER_IN_A_TEXT = r"<(EOS|BOS|UNK|eos|bos|unk|s)>|<\|\w+\|>|\[(CLS|UNK)\]|\{[A-Z]{2}\}"
_MARKER_IN_A_CELL = (
    rf"</?\|?[A-Za-z][\w-]*\|?/?>|\{{[A-Za-z_]+\}}|\[([A-Z_]{{3,}}|(?i:{_NOISES}))\]|^-[LR][RSC]B-$"
    r"|^(sp|spn|SIL)$"  # A forced aligner's pauses.
)
_TOKEN = r"^(##|▁|Ġ)[a-z]"
_FEWEST_WORDS = 4


def doubts_about_texts(columns: Iterable[Strings], *, may_be_single_words: bool) -> Doubts:
    """Check a column of whole texts, which comes in parts."""
    doubts, done, n_filled, n_single = Doubts(), 0, 0, 0
    for texts in columns:
        inner = Strings.from_arrow(texts.between(*without_markers(texts)))
        doubts.add_markers(inner, _MARKER_IN_A_TEXT, done)
        done, n_filled = done + len(texts), n_filled + int((~texts.is_blank()).sum())
        n_single += _count_single_words(texts)
    if _are_mostly_single(n_single, n_filled) and not may_be_single_words:
        doubts.faults["single"] = (
            f"{n_single:,} of the {n_filled:,} texts are one word, which would be scored with no "
            f"context. If the rows are the words of one text, add {Option('one_text', True)}. If "
            f"of several, name the column that tells those apart with {Option('by')}."
        )
    return doubts


def _count_single_words(texts: Strings) -> int:
    """Count the texts of one word. In a script without spaces, that is one of a few letters."""
    is_one = matches(texts.to_arrow(), r"^\s*\S+\s*$")
    if texts.data.max(initial=0) >= 0x80:
        words = texts.to_arrow().filter(is_one).to_pylist()
        return sum(not spacing.looks_like_a_phrase(word) for word in words)
    return int(is_one.sum())


def _are_mostly_single(n_single: int, n_filled: int) -> bool:
    """A transcript has the odd `New York` among its words, and a table of regions many such."""
    return n_filled >= _FEWEST_WORDS and n_single >= 0.9 * n_filled


class CellChecks:
    """Goes through a table that has a word or a region in each row, some whole texts at a time."""

    def __init__(self, doubts: Doubts, text_column: str, ignore: str | None) -> None:
        self._doubts, self._column = doubts, text_column
        self._ignores_empty = ignore is not None and bool(re.fullmatch(ignore, ""))
        self._counters: dict[str, Numbering | None] = {}  # None for a column that is no counter.
        self._counts = Counter[str]()
        self._first_rows: dict[str, int] = {}

    def add(
        self, given: Strings, cells: Strings, firsts: np.ndarray, others: pa.Table, first_row: int
    ) -> None:
        """`cells` are the `given` ones as the model sees them. Those at `firsts` begin a text.

        `others` has the columns that are neither scored nor say which text a row is in.
        """
        words = Strings.from_arrow(pc.utf8_trim_whitespace(cells.to_arrow()))
        text = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(cells)))
        self._look_at_cells(given, words, text, first_row)
        self._look_for_markers(words, firsts, first_row)
        codes = words.to_arrow().dictionary_encode().indices.to_numpy()
        kept = np.flatnonzero(words.ends > words.starts)
        if (rows := first_repeat(codes, text, kept)) is not None:
            self._blame_repeat(codes[rows], others.take(rows), first_row + int(rows[0]))
        for name, column in zip(others.column_names, others.columns, strict=True):
            counter = self._counters.setdefault(name, Numbering())
            if counter and (values := as_integers(column)) is not None:
                counter.add(values, text, words, codes, first_row)
            else:
                self._counters[name] = None

    def finish(self) -> None:
        counts, firsts = self._counts, self._first_rows
        if "empty" in firsts and _are_mostly_single(counts["single"], counts["filled"]):
            self._doubts.add(
                "cell",
                firsts["empty"],
                f"has no word in {self._column!r}, and a lost word changes the scores of those "
                "around it. Restore it. If empty cells are pauses, add "
                f"{Option('ignore', '^$')}.",
            )
        if "token" in firsts and counts["token"] >= counts["filled"] / 10:
            self._doubts.add(
                "token",
                firsts["token"],
                f"has a vocabulary's token in {self._column!r}, and so do many others. Name a "
                f"column of plain words with {Option('text_column')}.",
            )
        counters = {name: c for name, c in self._counters.items() if c and c.is_a_counter}
        is_vouched_for = any(not counter.fault(minds_ties=True) for counter in counters.values())
        for name, counter in counters.items():
            if fault := counter.fault(minds_ties=not is_vouched_for):
                self._doubts.add(
                    f"counter {name}",
                    fault[0],
                    f"has {name} {fault[1]}, though that column mostly counts up by one. A row "
                    "that is missing, doubled or out of order changes the scores of its text. Give "
                    "each word once and in order, and filter the rows after they are scored.",
                )

    def _look_at_cells(self, given: Strings, words: Strings, text: np.ndarray, done: int) -> None:
        cells = words.to_arrow()
        is_lost = typos.is_missing(words)
        # A spreadsheet turns `true` into TRUE. That loses nothing if all words are in capitals.
        if (is_truth := matches(cells, r"^(TRUE|FALSE)$")).any():
            is_lost |= is_truth & (np.bincount(text, matches(cells, r"\p{Ll}"))[text] > 0)
        for row in np.flatnonzero(is_lost)[:1].tolist():
            self._doubts.add(
                "cell",
                done + row,
                f"has {cells[row].as_py()} in {self._column!r}, which R or a spreadsheet writes in "
                "place of a word. A lost word changes the scores of those around it. Restore it.",
            )
        is_empty = (given.ends == given.starts) & (not self._ignores_empty)
        for kind, where in {"empty": is_empty, "token": matches(cells, _TOKEN)}.items():
            if where.any():
                self._counts[kind] += int(where.sum())
                self._first_rows.setdefault(kind, done + int(where.argmax()))
        self._counts["filled"] += int((words.ends > words.starts).sum())
        self._counts["single"] += _count_single_words(words)

    def _look_for_markers(self, words: Strings, firsts: np.ndarray, done: int) -> None:
        """A written start or end token stands for the model's own, but only at a text's edge."""
        starts, ends = words.starts.copy(), words.ends.copy()
        lasts = np.append(firsts[1:], len(words)) - 1
        inner_starts, inner_ends = without_markers(words)
        starts[firsts], ends[lasts] = inner_starts[firsts], inner_ends[lasts]
        inner = Strings.from_arrow(words.between(starts, np.maximum(starts, ends)))
        self._doubts.add_markers(inner, _MARKER_IN_A_CELL, done)
        # An aligner begins and ends with `sil`, which elsewhere may be a word.
        edges = np.union1d(firsts, lasts)
        for row in edges[matches(inner.to_arrow().take(edges), "^sil$")][:1].tolist():
            self._doubts.markers.setdefault("sil", done + row)

    def _blame_repeat(self, codes: np.ndarray, others: pa.Table, row: int) -> None:
        if "repeat" in self._doubts.faults:
            return
        advice = (
            "If these are several readings, give each its rows together, and add a column that "
            f"tells them apart to {Option('by')}."
        )
        if name := column_of_readings(codes, others):
            advice = (
                f"The column {name!r} tells its readings apart: keep each one's rows together, "
                f"and add it to {Option('by')}."
            )
        self._doubts.add(
            "repeat",
            row,
            "begins a text that repeats itself, and a model finds a repeat far less surprising. "
            f"{advice}",
        )
