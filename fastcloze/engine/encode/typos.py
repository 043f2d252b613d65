"""Find the typos in stimuli that can be scored as they stand, but that are seldom meant."""

import numpy as np
import pyarrow.compute as pc

from fastcloze.engine.encode.blanks import Spans, find_blanks
from fastcloze.tables.ragged import Strings

_LIKE_A_BLANK = (
    r"__|＿|\s(_|\*+|-{3,}|\.{3,}|…)(\s\pL|[.,!?\"”]|$)|\b(MASK|BLANK|XXX+)\b|<extra_id_\d+>"
    r"|[\[<({]\|?\s*(?i:m|mask|blank|gap|target)\s*\|?[\]>)}]|[\[({]\s*(\.\.\.|…)?\s*[\])}]"
)
CLOSING = r"([,.;:!?)\]}”]+(\s|$)|['’](s|re|ve|ll|d|m)\b|n['’]t\b)"  # It follows a word directly.
# The start of a cell that follows the word before it directly. A straight quote could open as well.
ATTACHING = r"^([,;:!?)\]}”»…]|\.(\D|$)|’$|(?i:['’](s|re|ve|ll|d|m)|n['’]t)\b)"
_LEAST_REPEATED_SHARE = 1 / 3


def has_mistyped_blank(contexts: Strings, targets: Strings) -> np.ndarray:
    """Find the contexts with no blank that hold something like one, or that end in their target."""
    found = np.bincount(contexts.row_of(find_blanks(contexts)[0]), minlength=len(contexts)) == 0
    coded = contexts.to_arrow().filter(found).dictionary_encode()  # Many rows share a context.
    is_like = pc.match_substring_regex(coded.dictionary, _LIKE_A_BLANK).take(coded.indices)
    last = pc.extract_regex(coded.dictionary, r"(?P<word>\pL+)[.!?]\s*$").field("word")
    words = pc.utf8_trim(targets.to_arrow().filter(found), " .!?")
    is_filled = pc.and_(pc.equal(last.take(coded.indices), words), pc.not_equal(words, ""))
    found[found] = pc.or_(is_like, is_filled.fill_null(False)).to_numpy(zero_copy_only=False)
    return found


def is_spaced_punctuation(texts: Strings, spans: Spans) -> np.ndarray:
    """Find the spans that hold closing punctuation after a space, or that begin with it so."""
    is_spaced = texts.has_at(spans.start - 1, b" ", spans.start)
    start = spans.start - (is_spaced & (spans.start > texts.starts[spans.row]))
    found = spans.end > spans.start
    words = texts.gather(start[found], spans.end[found]).to_arrow()
    found[found] = pc.match_substring_regex(words, f" {CLOSING}").to_numpy(zero_copy_only=False)
    return found


def repeats_itself(cells: list[str]) -> bool:
    """Whether a text is read more than once: whole, or with some of its words skipped each time."""
    half = len(cells) // 2
    if len(set(cells)) > 1 and half > 1 and cells[:half] == cells[half:]:
        return True
    triples = list(zip(cells, cells[1:], cells[2:], strict=False))
    n_repeats = len(triples) - len(set(triples))
    # Ordinary prose repeats its triples too, but reaches this share only in a whole book.
    return len(set(cells)) > 1 and n_repeats >= max(_LEAST_REPEATED_SHARE * len(triples), 2)
