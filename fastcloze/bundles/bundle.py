"""A bundle: the folder that holds all that a run needs of a model. See docs/formats.md."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer

from fastcloze.bundles.export.start_token import Named, start_and_ends
from fastcloze.bundles.export.tokenizer import SpecialTokens, switch_off_training
from fastcloze.bundles.export.tokenizer_checks import vocabulary_warnings
from fastcloze.errors import FastclozeError
from fastcloze.files import text_checksum
from fastcloze.models.architectures import ARCHITECTURES, traced
from fastcloze.models.architectures.base import EXTRAS, Architecture, Config, Sizes
from fastcloze.models.weights import (
    reading_bundle,
    verify,
)

FORMAT_VERSION = 2
# From 1 on, an export proves its tokenizer. From 2 on, it also chooses a causal model's start token
# with care, and accounts for every weight.
CHECKS = 2
MANIFEST = "bundle.json"
TOKENIZER = "tokenizer.json"
PROBES = "self_check.npz"
HELD_OUT_SCORES = "held_out.npz"  # Only a causal model's bundle without fp32 weights has it.
FILES = {MANIFEST, TOKENIZER, PROBES, HELD_OUT_SCORES, traced.GRAPH}  # Beside the weights.

Vocabulary = tuple[Tokenizer, SpecialTokens, Sizes]  # All that encoding needs of a model.


@dataclass(frozen=True)
class Bundle:
    folder: Path
    model: str
    revision: str | None
    fingerprint: str  # Of the fp32 weights, the sizes and the vocabulary: the model's identity.
    model_type: str
    config: Config
    special: SpecialTokens
    precisions: list[str]
    cautions: list[str]
    checksums: dict[str, str]

    @cached_property
    def architecture(self) -> Architecture:
        if self.model_type == traced.MODEL_TYPE:
            return traced.Traced(self.config, self.folder)
        return ARCHITECTURES[self.model_type](self.config)

    def vocabulary(self) -> Vocabulary:
        return self.load_tokenizer(), self.special, self.architecture.sizes

    def load_tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_file(str(self.folder / TOKENIZER))
        switch_off_training(tokenizer)
        return tokenizer

    @property
    def checks(self) -> int:
        """The edition of the export's checks that this bundle has passed. See `CHECKS`."""
        extras = self.config.get(EXTRAS, {})
        return int(extras.get("checks", extras.get("is_tokenizer_proved", 0)))

    @property
    def former_marks(self) -> list[list[int]]:
        """The start and the ends with which version 0.1 ran this causal model."""
        return list(self.config[EXTRAS]["former_marks"])


def is_bundle(folder: Path) -> bool:
    with reading_bundle(folder / MANIFEST):
        return (folder / MANIFEST).is_file()


def open_bundle(folder: Path) -> Bundle:
    """Check all but the weights, of which a run checks only the precision that it uses."""
    with reading_bundle(folder / MANIFEST):
        record = json.loads((folder / MANIFEST).read_bytes())
        is_sound = record.pop("checksum") == text_checksum(json.dumps(record, sort_keys=True))
        is_known = record["model_type"] in {*ARCHITECTURES, traced.MODEL_TYPE}
        if record.pop("format_version") > FORMAT_VERSION or (is_sound and not is_known):
            raise FastclozeError(f"{folder} was written by a newer fastcloze. Upgrade this one.")
        if not is_sound:
            raise ValueError("its checksum differs")
        bundle = Bundle(folder, **record | {"special": SpecialTokens(**record["special"])})
    for name, expected in bundle.checksums.items():
        verify(folder / name, expected)
    return bundle if bundle.checks >= CHECKS else _corrected(bundle)


def _corrected(bundle: Bundle) -> Bundle:
    """In an earlier release's bundle, mend and report what can be seen without the checkpoint."""
    tokenizer, special = Tokenizer.from_file(str(bundle.folder / TOKENIZER)), bundle.special
    if special.mask is None:
        before, ends, doubts = start_and_ends(
            tokenizer, Named(special.before), Named((), special.ends)
        )
        extras = bundle.config[EXTRAS] | {"former_marks": [special.before, special.ends]}
        return replace(
            bundle,
            config=bundle.config | {EXTRAS: extras},
            special=replace(special, before=before, ends=ends),
            cautions=bundle.cautions + doubts,
        )
    if bundle.checks:
        return bundle
    bundle = replace(bundle, cautions=vocabulary_warnings(tokenizer))
    if switch_off_training(tokenizer):
        return replace(bundle, fingerprint=text_checksum(bundle.fingerprint, "without dropout"))
    return bundle
