"""Read tensors from a checkpoint's files, a block of rows at a time, whatever their format."""

import zipfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import safe_open

_BLOCK_VALUES = 1 << 23


class TensorFiles:
    """A safetensors file is opened for each block, since its open pages count as memory in use."""

    def __init__(self) -> None:
        self._pickled = lru_cache(1)(_load_pickled)

    def listing(self, path: Path) -> dict[str, tuple[str, tuple[int, ...]]]:
        """Give each tensor's type, as the file's format names it, and its shape."""
        if path.suffix == ".bin":
            tensors = self._pickled(path).items()
            return {k: (str(t.dtype).removeprefix("torch."), tuple(t.shape)) for k, t in tensors}
        with safe_open(path, "numpy") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {key: (s.get_dtype(), tuple(s.get_shape())) for key, s in slices.items()}

    def blocks(self, path: Path, key: str, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        """Yield a tensor's rows in the type in which they are stored."""
        n_rows = max(_BLOCK_VALUES // max(int(np.prod(shape[1:])), 1), 1)
        for start in range(0, shape[0], n_rows):
            rows = slice(start, min(start + n_rows, shape[0]))
            if path.suffix == ".bin":
                yield _as_array(self._pickled(path)[key][rows])
                continue
            with safe_open(path, "numpy") as file:
                yield file.get_slice(key)[rows]


def _load_pickled(path: Path) -> dict[str, Any]:
    """`weights_only` keeps the file from running code. PyTorch's oldest form cannot be mapped."""
    import torch

    return dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))


def _as_array(tensor: Any) -> np.ndarray:
    import torch

    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return np.asarray(tensor.detach().numpy())
