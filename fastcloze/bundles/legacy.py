"""What differs in the bundles of earlier releases, and how they are corrected when opened."""

from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

from fastcloze.bundles.bundle import TOKENIZER, Bundle, read_bundle, switch_off_training
from fastcloze.bundles.special_tokens import Named, is_about_a_guess, start_and_ends
from fastcloze.bundles.warnings import head_warnings, vocabulary_warnings
from fastcloze.errors import log
from fastcloze.files import text_checksum
from fastcloze.models.architectures.base import EXTRAS, Config

StartAndEnds = tuple[list[int], list[int]]

# From 1 on, an export validates its tokenizer. From 2 on, it also checks a causal model's start
# token, and accounts for every weight. From 3 on, it takes no ordinary piece for the start token,
# and refuses a sentence encoder whose embeddings are tied.
_CHECKS_VERSION = 3
_VALIDATED_KEY = "is_tokenizer_proved"  # Version 0.1 reads and writes this in place of "checks".
_FORMER_KEY = "former_marks"


def is_current(bundle: Bundle) -> bool:
    """Return whether the bundle has passed all the checks of today's export."""
    return _checks_version(bundle) >= _CHECKS_VERSION


def _checks_version(bundle: Bundle) -> int:
    extras = bundle.config.get(EXTRAS, {})
    return int(extras.get("checks", extras.get(_VALIDATED_KEY, 0)))


def version_extras(former: StartAndEnds | None) -> Config:
    """Give what a new bundle stores, to tell it from an old one and to compare it with one."""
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


def open_bundle(folder: Path) -> Bundle:
    """Read a bundle. In an old one, mend and report what can be seen without the checkpoint."""
    if is_current(bundle := read_bundle(folder)):
        return bundle
    if _checks_version(bundle) == 2:
        return _corrected_from_2(bundle)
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
            warnings=bundle.warnings + warnings + head_warnings(bundle.model, bundle.config),
        )
    if _checks_version(bundle):
        return bundle
    bundle = replace(bundle, warnings=vocabulary_warnings(tokenizer))
    if switch_off_training(tokenizer):
        return replace(bundle, fingerprint=text_checksum(bundle.fingerprint, "without dropout"))
    return bundle


def _corrected_from_2(bundle: Bundle) -> Bundle:
    """Correct a bundle that the later checks may concern. Any other one counts as current."""
    is_causal = bundle.special.mask is None
    warnings = head_warnings(bundle.model, bundle.config) if is_causal else []
    if is_causal and not set(bundle.special.before) <= set(bundle.special.unscorable):
        bundle = _with_start_chosen_again(bundle)
    elif not warnings:
        extras = bundle.config[EXTRAS] | {"checks": _CHECKS_VERSION}
        return replace(bundle, config=bundle.config | {EXTRAS: extras})
    return replace(bundle, warnings=bundle.warnings + warnings)


def _with_start_chosen_again(bundle: Bundle) -> Bundle:
    """Replace a start that is no special token, and so may have been taken for its spelling."""
    # The bundle's config has its class's defaults too. The former start shows what was stated.
    stated = [i for i in former_start_and_ends(bundle)[0] if i == bundle.config.get("bos_token_id")]
    before, _, warnings = start_and_ends(
        bundle.load_tokenizer(), Named(), Named(stated, bundle.special.ends)
    )
    if before == bundle.special.before:
        return bundle
    kept = [warning for warning in bundle.warnings if not is_about_a_guess(warning)]
    return replace(bundle, special=replace(bundle.special, before=before), warnings=kept + warnings)


def with_warning(cached: Bundle, reason: str) -> Bundle:
    """Give an old cache entry that cannot be exported again, and say why it cannot."""
    log.warning(
        f"An earlier release cached {cached.model} without checking its tokenizer and weights as "
        f"fully, which matters for a few checkpoints. It is used as it is, because {reason}."
    )
    return cached
