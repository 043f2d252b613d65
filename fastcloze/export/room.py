"""Estimate from a causal model's config what it needs, before its weights are downloaded."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import psutil

from fastcloze.errors import FastclozeError
from fastcloze.export.accounting import WEIGHT_SUFFIXES
from fastcloze.export.checkpoint import Checkpoint
from fastcloze.models.architectures.causal import Causal
from fastcloze.models.precisions import EXACT, PRECISIONS
from fastcloze.runtime.backends import Setup

_GB = 1e9
_OTHER_BYTES = _GB  # Python, the tokenizer and a batch.
_TRACING_COPIES = 3  # PyTorch's, the traced graph's and ONNX Runtime's.


def require_room(
    checkpoint: Checkpoint,
    direct: Causal | None,
    folder: Path,
    stored: Sequence[str],
    run: Setup | None,
) -> None:
    """Stop if the weights that are to be `stored` in `folder`, or their `run`, cannot fit."""
    config = checkpoint.config
    hidden = _first(config, "hidden_size", "d_model", "n_embd", "n_embed")
    n_layers = _first(config, "num_hidden_layers", "num_layers", "n_layer")
    table = config["vocab_size"] * hidden
    n_weights = direct.n_weights() if direct else 12 * n_layers * hidden**2 + 2 * table
    memory = (
        4 * max(table, n_weights // max(n_layers, 1)) if direct else 4 * _TRACING_COPIES * n_weights
    )
    if run and run.device.gpu is None:  # The CPU has no fp16 products, and widens such weights.
        n_bytes = (
            run.precision.weight_bytes if not run.precision.is_for_gpus else EXACT.weight_bytes
        )
        memory = max(memory, n_bytes * n_weights)
    # A causal model's int8 file holds the fp32 matrices too. Tracing writes a scratch copy.
    sizes = [PRECISIONS[name].weight_bytes + 4 * PRECISIONS[name].is_calibrated for name in stored]
    needs = {folder: n_weights * (sum(sizes) + (0 if direct else 2 * EXACT.weight_bytes))}
    if not checkpoint.is_local:
        is_half = "16" in str(config.get("dtype") or config.get("torch_dtype"))
        present = (p for p in checkpoint.folder.iterdir() if p.suffix in WEIGHT_SUFFIXES)
        download = n_weights * (2 if is_half else 4) - sum(p.stat().st_size for p in present)
        needs[checkpoint.folder] = max(download, 0)

    by_disk: Counter[int] = Counter()
    for place, n_bytes in needs.items():
        by_disk[place.stat().st_dev] += n_bytes
    place = min(needs, key=lambda p: shutil.disk_usage(p).free - by_disk[p.stat().st_dev])
    disk, free = by_disk[place.stat().st_dev], shutil.disk_usage(place).free
    if memory + _OTHER_BYTES > (total := psutil.virtual_memory().total) or disk > free:
        raise FastclozeError(
            f"{checkpoint.name} has about {n_weights / _GB:.1f} billion weights, and needs about "
            f"{(memory + _OTHER_BYTES) / _GB:,.1f} GB of memory and {disk / _GB:,.1f} GB of disk. "
            f"This machine has {total / _GB:,.1f} GB of memory, and {free / _GB:,.1f} GB are free "
            f"in {place.parent}. A GPU run needs the least of both, and --precision int8 the least "
            "memory on a CPU. FASTCLOZE_CACHE and HF_HOME move the files to another disk."
        )


def _first(config: dict[str, int], *keys: str) -> int:
    return next(filter(None, map(config.get, keys)), 0)
