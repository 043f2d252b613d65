"""The text of each token, however its vocabulary spells it: ` the` may be `Ġthe` or `▁the`."""

import re

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes a visible byte as itself, and the others as characters from 256 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = dict(enumerate(sorted(set(range(256)) - set(_VISIBLE)), 256))


def space_mark(tokenizer: Tokenizer) -> str | None:
    """Give what the tokenizer writes for a space. None if it drops spaces, as BERT's does."""
    text = tokenizer.normalizer.normalize_str("a b") if tokenizer.normalizer else "a b"
    if tokenizer.pre_tokenizer:
        text = "".join(word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text))
    found = re.search("a(.)b", text)
    return found[1] if found else None


def token_texts(tokenizer: Tokenizer, size: int) -> list[bytes]:
    """Give each token's UTF-8 bytes, which may be part of a character. A special one has none."""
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
