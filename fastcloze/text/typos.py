"""Find the typos in stimuli that can be scored as they stand, but that are seldom meant."""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.ragged import Strings, matches
from fastcloze.text import spacing
from fastcloze.text.blanks import Spans, has_blank
from fastcloze.text.tokens import Encoder

_LIKE_A_BLANK = (
    r"__|＿|\s(_|\*+|-{3,}|\.{3,}|…)(\s\pL|[.,!?\"”]|$)|\b(MASK|BLANK|XXX+)\b|<extra_id_\d+>"
    r"|[\[<({]\|?\s*(?i:m|mask|blank|gap|target)\s*\|?[\]>)}]|[\[({]\s*(\.\.\.|…)?\s*[\])}]"
)
_LEAST_REPEATED_SHARE = 1 / 3
_FIRST_BYTE_OF_MARKS = 0xCC  # In UTF-8, no combining character begins with a lower one.
_MISSING_VALUES = ["NA", "<NA>", "NaN", "#N/A"]


def has_mistyped_blank(contexts: Strings, targets: Strings) -> np.ndarray:
    """Find the contexts with no blank that hold something like one, or that end in their target."""
    is_suspect = ~has_blank(contexts)
    coded = contexts.to_arrow().filter(is_suspect).dictionary_encode()  # Many rows share a context.
    is_like = pc.match_substring_regex(coded.dictionary, _LIKE_A_BLANK).take(coded.indices)
    last = pc.extract_regex(coded.dictionary, r"(?P<word>\pL+)[.!?]\s*$").field("word")
    words = pc.utf8_trim(targets.to_arrow().filter(is_suspect), " .!?")
    is_filled = pc.and_(pc.equal(last.take(coded.indices), words), pc.not_equal(words, ""))
    is_suspect[is_suspect] = pc.or_(is_like, is_filled.fill_null(False)).to_numpy(
        zero_copy_only=False
    )
    return is_suspect


def is_spaced_punctuation(texts: Strings, spans: Spans) -> np.ndarray:
    """Find the spans that hold closing punctuation after a space, or that begin with it so."""
    is_spaced = texts.has_at(spans.start - 1, b" ", spans.start)
    start = spans.start - (is_spaced & (spans.start > texts.starts[spans.row]))
    is_suspect = spans.end > spans.start
    words = texts.gather(start[is_suspect], spans.end[is_suspect]).to_arrow()
    closing = rf" ([{spacing.closing_marks()}”]+(\s|$)|['’](s|re|ve|ll|d|m)\b|n['’]t\b)"
    is_suspect[is_suspect] = matches(words, closing)
    return is_suspect


def has_odd_space(texts: Strings, spans: Spans, encoder: Encoder) -> np.ndarray:
    """Find the spans with odd white space in them or just before them, if it changes the tokens."""
    after = spacing.odd_spaces(texts)
    spaces, which = np.unique(texts.character_before(after), return_inverse=True)
    samples = ("  " if space == ord(" ") else chr(space) for space in spaces)
    matters = [encoder.tells_apart(f"a{sample}a", "a a") for sample in samples]
    after = after[np.array(matters, bool)[which]]
    first = np.maximum(spans.start, texts.starts[spans.row] + 1)
    return np.searchsorted(after, spans.end) > np.searchsorted(after, first)


def has_decomposed_accents(texts: Strings, encoder: Encoder) -> np.ndarray:
    """Find the texts that are shorter in Unicode's composed form, and have other tokens in it."""
    is_suspect = np.zeros(len(texts), bool)
    is_suspect[texts.row_of(np.flatnonzero(texts.data >= _FIRST_BYTE_OF_MARKS))] = True

    def is_decomposed(word: str) -> bool:
        composed = unicodedata.normalize("NFC", word)
        return len(composed) < len(word) and encoder.tells_apart(word, composed)

    is_suspect[is_suspect] = [
        not unicodedata.is_normalized("NFC", text) and any(map(is_decomposed, text.split()))
        for text in texts.to_arrow().filter(is_suspect).to_pylist()
    ]
    return is_suspect


def has_needless_space(texts: Strings, starts: np.ndarray, encoder: Encoder) -> np.ndarray:
    """Return a mask of the inserted spaces that are wrong, such as the one in `well- known`.

    Each space stands just before one of `starts`. It counts only if it changes the tokens.
    """
    is_needless = spacing.where_text_runs_on(texts, starts - 1, starts)
    if not encoder.keeps_spaces:  # Then it minds only between letters that it would have joined.
        lasts, firsts = (
            texts.character_before(starts[is_needless] - 1),
            texts.character_at(starts[is_needless]),
        )
        pairs = zip(map(chr, lasts), map(chr, firsts), strict=True)
        is_needless[is_needless] = [encoder.tells_apart(f"{a} {b}", a + b) for a, b in pairs]
    return is_needless


def missing_value_in(column: pa.ChunkedArray) -> str | None:
    """Return a cell that is how R, pandas or Excel writes a missing value, if there is one."""
    if pa.types.is_dictionary(column.type):
        column = column.unique().cast(column.type.value_type)
    elif pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        column = pc.list_flatten(column)
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return None
    column = pc.ascii_trim_whitespace(column)
    cells = column.filter(pc.is_in(column, pa.array(_MISSING_VALUES, column.type)))
    return cells[0].as_py() if len(cells) else None


def repeats_itself(cells: list[str]) -> bool:
    """Whether a text is read more than once: whole, or with some of its words skipped each time."""
    half = len(cells) // 2
    if len(set(cells)) > 1 and half > 1 and cells[:half] == cells[half:]:
        return True
    triples = list(zip(cells, cells[1:], cells[2:], strict=False))
    n_repeats = len(triples) - len(set(triples))
    # Ordinary prose repeats its triples too, but reaches this share only in a whole book.
    return len(set(cells)) > 1 and n_repeats >= max(_LEAST_REPEATED_SHARE * len(triples), 2)
