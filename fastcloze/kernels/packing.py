"""Pack a linear layer's weights into the one array of bytes that the operator takes."""

import ctypes

import numpy as np

from fastcloze import kernels

BLOCK_CHANNELS = 384  # In int16. A part has these, or 64, 96, 128 or 192.

_ALIGNMENT_BYTES = 64


class _Matrix(ctypes.Structure):
    """`Matrix` in linear.h."""

    _fields_ = [
        *((name, ctypes.c_int64) for name in ("bits", "n_inputs", "n_outputs")),
        *((name, ctypes.c_int64) for name in ("part_words", "rotation_size", "zero_point")),
        ("unused", ctypes.c_int64 * 2),
    ]


class _Unpacked(ctypes.Structure):
    """`Unpacked` in linear.h."""

    _fields_ = [
        ("weights", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("input_stride", "output_stride")),
        *((name, ctypes.c_void_p) for name in ("weight_mean", "weight_scales")),
        *((name, ctypes.c_void_p) for name in ("input_mean", "input_gain", "bias")),
    ]


def pack(
    weights: np.ndarray,
    *,
    bias: np.ndarray | float = 0,
    input_mean: np.ndarray | float = 0,
    input_gain: np.ndarray | float = 1,
    weight_mean: np.ndarray | float = 0,
    weight_scales: np.ndarray | float = 1,
    part_channels: int = BLOCK_CHANNELS,
    rotation_size: int = 1,
    zero_point: int = 128,
) -> np.ndarray:
    """Pack a matrix of [inputs, outputs], which may be a transposed view.

    fp32 weights are quantized to int16, and int8 weights stay as they are. linear.h has the
    meaning of each argument.
    """
    n_inputs, n_outputs = weights.shape
    bits = {"float32": 16, "int8": 8}[weights.dtype.name]
    header = _Matrix(bits, n_inputs, n_outputs, part_channels // 2, rotation_size, zero_point)
    size = kernels.library().fastcloze_matrix_bytes(ctypes.byref(header))
    memory = np.empty(size + _ALIGNMENT_BYTES, np.uint8)
    packed = memory[-memory.ctypes.data % _ALIGNMENT_BYTES :][:size]
    packed[: ctypes.sizeof(header)] = np.frombuffer(bytes(header), np.uint8)

    vectors = [
        np.full(n_inputs, weight_mean, np.float32),
        np.full(n_outputs, weight_scales, np.float32),
        np.full(n_inputs, input_mean, np.float32),
        np.full(n_inputs, input_gain, np.float32),
        np.full(n_outputs, bias, np.float32),
    ]
    strides = (stride // weights.itemsize for stride in weights.strides)
    source = _Unpacked(weights.ctypes.data, *strides, *(vector.ctypes.data for vector in vectors))
    kernels.library().fastcloze_pack(ctypes.c_void_p(packed.ctypes.data), ctypes.byref(source))
    return packed
