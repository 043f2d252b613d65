"""Find the text that each token stands for, and guard against offsets that point at other text.

A vocabulary may spell ` the` as `Ġthe` or `▁the`. A BPE with no unknown token drops a character
that it lacks, and the offsets after it then slip. Normalizers that merge or split characters can
misplace them too.
"""

import json
import re

from tokenizers import Tokenizer, models
from tokenizers.pre_tokenizers import ByteLevel

# A byte-level vocabulary writes a visible byte as itself, and the others as characters from 256 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = dict(enumerate(sorted(set(range(256)) - set(_VISIBLE)), 256))
_DROPPED = "\U0010ffff dropped"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Spaces as tokenizers write them, with the line ends and tabs of a byte-level one.
_SPACES = re.compile(r"[\s▁]")
_SPACE_BYTES = re.compile("[ĠĊĉč]")
# What a byte-level tokenizer writes for the bytes that UTF-8 never holds.
_NO_UTF8 = {chr(byte) for byte in (0xC0, 0xC1, *range(0xF5, 0x100))}


def space_mark(tokenizer: Tokenizer) -> str | None:
    """Return what the tokenizer writes for a space. None if it drops spaces, as BERT's does."""
    text = tokenizer.normalizer.normalize_str("a b") if tokenizer.normalizer else "a b"
    if tokenizer.pre_tokenizer:
        text = "".join(word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text))
    between = re.search("a(.)b", text)
    return between[1] if between else None


def token_texts(tokenizer: Tokenizer, size: int) -> list[bytes]:
    """Return each token's UTF-8 bytes, which may be part of a character. A special one has none."""
    mark, added = space_mark(tokenizer), tokenizer.get_added_tokens_decoder()
    is_byte_level, texts = mark == "Ġ", [b""] * size
    for token, i in tokenizer.get_vocab().items():
        if i in added and added[i].special:
            continue
        if is_byte_level and i not in added:
            texts[i] = token.translate(_BYTE_OF).encode("latin-1", "replace")
        elif byte := _BYTE_TOKEN.fullmatch(token):
            texts[i] = bytes.fromhex(byte[1])
        else:  # An added token of a byte-level vocabulary stands as it is written.
            texts[i] = (token.replace(mark, " ") if mark and not is_byte_level else token).encode()
    return texts


class Alignment:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, model = tokenizer, tokenizer.model
        steps = tokenizer.pre_tokenizer.__getstate__() if tokenizer.pre_tokenizer else b""
        self._is_byte_level = b'"ByteLevel"' in steps
        self._prefix = getattr(model, "continuing_subword_prefix", None) or ""
        self._suffix = getattr(model, "end_of_word_suffix", None) or ""
        needed = set(ByteLevel.alphabet()) - _NO_UTF8
        has_every_byte = self._is_byte_level and None not in map(model.token_to_id, needed)
        # `marking` gives the same tokens, but `dropped_id` for each character that is dropped.
        self.marking, self.dropped_id = tokenizer, -1
        if isinstance(model, models.BPE) and not (model.unk_token or has_every_byte):
            self.marking, self.dropped_id = _marking_dropped_characters(tokenizer)

    def drops_any(self, text: str) -> bool:
        return self.dropped_id in self.marking.encode(text, add_special_tokens=False).ids

    def spells(self, ids: list[int], text: str) -> bool:
        """Whether the tokens are the normalized text, whatever white space either has."""
        tokenizer, suffix = self._tokenizer, self._suffix
        plain = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
        splitter = tokenizer.pre_tokenizer
        words = [word for word, _ in splitter.pre_tokenize_str(plain)] if splitter else [plain]
        tokens = [str(tokenizer.id_to_token(i)) for i in ids]
        pieces = [
            token.removeprefix(self._prefix).removesuffix(suffix) or token for token in tokens
        ]
        spelled = b"".join(
            bytes.fromhex(byte[1]) if (byte := _BYTE_TOKEN.fullmatch(token)) else token.encode()
            for token in pieces
        ).decode(errors="replace")
        if self._solid(spelled) == self._solid("".join(words)):
            return True
        # Added tokens are matched before the text is split, and stand as they are written.
        return self._solid(tokenizer.decode(ids)) in {self._solid(text), self._solid(plain)}

    def _solid(self, text: str) -> str:
        return _SPACES.sub("", _SPACE_BYTES.sub("", text) if self._is_byte_level else text)


def _marking_dropped_characters(tokenizer: Tokenizer) -> tuple[Tokenizer, int]:
    saved, vocabulary = json.loads(tokenizer.to_str()), tokenizer.get_vocab()
    dropped_id = max(vocabulary.values()) + 1
    # Added tokens join the model's own, or they would be numbered anew after this one.
    saved["model"] |= {"vocab": vocabulary | {_DROPPED: dropped_id}, "unk_token": _DROPPED}
    return Tokenizer.from_str(json.dumps(saved)), dropped_id
