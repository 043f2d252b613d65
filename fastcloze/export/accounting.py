"""Account for the weights in a checkpoint that its export did not use."""

import mmap
import re
from itertools import groupby
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from fastcloze.errors import FastclozeError
from fastcloze.export.checkpoint import Checkpoint

# Buffers that old releases of transformers saved, and parts of a model that no score needs.
_HARMLESS = re.compile(
    r"(^|\.)(pooler|seq_relationship|sop_classifier|vision_tower|multi_modal_projector)\."
    r"|(attn|attention)\.(masked_bias|bias|causal_mask)$|(inv_freq|position_ids|token_type_ids)$"
)
WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt"}
# A trainer's state, and copies whose names say that they are in another layout or precision.
_NO_RIVAL = re.compile(
    r"optimizer|scheduler|rng_state|training_args|scaler|openvino|consolidated|\.(fp16|bf16|fp32)\b"
)
_SEARCHED_BYTES = 1 << 36  # Each sample takes a search of the file, so a large file gets fewer.


def refuse_unused_weights(checkpoint: Checkpoint) -> None:
    """Call this after the export, which has then read every tensor that the graph needs.

    A part that is wholly unused, such as a classifier's head, stands beside the model. An unused
    tensor in a part that is used belongs to a model other than the one that would run.
    """
    parts = set(map(_part_of, checkpoint.used()))
    inside = (name for name in checkpoint.unused() if _part_of(name) in parts)
    if unused := sorted(name for name in inside if not _HARMLESS.search(name)):
        raise FastclozeError(
            f"{checkpoint.name} has {len(unused):,} trained tensors that its config gives no "
            f"place, such as {' and '.join(dict.fromkeys([unused[0], unused[-1]]))}, so only a "
            "part of the model would run.",
            "Use the config.json that was saved with these weights. If that part is what you "
            "want, load it with transformers, and save it to a new folder with save_pretrained.",
        )
    if checkpoint.is_local and (others := _other_weights(checkpoint)):
        raise FastclozeError(
            f"{checkpoint.name} holds two sets of weights that differ: "
            f"{_listed(checkpoint.weight_files)}, and {_listed(others)}.",
            "Move the set that you do not mean out of the folder.",
        )


def _part_of(name: str) -> str:
    """Return such a name as `bert` or `lm_head`. BERT keeps all of its heads under `cls`."""
    return ".".join(name.split(".")[: 1 + name.startswith("cls.")])


def adapter_warnings(checkpoint: Checkpoint) -> list[str]:
    return [
        f"{checkpoint.name} has an adapter in its folder {adapter.parent.name}, which is not "
        "applied: these are the base model's scores. To score the adapter, merge it first."
        for adapter in sorted(checkpoint.folder.glob("*/adapter_config.json"))[:1]
    ]


def _other_weights(checkpoint: Checkpoint) -> list[Path]:
    """List the other files of weights, unless they are only a copy in another format.

    Both safetensors and PyTorch store a tensor's bytes as they are, so a copy holds the same bytes.
    """
    others = [
        path
        for path in sorted(checkpoint.folder.iterdir())
        if path.suffix in WEIGHT_SUFFIXES and path.is_file() and path.stat().st_size
        if path not in checkpoint.weight_files and not _NO_RIVAL.search(path.name)
    ]
    sets = groupby(others, lambda path: re.sub(r"\d", "", path.name))  # Shards differ in numbers.
    listed = (list(paths) for _, paths in sets)
    least_bytes = _n_bytes(checkpoint.weight_files) / 5  # A smaller file is no whole model.
    rivals = (paths for paths in listed if _n_bytes(paths) > least_bytes)
    return [path for paths in rivals if _differs(checkpoint, paths) for path in paths]


def _n_bytes(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _differs(checkpoint: Checkpoint, paths: list[Path]) -> bool:
    lacking = checkpoint.samples(_SEARCHED_BYTES // _n_bytes(paths) + 8)
    for path in paths:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            lacking = [sample for sample in lacking if not _holds(data, sample)]
    return bool(lacking)


def _holds(data: mmap.mmap, sample: np.ndarray) -> bool:
    """Whether the values stand in the file, as they are or in another precision."""
    kinds = dict.fromkeys([sample.dtype, np.dtype("f2"), np.dtype(bfloat16), np.dtype("f4")])
    return any(data.find(sample.astype("f4").astype(kind).tobytes()) >= 0 for kind in kinds)


def _listed(paths: list[Path]) -> str:
    return paths[0].name + f" (with {len(paths) - 1} more)" * (len(paths) > 1)
