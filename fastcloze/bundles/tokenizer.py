"""Make a tokenizer deterministic, and check it against its own vocabulary."""

from tokenizers import Tokenizer

from fastcloze.bundles.text_warnings import REWRITES

_N_SAMPLED_TOKENS = 2000
_MOST_UNREACHABLE = 0.02  # Of a vocabulary's words. Real ones have a few that no text gives.


def switch_off_training(tokenizer: Tokenizer) -> bool:
    """Switch off padding, truncation and sampling, and return whether it was sampling."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    settings = [name for name in ("dropout", "alpha") if getattr(tokenizer.model, name, None)]
    for name in settings:
        setattr(tokenizer.model, name, None)
    return bool(settings)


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
