"""A bundle and its manifest. docs/architecture.md lists its files."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders

from fastcloze.errors import FastclozeError
from fastcloze.files import atomic, text_checksum
from fastcloze.models.architectures import ARCHITECTURES, in_pytorch, traced
from fastcloze.models.architectures.base import Architecture, Config, Sizes
from fastcloze.models.bundles.special_tokens import SpecialTokens
from fastcloze.models.bundles.warnings import BundleWarning
from fastcloze.models.weights import Weights, open_weights, reading_bundle, verify, weight_files

FORMAT_VERSION = 3
MANIFEST = "bundle.json"  # It describes the bundle, and has the checksums of its files.
TOKENIZER = "tokenizer.json"
PROBES = "self_check.npz"
HELD_OUT_SCORES = "held_out.npz"  # Only a bundle without fp32 weights may have it.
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
    warnings: list[BundleWarning]
    checksums: dict[str, str]

    @cached_property
    def architecture(self) -> Architecture:
        if self.model_type == traced.MODEL_TYPE:
            return traced.Traced(self.config, self.folder)
        if self.model_type == in_pytorch.MODEL_TYPE:
            return in_pytorch.InPytorch(self.config)
        return ARCHITECTURES[self.model_type](self.config)

    def weight_files(self, weights: Weights) -> list[Path]:
        if isinstance(self.architecture, in_pytorch.InPytorch):
            return self.architecture.files(weights.path.parent)
        return list(weight_files(weights.path.parent, weights.precision))

    def open_weights(self, folder: Path, precision: str) -> Weights:
        """Open the `weight_files`, or a copy of them in another folder."""
        if isinstance(self.architecture, in_pytorch.InPytorch):
            return self.architecture.open_weights(folder, precision)
        return open_weights(folder, precision)

    def vocabulary(self) -> Vocabulary:
        return self.load_tokenizer(), self.special, self.architecture.sizes

    def load_tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_file(str(self.folder / TOKENIZER))
        switch_off_training(tokenizer)
        supply_decoder(tokenizer)
        return tokenizer


def switch_off_training(tokenizer: Tokenizer) -> bool:
    """Switch off padding, truncation and sampling, and return whether it was sampling."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    settings = [name for name in ("dropout", "alpha") if getattr(tokenizer.model, name, None)]
    for name in settings:
        setattr(tokenizer.model, name, None)
    return bool(settings)


def supply_decoder(tokenizer: Tokenizer) -> None:
    """With no decoder, a token's text would be in the vocabulary's spelling, such as Ġthe."""
    steps = tokenizer.pre_tokenizer.__getstate__() if tokenizer.pre_tokenizer else b""
    for kind in decoders.ByteLevel, decoders.Metaspace:
        if tokenizer.decoder is None and f'"{kind.__name__}"'.encode() in steps:
            tokenizer.decoder = kind()


def is_bundle(folder: Path) -> bool:
    with reading_bundle(folder / MANIFEST):
        return (folder / MANIFEST).is_file()


def read_manifest(folder: Path) -> tuple[int, dict[str, Any]]:
    """Return a bundle's format version and its manifest, after checking all but the weights.

    A run checks only the weights of the precision that it uses.
    """
    with reading_bundle(folder / MANIFEST):
        record = json.loads((folder / MANIFEST).read_bytes())
        is_sound = record.pop("checksum") == text_checksum(json.dumps(record, sort_keys=True))
        is_known = record["model_type"] in {
            *ARCHITECTURES,
            traced.MODEL_TYPE,
            in_pytorch.MODEL_TYPE,
        }
        if (version := record.pop("format_version")) > FORMAT_VERSION or (
            is_sound and not is_known
        ):
            raise FastclozeError(f"{folder} was written by a newer fastcloze.", "Upgrade this one.")
        if not is_sound:
            raise ValueError("its checksum differs")
    for name, expected in record["checksums"].items():
        verify(folder / name, expected)
    return version, record | {"folder": folder, "special": SpecialTokens(**record["special"])}


def write_manifest(bundle: Bundle) -> None:
    record = {"format_version": FORMAT_VERSION, **asdict(bundle)}
    del record["folder"]
    record["checksum"] = text_checksum(json.dumps(record, sort_keys=True))
    with atomic(bundle.folder / MANIFEST) as temporary:
        temporary.write_text(json.dumps(record, indent=1))
