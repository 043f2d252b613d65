"""Quantize a matrix to int8, and choose how its activations are quantized while the model runs.

A matmul is computed as

    round((x - mean) * smoothing @ rotation / x_scale) @ int8_weights * scales * x_scale + offset

The mean and the smoothing factors even out the channels, as in SmoothQuant. The rotation spreads an
outlier channel over its neighbours, as in QuaRot. The weights take the opposite changes, so the
result stays the same. Each token has its own scale, so a row's score does not depend on its batch.
`Int8Builder` writes this formula, from the tensors that are named here. The int8 weights are
stored as `.bytes`, and the smoothing factors as `.input_gain`.
"""

import math
from dataclasses import dataclass

import numpy as np

MAX_ACTIVATION = 255  # Activations are quantized to the integers from 0 to this one.
_ZERO_POINT = 128
# The tensors that say how a matrix's input is quantized.
INT8_INPUT_PARTS = "input_mean", "input_gain", "input_rotation", "input_zero"

# Without VNNI, x86 adds the products of inputs 2k and 2k + 1 in 16 bits, and silently clips the
# sum. It always fits if their two weights add up to at most 128, because 255 * 128 < 2 ** 15.
# Rounding both of them up can add 1, so the limit before rounding is 127.
_MAX_WEIGHT = 127

_BLOCK_CHANNELS = 32  # Larger blocks take longer to rotate, and are no more accurate.
# A pass over a square matrix's input takes time, so it must lower the error by this share.
_LEAST_BENEFIT = 0.04


@dataclass(frozen=True)
class ActivationStatistics:
    """The mean and the variance of each channel of a matmul's input, on the calibration text."""

    mean: np.ndarray
    variance: np.ndarray


@dataclass(frozen=True)
class QuantizationParameters:
    """What is done to an input before it is quantized. Matrices that read one input share this."""

    mean: np.ndarray | None
    smoothing: np.ndarray | None
    rotation: np.ndarray

    def rotated(self, x: np.ndarray) -> np.ndarray:
        return (x.reshape(-1, len(self.rotation)) @ self.rotation).reshape(x.shape)


def choose_quantization(
    statistics: ActivationStatistics, matrices: list[np.ndarray]
) -> QuantizationParameters:
    """Centre the input and even out its channels, wherever that lowers the error enough.

    After a rotation, the error grows with the size of the input times the size of the weights.
    """
    row_energy = sum(np.einsum("ij,ij->i", matrix, matrix) for matrix in matrices) + 1e-20
    n_columns = sum(matrix.shape[1] for matrix in matrices)
    penalty, candidates = 1 + _LEAST_BENEFIT * len(statistics.mean) / n_columns, []
    for mean in None, statistics.mean:
        energy = statistics.variance + (np.square(statistics.mean) if mean is None else 0)
        # A channel that was quiet in the calibration text may be loud in another.
        best_smoothing = (row_energy / np.maximum(energy, np.median(energy) + 1e-20)) ** 0.25
        for smoothing in None, (best_smoothing / np.median(best_smoothing)).astype(np.float32):
            squared = 1 if smoothing is None else np.square(smoothing)
            error = math.sqrt((energy * squared).sum() * np.sum(row_energy / squared))
            n_passes = (mean is not None) + (smoothing is not None)
            candidates.append((error * penalty**n_passes, mean, smoothing))
    _, mean, smoothing = min(candidates, key=lambda candidate: candidate[0])
    return QuantizationParameters(
        mean, smoothing, _rotation(math.gcd(len(statistics.mean), _BLOCK_CHANNELS))
    )


def _rotation(size: int) -> np.ndarray:
    """Make a Hadamard matrix. Its rows get random signs, so that it also spreads a constant."""
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    signs = np.random.RandomState(0).choice([-1, 1], (size, 1))
    return (signs * matrix / math.sqrt(size)).astype(np.float32)


def quantize_matrix(
    weight: np.ndarray, parameters: QuantizationParameters, statistics: ActivationStatistics
) -> dict[str, np.ndarray]:
    """Make the tensors that stand in for a matrix, keyed by the last part of their names."""
    smoothing = (
        np.ones_like(statistics.mean) if parameters.smoothing is None else parameters.smoothing
    )
    columns = parameters.rotated(np.divide(weight.T, smoothing, order="C"))
    by_pair = np.abs(columns[:, :-1:2] + columns[:, 1::2]).max(axis=1, initial=0)
    scales = np.maximum(np.abs(columns).max(axis=1), by_pair) / _MAX_WEIGHT + np.float32(1e-30)
    quantized = np.rint(columns / scales[:, None])
    # The offset makes the matmul exact for the mean input.
    remaining_mean = parameters.rotated(statistics.mean * smoothing * (parameters.mean is None))
    optional = {"input_mean": parameters.mean, "input_gain": parameters.smoothing}
    return {name: tensor for name, tensor in optional.items() if tensor is not None} | {
        "bytes": quantized.astype(np.int8).T,
        "scales": scales,
        "offset": statistics.mean @ weight - quantized @ remaining_mean * scales,
        "input_rotation": parameters.rotation,
        "input_zero": np.array([_ZERO_POINT], np.uint8),
    }
