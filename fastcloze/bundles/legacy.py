"""What differs in the bundles of version 0.1, and how they are corrected when they are opened."""

from dataclasses import replace

from tokenizers import Tokenizer

from fastcloze.bundles.bundle import TOKENIZER, Bundle
from fastcloze.bundles.special_tokens import Named, start_and_ends
from fastcloze.bundles.tokenizer import switch_off_training, vocabulary_warnings
from fastcloze.errors import log
from fastcloze.files import text_checksum
from fastcloze.models.architectures.base import EXTRAS, Config

StartAndEnds = tuple[list[int], list[int]]

# From 1 on, an export validates its tokenizer. From 2 on, it also checks a causal model's start
# token, and accounts for every weight.
_CHECKS_VERSION = 2
_VALIDATED_KEY = "is_tokenizer_proved"  # Version 0.1 reads and writes this in place of "checks".
_FORMER_KEY = "former_marks"


def is_current(bundle: Bundle) -> bool:
    """Return whether the bundle has passed all the checks of today's export."""
    return _checks_version(bundle) >= _CHECKS_VERSION


def _checks_version(bundle: Bundle) -> int:
    extras = bundle.config.get(EXTRAS, {})
    return int(extras.get("checks", extras.get(_VALIDATED_KEY, 0)))


def version_extras(former: StartAndEnds | None) -> Config:
    """Give what a new bundle stores, so that it can be told from an old one and compared with
    it."""
    extras: Config = {_VALIDATED_KEY: True, "checks": _CHECKS_VERSION}
    return extras | {_FORMER_KEY: former} if former else extras


def choose_start_and_ends(by_tokenizer: Named, by_config: Named) -> StartAndEnds:
    """Choose a causal model's start and ends as version 0.1 did, rightly or not.

    They stay in its fingerprint, so that a run is refused only if their correction changes it.
    """
    ends = [*by_tokenizer.ends, *by_config.ends]
    return [*by_tokenizer.starts, *by_config.starts, *ends][:1], sorted(set(ends))


def former_start_and_ends(bundle: Bundle) -> StartAndEnds:
    """Give the start and the ends with which version 0.1 ran this causal model."""
    start, ends = bundle.config[EXTRAS][_FORMER_KEY]
    return start, ends


def corrected(bundle: Bundle) -> Bundle:
    """Mend and report in an old bundle what can be seen without the checkpoint."""
    tokenizer, special = Tokenizer.from_file(str(bundle.folder / TOKENIZER)), bundle.special
    if special.mask is None:
        before, ends, warnings = start_and_ends(
            tokenizer, Named(special.before), Named((), special.ends)
        )
        extras = bundle.config[EXTRAS] | {_FORMER_KEY: [special.before, special.ends]}
        return replace(
            bundle,
            config=bundle.config | {EXTRAS: extras},
            special=replace(special, before=before, ends=ends),
            warnings=bundle.warnings + warnings,
        )
    if _checks_version(bundle):
        return bundle
    bundle = replace(bundle, warnings=vocabulary_warnings(tokenizer))
    if switch_off_training(tokenizer):
        return replace(bundle, fingerprint=text_checksum(bundle.fingerprint, "without dropout"))
    return bundle


def with_warning(cached: Bundle, reason: str) -> Bundle:
    """Give an old cache entry that cannot be exported again, and say why it cannot."""
    log.warning(
        f"Version 0.1 cached {cached.model} without checking its tokenizer and weights as fully, "
        f"which matters for a few checkpoints. It is used as it is, because {reason}."
    )
    return cached
