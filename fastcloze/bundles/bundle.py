"""A bundle: the folder that holds all that a run needs of a model. See docs/architecture.md."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer

from fastcloze.bundles.special_tokens import SpecialTokens
from fastcloze.bundles.warnings import STEPS_KEY, Steps, is_about_some_texts
from fastcloze.errors import FastclozeError
from fastcloze.files import atomic, text_checksum
from fastcloze.models.architectures import ARCHITECTURES, traced
from fastcloze.models.architectures.base import EXTRAS, Architecture, Config, Sizes
from fastcloze.models.precisions import PRECISIONS
from fastcloze.models.weights import reading_bundle, verify

FORMAT_VERSION = 2
MANIFEST = "bundle.json"  # It describes the bundle, and has the checksums of its files.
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
    warnings: list[str]
    checksums: dict[str, str]

    @cached_property
    def architecture(self) -> Architecture:
        if self.model_type == traced.MODEL_TYPE:
            return traced.Traced(self.config, self.folder)
        return ARCHITECTURES[self.model_type](self.config)

    @property
    def configured_steps(self) -> Steps | None:
        """The steps by which tokenizer_config.json differs from the tokenizer.json that is used."""
        return self.config.get(EXTRAS, {}).get(STEPS_KEY)

    @property
    def text_warnings(self) -> list[str]:
        """The warnings that concern only some texts."""
        return [w for w in self.warnings if is_about_some_texts(w, self.configured_steps)]

    @property
    def model_warnings(self) -> list[str]:
        """The warnings that concern every run."""
        return [warning for warning in self.warnings if warning not in self.text_warnings]

    def vocabulary(self) -> Vocabulary:
        return self.load_tokenizer(), self.special, self.architecture.sizes

    def load_tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_file(str(self.folder / TOKENIZER))
        switch_off_training(tokenizer)
        return tokenizer


def switch_off_training(tokenizer: Tokenizer) -> bool:
    """Switch off padding, truncation and sampling, and return whether it was sampling."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    settings = [name for name in ("dropout", "alpha") if getattr(tokenizer.model, name, None)]
    for name in settings:
        setattr(tokenizer.model, name, None)
    return bool(settings)


def is_bundle(folder: Path) -> bool:
    with reading_bundle(folder / MANIFEST):
        return (folder / MANIFEST).is_file()


def read_bundle(folder: Path) -> Bundle:
    """Check all but the weights, of which a run checks only the precision that it uses."""
    with reading_bundle(folder / MANIFEST):
        record = json.loads((folder / MANIFEST).read_bytes())
        is_sound = record.pop("checksum") == text_checksum(json.dumps(record, sort_keys=True))
        is_known = record["model_type"] in {*ARCHITECTURES, traced.MODEL_TYPE}
        if record.pop("format_version") > FORMAT_VERSION or (is_sound and not is_known):
            raise FastclozeError(f"{folder} was written by a newer fastcloze. Upgrade this one.")
        if not is_sound:
            raise ValueError("its checksum differs")
        special, warnings = SpecialTokens(**record.pop("special")), record.pop("cautions")
        bundle = Bundle(folder, special=special, warnings=warnings, **record)
    for name, expected in bundle.checksums.items():
        verify(folder / name, expected)
    return bundle


def write_manifest(bundle: Bundle) -> None:
    # Version 2 differs only in its int8 weights, so earlier releases may open any other bundle.
    version = max(PRECISIONS[name].weights_version for name in bundle.precisions)
    record = {"format_version": version, **asdict(bundle)}
    del record["folder"]
    record["cautions"] = record.pop("warnings")
    if not bundle.special.ends:  # So that earlier versions can open a masked model's bundle.
        del record["special"]["ends"]
    record["checksum"] = text_checksum(json.dumps(record, sort_keys=True))
    with atomic(bundle.folder / MANIFEST) as temporary:
        temporary.write_text(json.dumps(record, indent=1))
