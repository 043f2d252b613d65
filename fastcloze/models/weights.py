"""One file of raw tensors for each precision, which graphs refer to as ONNX external data."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import xxhash

from fastcloze.errors import FastclozeError
from fastcloze.files import atomic, checksum, system_cause
from fastcloze.models.precisions import PRECISIONS, Precision

NamedTensors = Iterable[tuple[str, np.ndarray]]

_ALIGNMENT_BYTES = 64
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
    def has_bytes(self) -> bool:
        return any(name.endswith(".bytes") for name in self.slots)

    @property
    def is_rotated(self) -> bool:
        """Whether these are int8 weights of the kind that bundles have from format version 2."""
        return any(name.endswith(".input_rotation") for name in self.slots)

    @property
    def keeps_first_token_exact(self) -> bool:
        """A causal model's int8 weights keep the fp32 matrices beside the bytes, to that end."""
        return {"0.value.bytes", "0.value.weight"} <= self.slots.keys()

    def read(self, name: str) -> np.ndarray:
        slot = self.slots[name]
        count = int(np.prod(slot.shape))
        return np.fromfile(self.path, slot.dtype, count, offset=slot.offset).reshape(slot.shape)


def weight_files(folder: Path, precision: str) -> tuple[Path, Path]:
    """The data and its index. The index is written last, so it vouches for the data."""
    return folder / f"weights.{precision}.bin", folder / f"weights.{precision}.json"


def write_weights(folder: Path, precision: str, tensors: NamedTensors) -> Weights:
    """Stream tensors to disk. Equal ones, such as a tied decoder, are stored once."""
    path, index = weight_files(folder, precision)
    slots: dict[str, Slot] = {}
    offsets: dict[bytes, int] = {}
    with atomic(path) as temporary, temporary.open("wb") as file:
        for name, tensor in tensors:
            data = tensor.ravel().data
            digest = xxhash.xxh3_128_digest(data)
            if digest not in offsets:
                file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
                offsets[digest] = file.tell()
                file.write(data)
            slots[name] = Slot(offsets[digest], tensor.dtype.name, list(tensor.shape))
    weights = Weights(path, precision, checksum(path), slots)
    record = {"checksum": weights.checksum, "slots": {n: asdict(s) for n, s in slots.items()}}
    with atomic(index) as temporary:
        temporary.write_text(json.dumps(record))
    return weights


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
            f"{path} is missing or damaged. Copy the bundle again, or make it anew with "
            "`fastcloze export MODEL --out DIR --overwrite`."
        ) from error
    except OSError as error:
        raise FastclozeError(
            f"Cannot read the bundle's file {path}: {system_cause(error)}. Check its permissions."
        ) from error


def narrowed(weights: Weights, precision: Precision) -> Iterator[tuple[str, np.ndarray]]:
    """fp32 weights in the float type of another precision."""
    for name in weights.slots:
        tensor = weights.read(name)
        if not name.startswith(_ALWAYS_FP32) and tensor.dtype == np.float32:
            if max(tensor.max(), -tensor.min()) > np.finfo(precision.float_type).max:
                raise PrecisionError(
                    f"The weight {name} overflows {precision.name}. Use --precision tf32 on a GPU, "
                    "or --precision fp32."
                )
            tensor = tensor.astype(precision.float_type)
        yield name, tensor
