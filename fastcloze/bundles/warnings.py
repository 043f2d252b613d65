"""What a bundle warns of: a missing head, or a tokenizer that does not suit its model.

A warning that concerns only some texts is shown at export, and afterwards only when such a text is
met. A bundle stores its warnings as plain sentences, so those are known by their wording.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from fastcloze.errors import log
from fastcloze.models.architectures.base import Config

Steps = dict[str, Any]  # A normalizer and a pre-tokenizer, as tokenizer.json has them.
_Test = Callable[[list[str]], bool]  # Whether a warning concerns any of these texts.

STEPS_KEY = "configured_tokenizer_steps"  # Among the extras of a bundle's config.
REWRITES = "The tokenizer rewrites"
TWO_SPACES = "Keep to single spaces."
FILES_DIFFER = "tokenizer.json is followed."
_WITHOUT_HEAD = re.compile(r"\w+(?<!Head)(?<!Heads)(?<!LM)Model")  # As Qwen3Model is.
_N_SAMPLED_TOKENS = 2000
_MOST_UNREACHABLE = 0.02  # Of a vocabulary's words. Real ones have a few that no text gives.


def is_about_some_texts(warning: str, steps: Steps | None) -> bool:
    """Return whether the texts that a warning concerns can be told from the others."""
    if warning.endswith(FILES_DIFFER):
        return steps is not None
    return warning.startswith(REWRITES) or warning.endswith(TWO_SPACES)


class TextWarnings:
    """Warnings that wait for a text which they concern."""

    def __init__(self, warnings: Sequence[str], tokenizer: Tokenizer, steps: Steps | None) -> None:
        self.waiting: dict[str, _Test] = {}
        for warning in warnings:
            if warning.startswith(REWRITES):
                self.waiting[warning] = partial(_is_rewritten, tokenizer)
            elif warning.endswith(TWO_SPACES):
                self.waiting[warning] = _has_two_spaces
            elif steps:
                self.waiting[warning] = partial(_differ, tokenizer, _with_steps(tokenizer, steps))

    def check(self, texts: list[str]) -> None:
        """Give each warning that concerns one of these texts, with that text, once."""
        for warning, concerns in list(self.waiting.items()):
            if texts and concerns(texts):
                example = next((text for text in texts if concerns([text])), texts[0])
                log.warning(f"{warning} This affects your text, such as {example[:60]!r}.")
                del self.waiting[warning]


def differing_steps(tokenizer: Tokenizer, other: Tokenizer, texts: list[str]) -> Steps | None:
    """Return the steps of `other`, if on these texts they are all that sets the two apart."""
    saved = json.loads(other.to_str())
    steps = {name: saved[name] for name in ("normalizer", "pre_tokenizer")}
    try:
        is_explained = not _differ(other, _with_steps(tokenizer, steps), texts)
    except Exception:  # A rebuilt WordPiece raises this if it lacks its unknown token.
        return None
    return steps if is_explained and _differ(tokenizer, other, texts) else None


def _with_steps(tokenizer: Tokenizer, steps: Steps) -> Tokenizer:
    """Return a tokenizer with other steps. It shares the vocabulary, and so is quick to make."""
    empty = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    other = Tokenizer.from_str(json.dumps(steps | {"model": empty}))
    other.model = tokenizer.model
    other.add_tokens([token for _, token in sorted(tokenizer.get_added_tokens_decoder().items())])
    return other


def _differ(first: Tokenizer, second: Tokenizer, texts: list[str]) -> bool:
    # Each "word" of a pre-tokenized text is tokenized on its own.
    ours, theirs = (
        tokenizer.encode(texts, is_pretokenized=True, add_special_tokens=False).ids
        for tokenizer in (first, second)
    )
    return ours != theirs


def _is_rewritten(tokenizer: Tokenizer, texts: list[str]) -> bool:
    words = (word for text in texts for word in text.split())
    return any(word not in tokenizer.normalizer.normalize_str(word) for word in words)


def _has_two_spaces(texts: list[str]) -> bool:
    return any("  " in text for text in texts)


def head_warnings(model: str, config: Config) -> list[str]:
    """Warn of a causal model saved without its head. Being tied, it lacks no weight."""
    classes = config.get("architectures") or []
    if not (classes and all(map(_WITHOUT_HEAD.fullmatch, classes))):
        return []
    return [
        f"{model} was saved as a {classes[0]}, without a language-model head, so its token "
        "embeddings serve as one. If it was trained further in that form, as a sentence encoder "
        "is, its scores mean nothing. Use the pretrained model that it was made from."
    ]


def vocabulary_warnings(tokenizer: Tokenizer) -> list[str]:
    """A normalizer that changes the vocabulary's own words makes them unreachable."""
    if tokenizer.normalizer is None:
        return []
    words = [word for word in sampled_words(tokenizer) if word.isalpha()]
    changed = [word for word in words if word not in tokenizer.normalizer.normalize_str(word)]
    if len(changed) <= _MOST_UNREACHABLE * len(words):
        return []
    word = changed[len(changed) // 2]
    return [
        f"{REWRITES} {len(changed) / len(words):.0%} of its own vocabulary, such as "
        f"{word!r} to {tokenizer.normalizer.normalize_str(word).strip()!r}, so the model never "
        'sees those words. If it is cased, or keeps accents, set "do_lower_case" or '
        '"strip_accents" to false in its tokenizer files.'
    ]


def sampled_words(tokenizer: Tokenizer) -> list[str]:
    """Ordinary tokens as text, from all over the vocabulary."""
    added = tokenizer.get_added_tokens_decoder()
    ids = sorted(set(tokenizer.get_vocab().values()) - set(added))
    sampled = [[i] for i in ids[:: max(len(ids) // _N_SAMPLED_TOKENS, 1)]]
    words = (word.strip().removeprefix("##") for word in tokenizer.decode_batch(sampled))
    return [word for word in words if word and word.isprintable() and "\ufffd" not in word]
