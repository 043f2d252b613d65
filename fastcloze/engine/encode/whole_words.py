"""Which of a model's tokens begin a word, which continue one, and what word some of them spell."""

import unicodedata
from functools import lru_cache

import numpy as np

from fastcloze.engine.encode.tokens import Encoder
from fastcloze.models.batch import NextTokenMasks

_APOSTROPHES = "'’"
# The first bytes of characters that are signs and never letters: quote marks, dashes and emoji.
_SIGN_BYTES = 0xC2, 0xE2, 0xEF, 0xF0


class WholeWords:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder, texts = encoder, encoder.token_texts
        is_masked = encoder.objective == "masked"
        if is_masked:  # A word is one token. BERT's has no space, and its other pieces have ##.
            space = b" " * encoder.keeps_spaces
            continues = [_is_word(text) for text in texts]
            begins = [text.startswith(space) and _is_word(text[len(space) :]) for text in texts]
        else:
            continues = list(map(_continues, texts))
            begins = [text == b" " or (text[:1] == b" " and _begins(text[1:])) for text in texts]
        # The tokens that end a word, and those that begin one.
        self.classes = np.stack([np.logical_not(continues), begins], axis=1).astype(np.float32)
        # After a target that begins a word, the candidates begin one too. Otherwise they continue.
        self.next_masks = NextTokenMasks(np.array([continues, begins]), np.array(begins, np.int64))
        # These count as continuing. Whether one does depends on the token that follows it.
        self.is_apostrophe = np.array(
            [text.decode(errors="replace") in {*_APOSTROPHES} for text in texts]
        )
        self.continuing = int(np.argmax(continues))  # One such token.
        self.word = lru_cache(1 << 17)(self._decoded if is_masked else self._in_own_spelling)

    def _decoded(self, ids: tuple[int, ...]) -> str | None:
        text = b"".join(self._encoder.token_texts[i] for i in ids).removeprefix(b" ")
        return text.decode() if _is_word(text) else None

    def _in_own_spelling(self, ids: tuple[int, ...]) -> str | None:
        """Give the tokens' word, if they are the ones that the tokenizer itself gives for it."""
        if (word := self._decoded(ids)) is None:
            return None
        before = "a " if self._encoder.begins_with_a_space[ids[0]] else "a\n"
        return (
            word
            if tuple(self._encoder.tokenizer.encode(before + word).ids[-len(ids) :]) == ids
            else None
        )


@lru_cache(1)
def whole_words(encoder: Encoder) -> WholeWords:
    return WholeWords(encoder)


def _is_letter(text: str) -> bool:
    return bool(text) and unicodedata.category(text[0])[0] in "LM"


def _is_word(text: bytes) -> bool:
    characters = text.decode(errors="replace")
    has_ends = _is_letter(characters) and _is_letter(characters[-1])
    return has_ends and all(_is_letter(c) or c in _APOSTROPHES for c in characters)


def _begins(text: bytes) -> bool:
    """Whether a token begins with a letter, or with some of the bytes of what may be one."""
    characters = text.decode(errors="replace")
    return _is_letter(characters) or (characters[:1] == "\ufffd" and text[0] not in _SIGN_BYTES)


def _continues(text: bytes) -> bool:
    characters = text.decode(errors="replace")
    is_joining = characters[:1] in {*_APOSTROPHES} and _is_letter(characters[1:] or "a")
    return _begins(text) or is_joining
