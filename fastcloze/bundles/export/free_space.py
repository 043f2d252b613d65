"""Estimate from a causal model's config what it needs, before its weights are downloaded."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fastcloze.bundles.export.accounting import WEIGHT_SUFFIXES
from fastcloze.bundles.export.checkpoint import Checkpoint
from fastcloze.errors import FastclozeError
from fastcloze.models.architectures.causal import CausalLM
from fastcloze.models.precisions import EXACT, PRECISIONS
from fastcloze.runtime.backends import Setup
from fastcloze.runtime.cgroups import total_memory

_GB = 1e9
_OTHER_BYTES = _GB  # Python, the tokenizer and a batch.
_TRACING_COPIES = 3  # PyTorch's, the traced graph's and ONNX Runtime's.


def require_free_space(
    checkpoint: Checkpoint,
    direct: CausalLM | None,
    folder: Path,
    stored: Sequence[str],
    run: Setup | None,
) -> None:
    """Stop if the weights that are to be `stored` in `folder`, or their `run`, cannot fit."""
    config = checkpoint.config
    if direct:
        n_weights, sizes = direct.n_weights(), direct.sizes
        memory = 4 * max(sizes.vocabulary * sizes.hidden, n_weights // sizes.n_layers)
    else:
        from fastcloze.bundles.export.optimum_route import count_weights

        n_weights = count_weights(checkpoint)
        memory = 4 * _TRACING_COPIES * n_weights
    if run and run.device.gpu is None:  # The CPU has no fp16 matmuls, and upcasts such weights.
        n_bytes = (
            run.precision.weight_bytes if not run.precision.is_for_gpus else EXACT.weight_bytes
        )
        memory = max(memory, n_bytes * n_weights)
    # A causal model's int8 file holds the fp32 matrices too. Tracing writes a scratch copy.
    widths = [PRECISIONS[name].weight_bytes + 4 * PRECISIONS[name].is_calibrated for name in stored]
    needs = {folder: n_weights * (sum(widths) + (0 if direct else 2 * EXACT.weight_bytes))}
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
    if memory + _OTHER_BYTES > (total := total_memory()) or disk > free:
        hint = "Tracing needs that on any device: export it on a larger machine."
        if direct:
            hint = "A GPU run needs the least of both, and int8 the least memory on a CPU."
        raise FastclozeError(
            f"{checkpoint.name} has about {n_weights / _GB:.1f} billion weights, and needs about "
            f"{(memory + _OTHER_BYTES) / _GB:,.1f} GB of memory and {disk / _GB:,.1f} GB of disk. "
            f"This machine or job has {total / _GB:,.1f} GB of memory, and {free / _GB:,.1f} GB "
            f"are free in {place.parent}. {hint} FASTCLOZE_CACHE and HF_HOME move the files to "
            "another disk."
        )
