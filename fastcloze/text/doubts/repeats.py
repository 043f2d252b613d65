"""Find a text that stands in a table more than once, as when several people have read it."""

import re
from collections import Counter
from collections.abc import Iterator
from math import ceil, log

import numpy as np
import pyarrow as pa

_LEAST_REPEATED_SHARE = 1 / 3
_SHORT_TEXT = 100
_LEAST_SHARED = 0.7  # Of the words of two versions of a sentence.
_PART_OF_A_TEXT = re.compile(r"(?i)sent|line|clause|utt|region|speaker|turn")
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # The high bits of a product with it are a hash.


def column_of_readings(codes: np.ndarray, columns: pa.Table) -> str | None:
    """Name the column that parts a text into the fewest readings or versions of itself."""
    if len(codes) >= _SHORT_TEXT and not repeats_itself(codes):
        return None
    names = [name for name in columns.column_names if not _PART_OF_A_TEXT.search(name)]
    counts = {name: _n_readings(codes, columns[name]) for name in names}
    return min(filter(counts.get, counts), key=counts.__getitem__, default=None)


def suspected_repeats(
    codes: np.ndarray, text: np.ndarray, kept: np.ndarray
) -> Iterator[np.ndarray]:
    """Return the rows of each text in which many pairs of neighbouring words have come before."""
    word, owner = codes[kept].astype(np.uint64), text[kept]
    is_a_pair = owner[1:] == owner[:-1]
    mixed = (word[:-1] << 32 | word[1:]) * _MIXER
    keys = np.sort((owner[1:].astype(np.uint64) << 36 | mixed >> 28)[is_a_pair])
    repeated = (keys[1:][keys[1:] == keys[:-1]] >> 36).astype(np.int64)
    doubled = owner[1:][is_a_pair & (word[1:] == word[:-1])]
    n_repeats, sizes = (
        np.bincount(each, minlength=text[-1] + 1) for each in (np.append(repeated, doubled), owner)
    )
    suspects = np.flatnonzero((n_repeats > 0) & (6 * n_repeats >= sizes))
    return (kept[slice(*np.searchsorted(owner, [each, each + 1]))] for each in suspects)


def repeats_itself(codes: np.ndarray) -> bool:
    """Whether a text is read more than once: whole, word by word, or with some words skipped."""
    words, half = codes.tolist(), len(codes) // 2
    if (n_distinct := len(set(words))) < 2:
        return False
    n_doubled = int((codes[1:] == codes[:-1]).sum())
    if (half > 1 and words[:half] == words[half:]) or (n_doubled > 2 and n_doubled >= half):
        return True
    # A long text, or one in few symbols, repeats short runs by chance.
    size = 3 if len(words) < _SHORT_TEXT else ceil(3 * log(len(words)) / log(n_distinct))
    runs = list(zip(*(words[step:] for step in range(size)), strict=False))
    return len(runs) - len(set(runs)) >= max(_LEAST_REPEATED_SHARE * len(runs), 2)


def _n_readings(codes: np.ndarray, column: pa.ChunkedArray) -> int:
    """Count the readings into which a column parts a text. Return 0 if it does not."""
    if pa.types.is_nested(column.type):
        return 0
    groups: dict[object, list[int]] = {}
    for value, code in zip(column.to_pylist(), codes.tolist(), strict=True):
        groups.setdefault(value, []).append(code)
    if not 1 < len(groups) <= len(codes) // 2:
        return 0
    if any(repeats_itself(np.array(group)) for group in groups.values()):
        return 0
    longest, *others = sorted(groups.values(), key=len, reverse=True)
    n_shared = [(Counter(other) & Counter(longest)).total() for other in others]
    if repeats_itself(codes):
        return len(groups) if max(n_shared) > 1 else 0
    are_alike = all(
        n >= max(_LEAST_SHARED * len(o), 3) for n, o in zip(n_shared, others, strict=True)
    )
    return len(groups) if are_alike else 0
