"""A bundle: the folder that holds all that a run needs of a model. See docs/formats.md."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer

from fastcloze.errors import FastclozeError
from fastcloze.export.accounting import weight_cautions
from fastcloze.export.calibration import int8_tensors
from fastcloze.export.checkpoint import Checkpoint
from fastcloze.export.probes import write_probes
from fastcloze.export.routes import direct_architecture, refuse_for_any_route
from fastcloze.export.start_token import Named, start_and_ends
from fastcloze.export.tokenizer import SpecialTokens, prove_tokenizer, switch_off_training
from fastcloze.export.tokenizer_checks import vocabulary_cautions
from fastcloze.files import atomic, checksum, sync, text_checksum
from fastcloze.models.architectures import ARCHITECTURES, traced
from fastcloze.models.architectures.base import EXTRAS, Architecture, Config, Sizes
from fastcloze.models.precisions import EXACT, PRECISIONS
from fastcloze.models.weights import (
    Weights,
    narrowed,
    reading_bundle,
    verify,
    weight_files,
    write_weights,
)
from fastcloze.options import Route

FORMAT_VERSION = 2
# From 1 on, an export proves its tokenizer. From 2 on, it also chooses a causal model's start token
# with care, and accounts for every weight.
CHECKS = 2
MANIFEST = "bundle.json"
TOKENIZER = "tokenizer.json"
PROBES = "self_check.npz"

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
    bundle = replace(bundle, cautions=vocabulary_cautions(tokenizer))
    if switch_off_training(tokenizer):
        return replace(bundle, fingerprint=text_checksum(bundle.fingerprint, "without dropout"))
    return bundle


def write_bundle(
    checkpoint: Checkpoint, folder: Path, precisions: Sequence[str], route: Route
) -> None:
    """Fill an empty folder. The manifest comes last, so an interrupted one is no bundle."""
    refuse_for_any_route(checkpoint)
    # Before the route, which may advise installing optimum for a model that could never run.
    proved = prove_tokenizer(checkpoint, checkpoint.config["vocab_size"])
    tokenizer, special = proved.tokenizer, proved.special
    direct = direct_architecture(checkpoint, route)
    for precision in precisions:
        require_route(checkpoint.name, precision, is_direct=direct is not None)
    tokenizer.save(str(folder / TOKENIZER), pretty=False)
    names = [TOKENIZER, PROBES]
    architecture: Architecture
    if direct:
        architecture, fp32 = direct, write_weights(folder, EXACT.name, direct.convert(checkpoint))
    else:
        from fastcloze.export.optimum_route import export_traced

        assert special.mask is not None  # Causal models have only the direct route.
        architecture, fp32 = export_traced(checkpoint, folder, tokenizer, special.mask)
        names.append(traced.GRAPH)
    write_probes(folder / PROBES, architecture, fp32, tokenizer, special)
    for precision in precisions:
        if precision != EXACT.name:
            derive_weights(architecture, fp32, tokenizer, special, folder, precision)
        names.append(weight_files(folder, precision)[1].name)
    if EXACT.name not in precisions:
        for path in weight_files(folder, EXACT.name):
            path.unlink()
    for name in names:
        sync(folder / name)

    # A tokenizer's file differs between versions of transformers, so its behaviour stands for it.
    vocabulary = sorted(tokenizer.get_vocab().items())
    sample = tokenizer.encode("Éa's B_1, 東京").ids
    settings = architecture.identity()
    corrected = [proved.correction] if proved.correction else []
    extras: Config = {"is_tokenizer_proved": True, "checks": CHECKS}  # Version 0.1 reads the first.
    extras |= direct.extras(checkpoint) if direct else {}
    if architecture.objective == "causal":
        settings, extras["former_marks"] = (*settings, *proved.former_marks), proved.former_marks
        corrected = []  # No release ran a causal model with an unproved tokenizer.
    bundle = Bundle(
        folder=folder,
        model=checkpoint.name,
        revision=checkpoint.revision,
        fingerprint=text_checksum(fp32.checksum, settings, vocabulary, sample, *corrected),
        model_type=checkpoint.config["model_type"] if direct else traced.MODEL_TYPE,
        config=architecture.config | {"_name_or_path": "", EXTRAS: extras},
        special=special,
        precisions=list(precisions),
        cautions=proved.cautions + weight_cautions(checkpoint),
        checksums={name: checksum(folder / name) for name in names},
    )
    # Version 2 differs only in its int8 weights, so earlier releases may open any other bundle.
    record: Config = {
        "format_version": max(PRECISIONS[name].edition for name in precisions)
    } | asdict(bundle)
    del record["folder"]
    if not special.ends:  # So that earlier versions can open a masked model's bundle.
        del record["special"]["ends"]
    record["checksum"] = text_checksum(json.dumps(record, sort_keys=True))
    with atomic(folder / MANIFEST) as temporary:
        temporary.write_text(json.dumps(record, indent=1))


def require_route(model: str, precision: str, *, is_direct: bool) -> None:
    if PRECISIONS[precision].is_calibrated and not is_direct:
        raise FastclozeError(
            f"{model} is exported through optimum, but {precision} needs the direct route, which "
            f"covers the model types {', '.join(ARCHITECTURES)}. Use --precision fp32."
        )


def derive_weights(
    architecture: Architecture,
    fp32: Weights,
    tokenizer: Tokenizer,
    special: SpecialTokens,
    folder: Path,
    precision: str,
) -> Weights:
    """Write a precision's weights, which its own converter makes from those in fp32."""
    wanted = PRECISIONS[precision]
    tensors = {
        "narrowed": narrowed(fp32, wanted),
        "int8_tensors": int8_tensors(architecture, fp32, tokenizer, special),
    }
    return write_weights(folder, precision, tensors[wanted.converter])
