"""Cut texts at spaces where the tokenizer gives the same tokens for the parts as for the whole."""

import json
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from fastcloze.tables.ragged import Strings, classify, code_point_before, is_solid

_SPACE = 0x20
# These rewrite a character, or a character with its accents, with no regard to other words.
_LOCAL_NORMALIZERS = {
    *("BertNormalizer", "Lowercase", "Precompiled", "StripAccents"),
    *("NFC", "NFD", "NFKC", "NFKD"),
}
# The patterns of Qwen2 and Llama 3. No alternative matches a space after another kind of
# character, and the one look-ahead follows white space, which never ends a pre-token but the last.
_SAFE_PATTERNS = {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")
}


def can_cut(tokenizer: Tokenizer) -> bool:
    """Whether no token, and no rule, of this tokenizer reaches across a cut."""
    for token in tokenizer.get_added_tokens_decoder().values():
        if token.rstrip or any(map(str.isspace, token.content.lstrip(" "))):
            return False
    splitters = _steps(tokenizer.pre_tokenizer, "pretokenizers")
    return (
        # After ByteLevel a space is another character, which a later step would not split at.
        all(step["type"] != "ByteLevel" for step in splitters[:-1])
        and all(map(_is_local, _steps(tokenizer.normalizer, "normalizers")))
        and any(map(_splits_at_spaces, splitters))
        and all(_splits_at_spaces(step) or _is_neutral(step) for step in splitters)
        and not getattr(tokenizer.model, "dropout", None)
    )


def cut(texts: Strings) -> Strings:
    """Pre-tokens over the same bytes: each begins a text, or at a space after a solid character."""
    data = texts.data
    is_cut = np.zeros(len(data) + 1, bool)
    before = data[:-1]
    np.logical_and(data[1:] == _SPACE, before - np.uint8(0x21) < 0x5E, out=is_cut[1:-1])
    if data.max(initial=0) >= 0x80:
        spaces = np.flatnonzero((data[1:] == _SPACE) & (before >= 0x80)) + 1
        is_cut[spaces] = classify(code_point_before(data, spaces), is_solid)
    is_cut[texts.offsets] = True
    return Strings(data, np.flatnonzero(is_cut))


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    step = json.loads(component.__getstate__())
    return list(step.get(key, [step]))


def _is_local(normalizer: dict[str, Any]) -> bool:
    if normalizer["type"] == "Replace":
        literal = normalizer["pattern"].get("String", " ")
        keeps_solid = normalizer["content"] and " " not in literal + normalizer["content"]
        return bool(keeps_solid) or normalizer["pattern"] == {"Regex": " {2,}"}
    return normalizer["type"] in _LOCAL_NORMALIZERS


def _splits_at_spaces(splitter: dict[str, Any]) -> bool:
    if splitter["type"] == "ByteLevel":
        return bool(splitter["use_regex"]) and not splitter["add_prefix_space"]
    if splitter["type"] == "Split":
        keeps_all = splitter["behavior"] == "Isolated" and not splitter["invert"]
        return keeps_all and splitter["pattern"].get("Regex") in _SAFE_PATTERNS
    if splitter["type"] == "Metaspace":
        return bool(splitter["split"]) and splitter["prepend_scheme"] == "always"
    return splitter["type"] in {"BertPreTokenizer", "WhitespaceSplit"}


def _is_neutral(splitter: dict[str, Any]) -> bool:
    """Whether it does the same to a pre-token as to that part of a text, though it ignores
    spaces."""
    if splitter["type"] == "ByteLevel":  # Without its pattern, it only spells out the bytes.
        return not splitter["add_prefix_space"]
    return bool(splitter["type"] == "Digits")
