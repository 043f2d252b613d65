"""Find the rows that could be scored as they stand, but whose number would not be the one meant."""

import re
from collections.abc import Container
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer

from fastcloze.ragged import Strings, matches
from fastcloze.text.edits import Spans

# What R, pandas and spreadsheets in any language write for no value, such as #NAME? or #WERT!.
_MISSING = r"^\s*(NA|N/A|<NA>|NaN|#N/[ABDV]|#NV|#[¡¿]?\p{Lu}[\p{Lu}/0_ ]+[!?]|Err:5\d\d)\s*$"
_LONGEST_MISSING = 32
_LIKE_A_BLANK = (
    r"(^|[\s\pP])_\s?_?($|[\s.,!?;:\"”'’])|\s__\pL{1,3}\b|＿|\b(MASK|BLANK|XXXX+)\b|<extra_id_\d+>"
    r"|[\[<{]\|?\s*(?i:m|mask|blank|gap|target)\s*\|?[\]>}]|\((?i:mask|blank|gap)\)"
)
# Running text has these too, so they count only at the end, or in a finished sentence.
_GAP = r"(^|\s)(\*+|XXX|-{3,}|\.{3,}|…|[\[({]\s*(\.\.\.|…)?\s*[\])}])"
_FINISHED = r"[.!?…][\"”']?\s*$"
# Running text may well hold tags, braces and brackets, so only the plainest markers count.
MARKER = r"<(EOS|BOS|UNK|eos|bos|unk|/?s)>|<\|\w+\|>|\[(CLS|SEP|UNK)\]|\{[A-Z]{2}\}"
_LEFT_OVER = re.compile(r"(##|▁)\w.*|\*+\w.*|.*\w\w\*+|<strong>.*")
_FIRST_BYTES = np.frombuffer("#*<▁Ġ".encode(), np.uint8)


def is_missing(cells: Strings) -> np.ndarray:
    """Return a mask of the cells that hold only NA, a spreadsheet's error or the like."""
    is_found = np.zeros(len(cells), bool)
    marks = np.flatnonzero((cells.data == ord("N")) | (cells.data == ord("#")))
    rows = cells.row_of(np.append(marks, cells.find(b"Err:")))
    rows = rows[cells.ends[rows] - cells.starts[rows] <= _LONGEST_MISSING]
    is_found[rows] = matches(cells.to_arrow().take(rows), _MISSING)
    return is_found


def has_mistyped_blank(contexts: Strings, targets: Strings, has_no_blank: np.ndarray) -> np.ndarray:
    """Return a mask of the contexts that hold something like a blank, or have their target in it.

    The target would be scored after all of that text.
    """
    rows = np.flatnonzero(has_no_blank)
    coded = contexts.to_arrow().take(rows).dictionary_encode()  # Many rows share a context.

    def has(pattern: str) -> np.ndarray:
        return matches(coded.dictionary, pattern)[coded.indices.to_numpy()]

    is_found = np.zeros(len(contexts), bool)
    is_found[rows] = has(rf"{_LIKE_A_BLANK}|{_GAP}\s?[.!?]\s*$|\s(\*+|XXX|-{{3,}}|\[\s*\])\s*$")
    rows = rows[has(_FINISHED)]
    pairs = (pc.utf8_trim_whitespace(each.to_arrow().take(rows)) for each in (contexts, targets))
    is_found[rows] |= np.fromiter(map(_is_filled, *map(pa.Array.to_pylist, pairs)), bool, len(rows))
    return is_found


def _is_filled(sentence: str, target: str) -> bool:
    """Whether the target's place is inside a sentence that is finished, and not after it."""
    word = target.strip(".!?")
    if not word[:1].isalpha():
        return False
    place = rf"(?<!\w){re.escape(word)}(?!\w)"
    if word in sentence and re.search(rf"{place}\s?{_FINISHED}", sentence):
        return True
    if not word[0].islower():
        return False
    if sentence.endswith(("...", "…")):  # A cloze task's way to write a blank.
        return True
    last = re.split(r"(?<=\w[.!?])\s", sentence)[-1]
    is_inside = word in last and last[:1].isupper() and re.search(place, last)
    return bool(is_inside or re.search(rf"{_GAP}\s", last))


def is_special(marker: str, tokenizer: Tokenizer) -> bool:
    return any(token.content == marker for token in tokenizer.get_added_tokens_decoder().values())


def has_unknown_marker(
    texts: Strings, tokenizer: Tokenizer, allowed: Container[bytes]
) -> np.ndarray:
    """Return a mask of the texts with a marker that the model would read letter by letter."""
    is_found, is_known = np.zeros(len(texts), bool), cache(partial(is_special, tokenizer=tokenizer))
    has_bracket = (texts.data == ord("<")) | (texts.data | 0x20 == ord("{"))  # Or "[".
    rows = np.unique(texts.row_of(np.flatnonzero(has_bracket)))
    rows = rows[matches(texts.to_arrow().take(rows), MARKER)]
    for row, text in zip(rows, texts.to_arrow().take(rows).to_pylist(), strict=True):
        markers = (match[0] for match in re.finditer(MARKER, text))
        is_found[row] = not all(m.encode() in allowed or is_known(m) for m in markers)
    return is_found


def is_no_word(texts: Strings, spans: Spans, tokenizer: Tokenizer) -> np.ndarray:
    """Return a mask of the spans in a vocabulary's spelling (##bird), or with a left-over mark."""
    is_found = spans.end > spans.start + 1
    first, last = texts.data[spans.start[is_found]], texts.data[spans.end[is_found] - 1]
    is_found[is_found] = np.isin(first, _FIRST_BYTES) | (last == ord("*"))
    for at in np.flatnonzero(is_found):
        word = texts.text(spans.start[at], spans.end[at])
        # Ġ is a space only to a byte-level vocabulary. It is also a letter of Maltese.
        is_a_piece = word[0] == "Ġ" and tokenizer.token_to_id(word) is not None
        is_found[at] = is_a_piece or bool(_LEFT_OVER.fullmatch(word))
    return is_found
