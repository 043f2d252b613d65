"""A [SEP] or </s> inside a text, which may join a pair of texts."""

from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

from fastcloze.ragged import Strings
from fastcloze.text.blanks import CLOSERS
from fastcloze.text.edits import Edited, Spans
from fastcloze.text.status import Status


@dataclass(frozen=True)
class PairForm:
    """How a tokenizer joins two texts."""

    separator: bytes  # The tokens between them, as text: [SEP] for BERT, </s></s> for RoBERTa.
    last_id: int  # The last of those tokens.
    second_type: int

    @classmethod
    def of(cls, tokenizer: Tokenizer, known_id: int) -> "PairForm | None":
        word = tokenizer.id_to_token(known_id)
        pair = tokenizer.encode(word, word)
        first, second = (np.flatnonzero([i == n for i in pair.sequence_ids]) for n in (0, 1))
        if not (len(first) and len(second) and (between := pair.ids[first[-1] + 1 : second[0]])):
            return None
        separator = "".join(str(tokenizer.id_to_token(i)) for i in between).encode()
        return cls(separator, between[-1], pair.type_ids[second[0]])


def find_separators(texts: Strings) -> tuple[np.ndarray, np.ndarray]:
    """Return each separator's start and end, with its spaces. A doubled one counts once."""
    by_marker = [(texts.find(marker), len(marker)) for marker in CLOSERS]
    start = np.concatenate([at for at, _ in by_marker])
    end = np.concatenate([at + size for at, size in by_marker])
    if not len(start):
        return start, end
    start, end = np.sort(start), np.sort(end)
    row = texts.row_of(start)
    start = start - (texts.has_at(start - 1, b" ", start) & (start > texts.starts[row]))
    end = end + texts.has_at(end, b" ", texts.ends[row])
    is_apart = (start[1:] > end[:-1]) | (np.diff(row) > 0)
    return start[np.append(True, is_apart)], end[np.append(is_apart, True)]


def count_separators(texts: Strings) -> np.ndarray:
    return np.bincount(texts.row_of(find_separators(texts)[0]), minlength=len(texts))


def joined_as_pairs(texts: Strings, spans: Spans, separator: bytes) -> tuple[Strings, Spans]:
    """Put the model's own separator in place of each written one, and move the spans to match."""
    start, end = find_separators(texts)
    edited = Edited(texts).replacing(start, end, separator.decode())
    overlaps = np.searchsorted(start, spans.end) > np.searchsorted(end, spans.start, "right")
    return edited.texts, edited.forward(spans).flagged(overlaps, Status.UNKNOWN_TARGET)
