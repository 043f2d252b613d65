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

    def shapes(self, path: Path) -> dict[str, tuple[int, ...]]:
        if path.suffix == ".bin":
            return {key: tuple(tensor.shape) for key, tensor in self._pickled(path).items()}
        with safe_open(path, "numpy") as file:
            return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118

    def types(self, path: Path) -> dict[str, str]:
        """Name the type of each tensor, as the file's format does."""
        if path.suffix == ".bin":
            tensors = self._pickled(path).items()
            return {key: str(tensor.dtype).removeprefix("torch.") for key, tensor in tensors}
        with safe_open(path, "numpy") as file:
            return {key: file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118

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
