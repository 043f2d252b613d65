"""Unicode classes of many characters at once."""

import unicodedata
from collections.abc import Callable

import numpy as np


def classify(code_points: np.ndarray, test: Callable[[str], bool]) -> np.ndarray:
    """Apply a test to every character, by calling it once for each distinct one."""
    answers = np.zeros(int(code_points.max(initial=0)) + 1, bool)
    answers[code_points] = True
    present = np.flatnonzero(answers)
    answers[present] = [test(chr(code)) for code in present.tolist()]
    return answers[code_points]


def code_point_before(data: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Decode the non-ASCII character that ends at each position of UTF-8 data."""
    code = data[positions - 1].astype(np.int32) & 0x3F
    unfinished = np.ones(len(positions), bool)
    for size in 2, 3, 4:
        byte = data[np.maximum(positions - size, 0)].astype(np.int32)
        leads = byte >= 0xC0
        code |= unfinished * (byte & np.where(leads, 0x7F >> size, 0x3F)) << 6 * (size - 1)
        unfinished &= ~leads
    return code


def is_solid(character: str) -> bool:
    """Whether no tokenizer drops the character or makes white space of it."""
    category = unicodedata.category(character)
    visible = category[0] in "LNP" or category == "Mc"
    return visible and " " not in unicodedata.normalize("NFKC", character)


def next_true(mask: np.ndarray) -> np.ndarray:
    """For each index up to len(mask), the first true index from there on, or len(mask)."""
    indices = np.where(np.append(mask, True), np.arange(len(mask) + 1), len(mask))
    return np.minimum.accumulate(indices[::-1])[::-1]


def past_previous_true(mask: np.ndarray) -> np.ndarray:
    """For each index up to len(mask), one past the last true index below it, or 0."""
    return np.maximum.accumulate(np.append(0, np.where(mask, np.arange(1, len(mask) + 1), 0)))
