"""Which of a model's tokens begin a word, which continue one, and what word some of them spell."""

import codecs
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from fastcloze.models.batch import NextTokenMasks
from fastcloze.text.spacing import is_apostrophe, is_joiner, is_letter
from fastcloze.text.tokens import Encoder


class Ending(NamedTuple):
    """Whether the bytes after a word's letters end that word."""

    ends: float  # 1 or 0. While it is undecided, a guess between them.
    is_undecided: bool = False  # An apostrophe, a joiner, or part of a character.


_ENDS, _CONTINUES = Ending(1), Ending(0)


class WholeWords:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self.texts = encoder, encoder.token_texts
        is_masked = encoder.objective == "masked"
        endings = [_ENDS if is_masked else ending_of(text) for text in self.texts]
        if is_masked:  # A word is one token. BERT's has no space, and its other pieces have ##.
            space = b" " * encoder.keeps_spaces
            continues = [_is_word(text) for text in self.texts]
            begins = [t.startswith(space) and _is_word(t[len(space) :]) for t in self.texts]
        else:
            continues = [each != _ENDS for each in endings]
            begins = [t == b" " or (t[:1] == b" " and _may_be_a_word(t[1:])) for t in self.texts]
        self.ends = np.array([each.ends for each in endings], np.float32)
        self.classes = np.stack([self.ends, self.ends], axis=1)  # Only the first is read.
        # After a target that begins a word, the candidates begin one too. Otherwise they continue.
        self.next_masks = NextTokenMasks(np.array([continues, begins]), np.array(begins, np.int64))
        self.is_undecided = np.array([each.is_undecided for each in endings])
        # One token of each kind, to stand as such a target.
        self.beginning = int(np.argmax(begins))
        self.continuing = int(np.argmax(np.array(continues) & ~np.array(begins)))
        self.word = lru_cache(1 << 17)(self._decoded if is_masked else self._in_own_spelling)

    def may_become_a_word(self, ids: tuple[int, ...]) -> bool:
        return _may_be_a_word(self._joined(ids))

    def _joined(self, ids: tuple[int, ...]) -> bytes:
        return b"".join(self.texts[i] for i in ids).removeprefix(b" ")

    def _decoded(self, ids: tuple[int, ...]) -> str | None:
        return text.decode() if _is_word(text := self._joined(ids)) else None

    def _in_own_spelling(self, ids: tuple[int, ...]) -> str | None:
        """Return the word that the tokens spell, if the tokenizer splits it into just these."""
        if (word := self._decoded(ids)) is None:
            return None
        before = "a " if self._encoder.begins_with_a_space[ids[0]] else "a\n"
        retokenized = self._encoder.tokenizer.encode(before + word).ids[-len(ids) :]
        return word if tuple(retokenized) == ids else None


@lru_cache(1)
def whole_words(encoder: Encoder) -> WholeWords:
    return WholeWords(encoder)


@lru_cache(1 << 12)
def ending_of(text: bytes) -> Ending:
    """Return whether these bytes end the word before them, as `,` does and `'t` does not."""
    if text[:1] and 0x80 <= text[0] < 0xC0:  # It completes a character that is under way.
        return _CONTINUES
    characters, rest = _split(text)
    if _is_inner(characters[:1]):
        characters = characters[1:]
        if not characters and not rest:
            return Ending(1, is_undecided=True)
    if characters or not rest:
        return _CONTINUES if is_letter(characters[:1]) else _ENDS
    return _of_partial_character(rest)


@cache
def _of_partial_character(first_bytes: bytes) -> Ending:
    """Judge by the characters that begin so, with each value of the next byte."""
    n_bytes = 2 if first_bytes[0] < 0xE0 else 3 if first_bytes[0] < 0xF0 else 4
    completed = (first_bytes + bytes([byte]) for byte in range(0x80, 0xC0))
    characters = [each.ljust(n_bytes, b"\xa0").decode(errors="ignore") for each in completed]
    ends = 1 - sum(map(is_letter, characters)) / max(sum(map(bool, characters)), 1)
    is_open = 0 < ends < 1 or n_bytes - len(first_bytes) > 1 or any(map(_is_inner, characters))
    return Ending(ends, is_open)


def _split(text: bytes) -> tuple[str, bytes]:
    """Return the whole characters, and the bytes of a last one that is not complete."""
    characters, n_used = codecs.utf_8_decode(text, "replace", False)
    return characters, text[n_used:]


def _is_inner(character: str) -> bool:
    return is_apostrophe(character) or is_joiner(character)


def _is_word(text: bytes) -> bool:
    characters, rest = _split(text)
    return not rest and is_letter(characters[-1:]) and _may_be_a_word(text)


def _may_be_a_word(text: bytes) -> bool:
    """Whether a word could begin with these bytes."""
    characters, rest = _split(text)
    if rest and _of_partial_character(rest) == _ENDS:
        return False
    begins_well = not characters or is_letter(characters[0])
    return begins_well and all(is_letter(c) or _is_inner(c) for c in characters)
