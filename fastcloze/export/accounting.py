"""Warn where a checkpoint holds weights that its export did not use."""

import mmap
import re
from itertools import groupby
from pathlib import Path

from fastcloze.export.checkpoint import Checkpoint

# Buffers that old releases of transformers saved, and parts of a model that no score needs.
_HARMLESS = re.compile(
    r"(^|\.)(pooler|seq_relationship|sop_classifier|vision_tower|multi_modal_projector)\."
    r"|(attn|attention)\.(masked_bias|bias|causal_mask)$|(inv_freq|position_ids|token_type_ids)$"
)
WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt"}
_TRAINING_STATE = re.compile("optimizer|scheduler|rng_state|training_args|scaler|openvino")
_SEARCHED_BYTES = 1 << 36  # Each sample takes a search of the file, so a large file gets fewer.


def weight_warnings(checkpoint: Checkpoint) -> list[str]:
    """Call this after the export, which has then read every tensor that the graph needs."""
    warnings = []
    if unused := sorted(name for name in checkpoint.unused() if not _HARMLESS.search(name)):
        warnings.append(
            f"{checkpoint.name} has {len(unused):,} tensors that its config gives no place, such "
            f"as {' and '.join(dict.fromkeys([unused[0], unused[-1]]))}. They are not used. If the "
            "model needs them, its config.json is not its own, and the scores are wrong."
        )
    if others := _other_weights(checkpoint):
        warnings.append(
            f"{checkpoint.name} holds two sets of weights that differ. "
            f"{_listed(checkpoint.weight_files)} is used, as in transformers, and not "
            f"{_listed(others)}. Move the set that you do not mean out of the folder."
        )
    if adapter := next(checkpoint.folder.glob("*/adapter_config.json"), None):
        warnings.append(
            f"{checkpoint.name} has an adapter in its folder {adapter.parent.name}, which is not "
            "applied: these are the base model's scores. To score the adapter, merge it first."
        )
    return warnings


def _other_weights(checkpoint: Checkpoint) -> list[Path]:
    """List the other files of weights, unless they are only a copy in another format.

    Both safetensors and PyTorch store a tensor's bytes as they are, so a copy holds the same bytes.
    """
    others = [
        path
        for path in sorted(checkpoint.folder.iterdir())
        if path.suffix in WEIGHT_SUFFIXES and path.is_file() and path.stat().st_size
        if path not in checkpoint.weight_files and not _TRAINING_STATE.search(path.name)
    ]
    sets = groupby(others, lambda path: re.sub(r"\d", "", path.name))  # Shards differ in numbers.
    listed = (list(paths) for _, paths in sets)
    return [path for paths in listed if _differs(checkpoint, paths) for path in paths]


def _differs(checkpoint: Checkpoint, paths: list[Path]) -> bool:
    lacking = checkpoint.samples(_SEARCHED_BYTES // sum(p.stat().st_size for p in paths) + 8)
    for path in paths:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            lacking = [sample for sample in lacking if data.find(sample) < 0]
    return bool(lacking)


def _listed(paths: list[Path]) -> str:
    return paths[0].name + f" (with {len(paths) - 1} more)" * (len(paths) > 1)
