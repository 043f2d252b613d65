"""Ragged data as flat arrays with offsets, and text as a ragged array of UTF-8 bytes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def offsets_of(counts: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts [2, 0, 1]: each item's owner [0, 0, 2], and its index there [0, 1, 0]."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - offsets_of(counts)[owner]


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of every range(start, start + count)."""
    offsets = offsets_of(counts)
    return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])


def split_by_cost(costs: np.ndarray, budget: int) -> Iterator[slice]:
    """Yield at least one run of items, each within the budget unless it is a single item."""
    total = offsets_of(costs)
    start = 0
    while True:
        fitting = int(np.searchsorted(total, total[start] + budget, "right")) - 1
        stop = min(max(fitting, start + 1), len(costs))
        yield slice(start, stop)
        if (start := stop) == len(costs):
            return


class Records:
    """A base for dataclasses whose fields are arrays of one length, with an entry for each item."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        return type(self)(*(array[index] for array in vars(self).values()))

    def joined(self, *others: Self) -> Self:
        fields = zip(*(vars(each).values() for each in (self, *others)), strict=True)
        return type(self)(*map(np.concatenate, fields))


@dataclass(frozen=True)
class Strings:
    """An Arrow string array seen from NumPy. Positions in it are byte offsets into `data`."""

    data: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_arrow(cls, array: pa.Array | pa.ChunkedArray) -> "Strings":
        """Nulls become empty strings."""
        array = pc.fill_null(array.cast(pa.large_string()), "")
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
        if not len(array):
            return cls(np.zeros(0, np.uint8), np.zeros(1, np.int64))
        _, offsets, data = array.buffers()
        offsets = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
        data = np.frombuffer(data or b"", np.uint8)
        return cls(data[offsets[0] : offsets[-1]], offsets - offsets[0])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def starts(self) -> np.ndarray:
        return self.offsets[:-1]

    @property
    def ends(self) -> np.ndarray:
        return self.offsets[1:]

    @cached_property
    def character_starts(self) -> np.ndarray:
        """The position of each character, and then of the end."""
        return np.append(np.flatnonzero((self.data & 0xC0) != 0x80), len(self.data))

    @cached_property
    def code_points(self) -> np.ndarray:
        return np.frombuffer(self.data.tobytes().decode().encode("utf-32-le"), np.uint32)

    def to_arrow(self) -> pa.Array:
        buffers = pa.py_buffer(self.offsets), pa.py_buffer(self.data)
        return pa.LargeStringArray.from_buffers(len(self), *buffers)

    def row_of(self, positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.offsets, positions, "right") - 1

    def text(self, start: int, end: int) -> str:
        return self.data[start:end].tobytes().decode(errors="ignore")

    def between(self, starts: np.ndarray, ends: np.ndarray) -> pa.Array:
        """Substrings that are in order and do not overlap."""
        bounds = np.append(np.stack([starts, ends], axis=1).ravel(), len(self.data))
        return Strings(self.data, bounds).to_arrow().take(np.arange(0, 2 * len(starts), 2))

    def gather(self, starts: np.ndarray, ends: np.ndarray) -> "Strings":
        """Any substrings, at a higher cost than `between`."""
        return Strings(self.data[ranges(starts, ends - starts)], offsets_of(ends - starts))

    def has_at(self, positions: np.ndarray, literal: bytes, ends: np.ndarray) -> np.ndarray:
        """Whether the literal stands at each position, and finishes by the matching end."""
        matches = np.flatnonzero((positions >= 0) & (positions + len(literal) <= ends))
        for step, byte in enumerate(literal):
            matches = matches[self.data[positions[matches] + step] == byte]
        return np.bincount(matches, minlength=len(positions)).astype(bool)

    def find(self, literal: bytes) -> np.ndarray:
        positions = np.flatnonzero(self.data == literal[0])
        return positions[self.has_at(positions, literal, self.ends[self.row_of(positions)])]

    def trimmed(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each string's start and end without white space. A blank one has start >= end."""
        starts, ends = self.starts.copy(), self.ends.copy()
        rows = np.flatnonzero(ends > starts)
        edges = self.data[starts[rows]], self.data[ends[rows] - 1]
        rows = rows[(np.minimum(*edges) <= 0x20) | (np.maximum(*edges) >= 0x80)]
        doubtful = self.to_arrow().take(rows)
        starts[rows] = self.ends[rows] - _sizes(pc.utf8_ltrim_whitespace(doubtful))
        ends[rows] = self.starts[rows] + _sizes(pc.utf8_rtrim_whitespace(doubtful))
        return starts, ends

    def is_blank(self) -> np.ndarray:
        return np.greater_equal(*self.trimmed())

    def character_before(self, ends: np.ndarray) -> np.ndarray:
        """Return the code point that ends at each position."""
        codes = self.data[ends - 1].astype(np.int64)
        unfinished = np.flatnonzero(codes >= 0x80)
        codes[unfinished] &= 0x3F
        for size in 2, 3, 4:
            byte = self.data[ends[unfinished] - size].astype(np.int64)
            leads = byte >= 0xC0
            codes[unfinished] |= (byte & np.where(leads, 0x7F >> size, 0x3F)) << 6 * (size - 1)
            unfinished = unfinished[~leads]
        return codes

    def character_at(self, starts: np.ndarray) -> np.ndarray:
        """Return the code point that begins at each position."""
        return self.character_before(self.character_ends(starts))

    def character_ends(self, starts: np.ndarray) -> np.ndarray:
        return starts + 1 + np.searchsorted([0xC0, 0xE0, 0xF0], self.data[starts], "right")


def _sizes(strings: pa.Array) -> np.ndarray:
    return pc.binary_length(strings).to_numpy()


def join(*parts: pa.Array | str) -> Strings:
    """Concatenate the parts for each row. A `str` stands in every row."""
    arrays = (pa.scalar(part) if isinstance(part, str) else part for part in (*parts, ""))
    joined = pc.binary_join_element_wise(*(array.cast(pa.large_string()) for array in arrays))
    return Strings.from_arrow(joined)


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def as_bytes(ids: np.ndarray, offsets: np.ndarray) -> pa.Array:
    """View runs of int32 token ids as an array that Arrow can compare and sort."""
    buffers = [None, pa.py_buffer(4 * offsets.astype(np.int64)), pa.py_buffer(ids)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def any_between(where: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return a mask of the index ranges that hold a true entry of `where`."""
    indices = np.flatnonzero(where)
    return np.searchsorted(indices, ends) > np.searchsorted(indices, starts)


def classify(code_points: np.ndarray, test: Callable[[str], bool]) -> np.ndarray:
    """Apply a test to every character, by calling it once for each distinct one."""
    answers = np.zeros(int(code_points.max(initial=0)) + 1, bool)
    answers[code_points] = True
    present = np.flatnonzero(answers)
    answers[present] = [test(chr(code)) for code in present.tolist()]
    return answers[code_points]


def next_true(mask: np.ndarray) -> np.ndarray:
    """For each index up to len(mask), the first true index from there on, or len(mask)."""
    indices = np.where(np.append(mask, True), np.arange(len(mask) + 1), len(mask))
    return np.minimum.accumulate(indices[::-1])[::-1]


def past_previous_true(mask: np.ndarray) -> np.ndarray:
    """For each index up to len(mask), one past the last true index below it, or 0."""
    return np.maximum.accumulate(np.append(0, np.where(mask, np.arange(1, len(mask) + 1), 0)))
