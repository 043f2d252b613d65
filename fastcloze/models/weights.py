"""One file of raw tensors for each precision, which graphs refer to as ONNX external data."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from fastcloze.errors import FastclozeError, Option
from fastcloze.files import atomic, checksum, system_cause
from fastcloze.models.precisions import EXACT, PRECISIONS

NamedTensors = Iterable[tuple[str, np.ndarray]]

_ALIGNMENT_BYTES = 64
_BLOCK_VALUES = 1 << 22
# Weights whose names begin so are fp32 in every precision. The decoder's bias is added in fp32.
_ALWAYS_FP32 = "fp32.", "decoder.bias"


class PrecisionError(FastclozeError):
    """The model's numbers cannot be trusted in this precision, or on this device."""


class DamagedError(FastclozeError):
    """A bundle's file is missing or differs from what was written."""


@dataclass(frozen=True)
class Slot:
    offset: int
    dtype: str
    shape: list[int]


@dataclass(frozen=True)
class Weights:
    path: Path
    precision: str
    checksum: str
    slots: dict[str, Slot]

    @property
    def float_type(self) -> np.dtype:
        return np.dtype(PRECISIONS[self.precision].float_type)

    @property
    def n_bytes(self) -> int:
        return self.path.stat().st_size

    @property
    def is_int8(self) -> bool:
        return any(name.endswith(".bytes") for name in self.slots)

    @property
    def keeps_first_token_exact(self) -> bool:
        """A causal model's int8 weights keep the fp32 matrices beside them, to that end."""
        return {"0.value.bytes", "0.value.weight"} <= self.slots.keys()

    def read(self, name: str) -> np.ndarray:
        slot = self.slots[name]
        count = int(np.prod(slot.shape))
        return np.fromfile(self.path, slot.dtype, count, offset=slot.offset).reshape(slot.shape)

    def map(self, name: str) -> np.ndarray:
        """Map a tensor from the file. Its pages are given back when the array is deleted."""
        slot = self.slots[name]
        return np.asarray(np.memmap(self.path, slot.dtype, "r", slot.offset, tuple(slot.shape)))

    def tensors(self) -> NamedTensors:
        return ((name, self.read(name)) for name in self.slots)


def weight_files(folder: Path, precision: str) -> tuple[Path, Path]:
    """The data and its index. The index is written last, so it vouches for the data."""
    return folder / f"weights.{precision}.bin", folder / f"weights.{precision}.json"


class _WeightsFile:
    """Lays tensors out in one precision. Without a file, it only finds their checksum."""

    def __init__(self, precision: str, file: BinaryIO | None) -> None:
        self.slots: dict[str, Slot] = {}
        self.hash = xxhash.xxh3_128()
        self._precision, self._file, self._size = PRECISIONS[precision], file, 0
        self._offsets: dict[tuple[bytes, bool], int] = {}

    def add(self, name: str, flat: np.ndarray, shape: list[int], digest: bytes) -> None:
        """Equal tensors, such as a tied decoder, are stored once."""
        dtype = flat.dtype
        if dtype == np.float32 and not name.startswith(_ALWAYS_FP32):
            dtype = np.dtype(self._precision.float_type)
        if (key := (digest, dtype == flat.dtype)) not in self._offsets:
            if dtype != flat.dtype and max(flat.max(), -flat.min()) > np.finfo(dtype).max:
                raise PrecisionError(
                    f"The weight {name} overflows {self._precision.name}.",
                    f"Use {Option('precision', 'tf32')} on a GPU, or "
                    f"{Option('precision', 'fp32')}.",
                )
            self._write(np.zeros(-self._size % _ALIGNMENT_BYTES, np.uint8))
            self._offsets[key] = self._size
            for start in range(0, len(flat), _BLOCK_VALUES):
                self._write(flat[start : start + _BLOCK_VALUES].astype(dtype, copy=False))
        self.slots[name] = Slot(self._offsets[key], dtype.name, shape)

    def _write(self, block: np.ndarray) -> None:
        self.hash.update(block.data)
        self._size += block.nbytes
        if self._file:
            self._file.write(block.data)


def write_weights(folder: Path, precision: str, tensors: NamedTensors) -> Weights:
    """Stream tensors to disk, with those in fp32 downcast to the precision's float type."""
    return write_with_exact_checksum(folder, precision, tensors, is_wanted=False)[0]


def write_with_exact_checksum(
    folder: Path, precision: str, tensors: NamedTensors, *, is_wanted: bool = True
) -> tuple[Weights, str]:
    """Also give the checksum that the tensors' file would have in fp32, without writing that."""
    path, index = weight_files(folder, precision)
    with atomic(path) as temporary, temporary.open("wb") as file:
        files = [_WeightsFile(precision, file)]
        if is_wanted:
            files.append(_WeightsFile(EXACT.name, None))
        for name, tensor in tensors:
            flat = tensor.ravel()
            digest = xxhash.xxh3_128_digest(flat.data)
            for each in files:
                each.add(name, flat, list(tensor.shape), digest)
            del tensor, flat  # Before the next is read: a table can take gigabytes.
    weights = Weights(path, precision, files[0].hash.hexdigest(), files[0].slots)
    slots = {name: asdict(slot) for name, slot in weights.slots.items()}
    with atomic(index) as temporary:
        temporary.write_text(json.dumps({"checksum": weights.checksum, "slots": slots}))
    return weights, files[-1].hash.hexdigest()


def open_weights(folder: Path, precision: str) -> Weights:
    path, index = weight_files(folder, precision)
    with reading_bundle(index):
        record = json.loads(index.read_bytes())
        slots = {name: Slot(**slot) for name, slot in record["slots"].items()}
        verify(path, record["checksum"])
    return Weights(path, precision, record["checksum"], slots)


def verify(path: Path, expected_checksum: str) -> None:
    with reading_bundle(path):
        if checksum(path) != expected_checksum:
            raise ValueError("its checksum differs")


@contextmanager
def reading_bundle(path: Path) -> Iterator[None]:
    """Turn a failure to read or to parse one of a bundle's files into a message."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(
            f"{path} is missing or damaged.",
            "Copy the bundle again, or make it anew with `fastcloze export MODEL --out DIR "
            "--overwrite`.",
        ) from error
    except OSError as error:
        raise FastclozeError(
            f"Cannot read the bundle's file {path}: {system_cause(error)}.",
            "Check its permissions.",
        ) from error
