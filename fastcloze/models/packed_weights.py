"""Pack a model's stored matrices for our own kernels."""

import numpy as np

from fastcloze.kernels.packing import pack
from fastcloze.models.architectures.base import Architecture
from fastcloze.models.weights import Weights

_SAMPLED_TOKENS = 2048
_MOST_SMOOTHING = 64  # No channel is scaled by more than this, either way.
_SHARING_AN_INPUT = ["query", "key", "value"], ["up", "gate"]


def pack_matrix(architecture: Architecture, weights: Weights, name: str) -> np.ndarray:
    """Pack one linear layer. Its stored weights are mapped only while this runs."""

    def part(suffix: str, default: float) -> np.ndarray | float:
        return weights.read(key) if (key := f"{name}.{suffix}") in weights.slots else default

    if f"{name}.bytes" in weights.slots:
        # The stored rotation is a Hadamard matrix with a factor for each row, which its first
        # column shows. The int8 weights of version 0.1 have none.
        matrix = weights.map(f"{name}.bytes")
        factors = np.atleast_2d(part("input_rotation", 1))[:, 0]
        return pack(
            matrix,
            bias=part("bias", 0) + part("offset", 0),
            input_mean=part("input_mean", 0),
            input_gain=part("input_gain", 1) * np.resize(factors, len(matrix)),
            weight_scales=part("scales", 1),
            rotation_size=len(factors),
            zero_point=int(weights.read(f"{name}.input_zero")[0]),
        )
    matrix, bias = weights.map(f"{name}.weight"), part("bias", 0)
    loudness = _input_loudness(architecture, weights, name)
    if name == "decoder":
        # Taking a row from the decoder shifts all logits alike, which changes no probability.
        tokens = matrix[: architecture.sizes.vocabulary]
        sample = tokens[:: max(len(tokens) // _SAMPLED_TOKENS, 1)]
        mean = np.zeros_like(sample[0]) if architecture.logit_cap else sample.mean(axis=0)
        smoothing = _smoothing(loudness, [sample - mean])
        return pack(matrix.T, bias=bias, weight_mean=mean, input_gain=smoothing)
    smoothing = _smoothing(loudness, [reader.T for reader in _readers(weights, name)])
    part_channels = architecture.int16_part_channels
    return pack(matrix, bias=bias, input_gain=smoothing, part_channels=part_channels)


def _readers(weights: Weights, name: str) -> list[np.ndarray]:
    """Return a matrix and any others that read the same input, which is quantized once for all."""
    layer, dot, kind = name.rpartition(".")
    kinds = next((group for group in _SHARING_AN_INPUT if kind in group), [kind])
    keys = (f"{layer}{dot}{each}.weight" for each in kinds)
    return [weights.map(key) for key in keys if key in weights.slots]


def _input_loudness(architecture: Architecture, weights: Weights, name: str) -> np.ndarray | None:
    """Estimate the size of each of a matrix's input channels, from the weights that make it."""
    if name.endswith(".down"):
        makers = _readers(weights, f"{name.removesuffix('down')}up")
        loudness = np.prod(list(map(_norms, makers)), axis=0)
    elif (norm := architecture.norm_before(name)) in weights.slots:
        loudness = np.abs(weights.read(norm))
    else:
        return None
    return np.maximum(loudness, np.median(loudness))  # A pruned one still has its bias.


def _smoothing(loudness: np.ndarray | None, matrices: list[np.ndarray]) -> np.ndarray | float:
    """Give factors that move half of each input channel's loudness into its weights.

    Beside a few very loud channels, the rest would be rounded coarsely. This is SmoothQuant, with
    an estimate in place of calibration. Each of the matrices is [outputs, inputs].
    """
    if loudness is None:
        return 1
    strength = np.linalg.norm(list(map(_norms, matrices)), axis=0)
    smoothing = np.sqrt((strength + 1e-12) / (loudness + 1e-12))
    return np.clip(smoothing / np.median(smoothing), 1 / _MOST_SMOOTHING, _MOST_SMOOTHING)


def _norms(matrix: np.ndarray) -> np.ndarray:
    """Give each column's Euclidean norm."""
    return np.sqrt(np.einsum("ij,ij->j", matrix, matrix))
