"""Read and write bundle.json, which describes a bundle and has the checksums of its files."""

import json
from dataclasses import asdict
from pathlib import Path

from fastcloze.bundles import legacy
from fastcloze.bundles.bundle import MANIFEST, Bundle
from fastcloze.bundles.special_tokens import SpecialTokens
from fastcloze.errors import FastclozeError
from fastcloze.files import atomic, text_checksum
from fastcloze.models.architectures import ARCHITECTURES, traced
from fastcloze.models.precisions import PRECISIONS
from fastcloze.models.weights import reading_bundle, verify

FORMAT_VERSION = 2
_WARNINGS_KEY = "cautions"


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
        special, warnings = SpecialTokens(**record.pop("special")), record.pop(_WARNINGS_KEY)
        bundle = Bundle(folder, special=special, warnings=warnings, **record)
    for name, expected in bundle.checksums.items():
        verify(folder / name, expected)
    return bundle if legacy.is_current(bundle) else legacy.corrected(bundle)


def write_manifest(bundle: Bundle) -> None:
    # Version 2 differs only in its int8 weights, so earlier releases may open any other bundle.
    version = max(PRECISIONS[name].weights_version for name in bundle.precisions)
    record = {"format_version": version, **asdict(bundle)}
    del record["folder"]
    record[_WARNINGS_KEY] = record.pop("warnings")
    if not bundle.special.ends:  # So that earlier versions can open a masked model's bundle.
        del record["special"]["ends"]
    record["checksum"] = text_checksum(json.dumps(record, sort_keys=True))
    with atomic(bundle.folder / MANIFEST) as temporary:
        temporary.write_text(json.dumps(record, indent=1))
