"""Pack a model's stored matrices for our own kernels."""

import numpy as np

from fastcloze.kernels.packing import pack
from fastcloze.models.architectures.base import Architecture
from fastcloze.models.weights import Weights

_SAMPLED_TOKENS = 2048
_MOST_SMOOTHING = 64  # No channel is scaled by more than this, either way.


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
    matrix = weights.map(f"{name}.weight")
    if name == "decoder":
        mean, smoothing = _centre_and_smooth_decoder(architecture, weights, matrix)
        return pack(matrix.T, bias=part("bias", 0), weight_mean=mean, input_gain=smoothing)
    if name.endswith(".down"):  # A channel of the MLP is loud if the weights that make it are.
        makers = {f"{name.removesuffix('down')}{maker}.weight" for maker in ("up", "gate")}
        loudness = np.prod([_norms(weights.map(n)) for n in makers & weights.slots.keys()], axis=0)
        loudness = np.maximum(loudness, np.median(loudness))  # A pruned one still has its bias.
        return pack(matrix, bias=part("bias", 0), input_gain=_smoothing(loudness, matrix.T))
    return pack(matrix, bias=part("bias", 0))


def _centre_and_smooth_decoder(
    architecture: Architecture, weights: Weights, decoder: np.ndarray
) -> tuple[np.ndarray, np.ndarray | float]:
    """Give a row to take from the decoder, and the smoothing factors of its input.

    Taking a row from the decoder shifts all logits alike, which changes no probability.
    """
    tokens = decoder[: architecture.sizes.vocabulary]
    sample = tokens[:: max(len(tokens) // _SAMPLED_TOKENS, 1)]
    mean = np.zeros_like(sample[0]) if architecture.logit_cap else sample.mean(axis=0)
    if architecture.last_norm not in weights.slots:
        return mean, 1
    return mean, _smoothing(np.abs(weights.read(architecture.last_norm)), sample - mean)


def _smoothing(loudness: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Give factors that move half of each input channel's loudness into its weights.

    Beside a few very loud channels, the rest would be rounded coarsely. This is SmoothQuant, with
    an estimate in place of calibration. `weights` is [outputs, inputs].
    """
    smoothing = np.sqrt((_norms(weights) + 1e-12) / (loudness + 1e-12))
    return np.clip(smoothing / np.median(smoothing), 1 / _MOST_SMOOTHING, _MOST_SMOOTHING)


def _norms(matrix: np.ndarray) -> np.ndarray:
    """Give each column's Euclidean norm."""
    return np.sqrt(np.einsum("ij,ij->j", matrix, matrix))
