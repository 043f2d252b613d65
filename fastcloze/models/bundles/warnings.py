"""What a bundle warns of: its weights, its head, its start token or its tokenizer."""

import re
from dataclasses import dataclass
from typing import Literal

from tokenizers import Tokenizer

from fastcloze.errors import Option
from fastcloze.models.architectures.base import Config

_WITHOUT_HEAD = re.compile(r"\w+(?<!Head)(?<!Heads)(?<!LM)Model")  # As Qwen3Model is.
_N_SAMPLED_TOKENS = 2000
_MOST_UNREACHABLE = 0.02  # Of a vocabulary's words. Real ones have a few that no text gives.


@dataclass(frozen=True)
class BundleWarning:
    kind: Literal["model", "guessed_start", "tokenizer"]
    text: str

    @property
    def concerns_every_run(self) -> bool:
        """A tokenizer's warning concerns only some texts, and is shown at the export alone."""
        return self.kind != "tokenizer"

    def __str__(self) -> str:
        if self.kind != "guessed_start":
            return self.text
        return (
            f'{self.text} If the model was trained with another, set "bos_token" in its '
            f"tokenizer_config.json. If with none, add {Option('bos', False)}."
        )


def head_warnings(model: str, config: Config) -> list[BundleWarning]:
    """Warn of a causal model saved without its head. Being tied, it lacks no weight."""
    classes = config.get("architectures") or []
    if not (classes and all(map(_WITHOUT_HEAD.fullmatch, classes))):
        return []
    text = (
        f"{model} was saved as a {classes[0]}, without a language-model head, so its token "
        "embeddings serve as one. If it was trained further in that form, as a sentence encoder "
        "is, its scores mean nothing. Use the pretrained model that it was made from."
    )
    return [BundleWarning("model", text)]


def vocabulary_warnings(tokenizer: Tokenizer) -> list[BundleWarning]:
    """A normalizer that changes the vocabulary's own words makes them unreachable."""
    if tokenizer.normalizer is None:
        return []
    words = [word for word in sampled_words(tokenizer) if word.isalpha()]
    changed = [word for word in words if word not in tokenizer.normalizer.normalize_str(word)]
    if len(changed) <= _MOST_UNREACHABLE * len(words):
        return []
    word = changed[len(changed) // 2]
    text = (
        f"The tokenizer rewrites {len(changed) / len(words):.0%} of its own vocabulary, such as "
        f"{word!r} to {tokenizer.normalizer.normalize_str(word).strip()!r}, so the model never "
        'sees those words. If it is cased, or keeps accents, set "do_lower_case" or '
        '"strip_accents" to false in its tokenizer files.'
    )
    return [BundleWarning("tokenizer", text)]


def sampled_words(tokenizer: Tokenizer) -> list[str]:
    """Return ordinary tokens as text, from all over the vocabulary."""
    added = tokenizer.get_added_tokens_decoder()
    ids = sorted(set(tokenizer.get_vocab().values()) - set(added))
    sampled = [[i] for i in ids[:: max(len(ids) // _N_SAMPLED_TOKENS, 1)]]
    words = (word.strip().removeprefix("##") for word in tokenizer.decode_batch(sampled))
    return [word for word in words if word and word.isprintable() and "\ufffd" not in word]
