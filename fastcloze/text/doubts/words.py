"""Check the tables that `words` gets: of whole texts, or with a word or a region in each row."""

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
from fastcloze.text.doubts.counters import Numbering, as_integers, first_faults, runs_straight
from fastcloze.text.doubts.repeats import column_of_readings, repeats_itself, suspected_repeats
from fastcloze.text.patterns import Pattern

_NOISES = "laugh(s|ter)?|noise|inaudible|unintelligible|music|applause|silence|pause|crosstalk"
_MARKER_IN_A_CELL = (
    rf"</?\|?[A-Za-z][\w-]*\|?/?>|\{{[A-Za-z_]+\}}|\[[A-Z_]{{3,}}\]|[\[(](?i:{_NOISES})[\])]"
    r"|^(sp|spn|SIL)$"  # A forced aligner's pauses.
    r"|^(xxx|&[-=+]\w+|\(\.+\)|\[/+\])$"  # The codes of CHAT transcripts.
    r"|^(@[-,.]@|\*(\w+\*)?-\d+|&(amp|quot|apos|lt|gt);)$"  # WikiText, a treebank's traces, HTML.
)
_PIECE = r"^(##|▁)\pL|\pL@@$"
_BYTE_LEVEL_TOKEN = r"^Ġ[a-z]"  # A Maltese word can begin so too, but not one in ten.
_TRUTH = r"^(TRUE|FALSE|WAHR|FALSCH|VRAI|FAUX|VERDADERO|FALSO|VERO|WAAR|ONWAAR)$"
_SHORT_UTTERANCE = 12
_FEWEST_WORDS = 4


def check_texts(columns: Iterable[Strings], doubts: Doubts, *, may_be_single_words: bool) -> None:
    """Check a column of whole texts, which comes in parts."""
    done = n_filled = n_single = 0
    for texts in columns:
        inner = Strings.from_arrow(texts.between(*without_markers(texts)))
        doubts.add_markers(inner, typos.MARKER, done)
        done, n_filled = done + len(texts), n_filled + int((~texts.is_blank()).sum())
        n_single += int(_are_single_words(texts).sum())
    if _are_mostly_single(n_single, n_filled) and not may_be_single_words:
        doubts.faults["single"] = (
            f"{n_single:,} of the {n_filled:,} texts are one word, which would be scored with no "
            f"context. If the rows are the words of one text, add {Option('one_text', True)}. If "
            f"of several, name the column that tells those apart with {Option('by')}."
        )


def _are_single_words(texts: Strings) -> np.ndarray:
    """Return a mask of the texts of one word. In a script without spaces, that has few letters."""
    is_one = matches(texts.to_arrow(), r"^\s*\S+\s*$")
    rows = np.unique(texts.row_of(np.flatnonzero(texts.data >= 0xE0)))  # Those have three bytes.
    words = texts.to_arrow().take(rows := rows[is_one[rows]]).to_pylist()
    is_one[rows] = [not spacing.looks_like_a_phrase(word) for word in words]
    return is_one


def _are_mostly_single(n_single: int, n_filled: int) -> bool:
    """A transcript has the odd `New York` among its words, and a table of regions many such."""
    return n_filled >= _FEWEST_WORDS and n_single >= 0.9 * n_filled


class CellChecks:
    """Goes through a table that has a word or a region in each row, some whole texts at a time."""

    def __init__(self, doubts: Doubts, text_column: str, *, keeps_spaces: bool) -> None:
        """With `keeps_spaces`, a cell of only spaces is part of the text, and is not empty."""
        self._doubts, self._column = doubts, text_column
        self._empty = "^$" if keeps_spaces else r"^[\p{Zs}\t]*$"
        self._ignores_empty = doubts.ignored is not None and Pattern(
            "ignore", doubts.ignored
        ).is_whole_match("")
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
        coded = words.to_arrow().dictionary_encode()
        distinct, codes = Strings.from_arrow(coded.dictionary), coded.indices.to_numpy()
        self._look_at_cells(given, distinct, codes, text, first_row)
        if matches(coded.dictionary, f"{_MARKER_IN_A_CELL}|^sil$").any():
            self._look_for_markers(words, firsts, first_row)
        kept = np.flatnonzero(words.ends > words.starts)
        self._counts["texts"] += len(firsts)
        for rows in suspected_repeats(codes, text, kept):
            if "repeat" not in self._doubts.faults:
                some = others.slice(rows[0], rows[-1] + 1 - rows[0]).take(rows - rows[0])
                self._look_at_repeat(codes[rows], some, first_row + int(rows[0]))
        for name, column in zip(others.column_names, others.columns, strict=True):
            counter = self._counters.setdefault(name, Numbering(name))
            if counter and (values := as_integers(column)) is not None:
                counter.add(values, text, words, codes, first_row)
            else:
                self._counters[name] = None

    def finish(self) -> None:
        counts, firsts = self._counts, self._first_rows
        has_words = _are_mostly_single(counts["single"], counts["filled"])
        if "empty" in firsts and has_words and not self._ignores_empty:
            self._doubts.add(
                "cell",
                firsts["empty"],
                f"has no word in {self._column!r}, and a lost word changes the scores of those "
                "around it. Restore it. If empty cells are pauses, add "
                f"{Option('ignore', '^$')}.",
            )
        if counts["piece"] or counts["token"] > counts["filled"] / 10:
            self._doubts.add(
                "token",
                firsts["piece" if counts["piece"] else "token"],
                f"has a vocabulary's token in {self._column!r}. Name a "
                f"column of plain words with {Option('text_column')}.",
            )
        if (
            counts["short repeat"] > counts["texts"] / 20
        ):  # A few, as in speech, are the text itself.
            self._blame_repeat(firsts["short repeat"], None)
        for name, (row, fault) in first_faults(filter(None, self._counters.values())).items():
            self._doubts.add(
                f"counter {name}",
                row,
                f"has {name} {fault}, though that column seems to number the words. A row that is "
                "missing, doubled or out of order changes the scores of its text. Give each word "
                "once and in order, and filter the rows after they are scored. If the column "
                "counts something else, leave it out of the input.",
            )

    def _look_at_cells(
        self, given: Strings, distinct: Strings, codes: np.ndarray, text: np.ndarray, done: int
    ) -> None:
        """Each row's word is the one of the `distinct` words that its code names."""

        def where(pattern: str) -> np.ndarray:
            return matches(distinct.to_arrow(), pattern)[codes]

        is_lost = typos.is_missing(distinct)[codes]
        # A spreadsheet turns `true` into TRUE. That loses nothing if all words are in capitals.
        if (is_truth := where(_TRUTH)).any():
            is_lost |= is_truth & (np.bincount(text, where(r"\p{Ll}"))[text] > 0)
        for row in np.flatnonzero(is_lost)[:1].tolist():
            self._doubts.add(
                "cell",
                done + row,
                f"has {distinct.to_arrow()[codes[row]].as_py()} in {self._column!r}, which R or a "
                "spreadsheet writes in place of a word. A lost word changes the scores of those "
                "around it. Restore it.",
            )
        is_empty = where("^$")
        self._counts["filled"] += int((~is_empty).sum())
        self._counts["single"] += int(_are_single_words(distinct)[codes].sum())
        is_empty[is_empty] = matches(given.to_arrow().filter(is_empty), self._empty)
        kinds = {"empty": is_empty, "token": where(_BYTE_LEVEL_TOKEN), "piece": where(_PIECE)}
        for kind, is_such in kinds.items():
            if is_such.any():
                self._counts[kind] += int(is_such.sum())
                self._first_rows.setdefault(kind, done + int(is_such.argmax()))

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

    def _look_at_repeat(self, codes: np.ndarray, others: pa.Table, row: int) -> None:
        if name := column_of_readings(codes, others):
            self._blame_repeat(row, name)
        elif repeats_itself(codes) and not runs_straight(others):
            if len(codes) >= _SHORT_UTTERANCE:
                self._blame_repeat(row, None)
            self._counts["short repeat"] += 1
            self._first_rows.setdefault("short repeat", row)

    def _blame_repeat(self, row: int, name: str | None) -> None:
        advice = (
            "If these are several readings, give each its rows together, and add a column that "
            f"tells them apart to {Option('by')}."
        )
        if name:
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
