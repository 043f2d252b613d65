"""Open a bundle of any format version. One of version 1 or 2 is corrected as it is read."""

import re
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

from fastcloze.files import text_checksum
from fastcloze.models.architectures.base import EXTRAS
from fastcloze.models.bundles.bundle import TOKENIZER, Bundle, read_manifest, switch_off_training
from fastcloze.models.bundles.special_tokens import Named, put_first, start_and_ends
from fastcloze.models.bundles.warnings import BundleWarning, head_warnings, vocabulary_warnings

# Versions 1 and 2 store each warning as a plain sentence.
_OF_THE_TOKENIZER = re.compile(r"^The tokenizer rewrites|(is followed|single spaces)\.$")
_GUESSED_START = re.compile(r"The model's files name no special token .*? is taken\.")
_SEVERAL_STARTS = "only the first of those tokens is used"


def open_bundle(folder: Path) -> Bundle:
    version, record = read_manifest(folder)
    if version >= 3:
        return Bundle(warnings=[BundleWarning(**w) for w in record.pop("warnings")], **record)
    bundle = Bundle(warnings=list(map(_with_kind, record.pop("cautions"))), **record)
    # From 1 on, the export validated its tokenizer. From 2 on, it checked a causal model's start
    # token. From 3 on, it took no ordinary piece for that token, and noticed a missing head.
    extras = bundle.config.get(EXTRAS, {})
    checks = int(extras.get("checks", extras.get("is_tokenizer_proved", 0)))
    if bundle.special.mask is not None:
        return _with_frame(bundle if checks else _with_tokenizer_checked(bundle))
    if checks < 2:
        bundle = _with_start_checked(bundle)
    elif checks == 2 and not set(bundle.special.before) <= set(bundle.special.unscorable):
        bundle = _with_start_chosen_again(bundle)
    if any(_SEVERAL_STARTS in warning.text for warning in bundle.warnings):
        bundle = _with_every_start(bundle)
    headless = head_warnings(bundle.model, bundle.config) if checks < 3 else []
    return replace(bundle, warnings=bundle.warnings + headless)


def _with_kind(sentence: str) -> BundleWarning:
    if guess := _GUESSED_START.match(sentence):
        return BundleWarning("guessed_start", guess[0])
    return BundleWarning("tokenizer" if _OF_THE_TOKENIZER.search(sentence) else "model", sentence)


def _with_tokenizer_checked(bundle: Bundle) -> Bundle:
    """No export has shown this tokenizer's warnings, so every run does."""
    tokenizer = Tokenizer.from_file(str(bundle.folder / TOKENIZER))
    warnings = [replace(warning, kind="model") for warning in vocabulary_warnings(tokenizer)]
    bundle = replace(bundle, warnings=warnings)
    if switch_off_training(tokenizer):
        return replace(bundle, fingerprint=text_checksum(bundle.fingerprint, "without dropout"))
    return bundle


def _with_frame(bundle: Bundle) -> Bundle:
    """Supply the start and end tokens that a masked model's tokenizer has, but does not add."""
    if (special := bundle.special).before or special.after:
        return bundle
    tokenizer = bundle.load_tokenizer()
    for names in ("[CLS]", "[SEP]"), ("<s>", "</s>"):
        start, end = map(tokenizer.token_to_id, names)
        if start in special.unscorable and end in special.unscorable:
            return replace(bundle, special=replace(special, before=[start], after=[end]))
    return bundle


def _with_every_start(bundle: Bundle) -> Bundle:
    special = replace(bundle.special, before=put_first(bundle.load_tokenizer()))
    kept = [warning for warning in bundle.warnings if _SEVERAL_STARTS not in warning.text]
    return replace(bundle, special=special, warnings=kept)


def _with_start_checked(bundle: Bundle) -> Bundle:
    special = bundle.special
    before, ends, warnings = start_and_ends(
        bundle.load_tokenizer(), Named(special.before), Named((), special.ends)
    )
    special = replace(special, before=before, ends=ends)
    return replace(bundle, special=special, warnings=bundle.warnings + warnings)


def _with_start_chosen_again(bundle: Bundle) -> Bundle:
    """Replace a start that is no special token, and so may have been taken for its spelling."""
    # The bundle's config has its class's defaults too. The first start named shows what was stated.
    first_named = bundle.config[EXTRAS]["former_marks"][0]
    stated = [i for i in first_named if i == bundle.config.get("bos_token_id")]
    before, _, warnings = start_and_ends(
        bundle.load_tokenizer(), Named(), Named(stated, bundle.special.ends)
    )
    if before == bundle.special.before:
        return bundle
    kept = [warning for warning in bundle.warnings if warning.kind != "guessed_start"]
    return replace(bundle, special=replace(bundle.special, before=before), warnings=kept + warnings)
