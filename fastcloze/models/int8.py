"""int8: quantize a matrix, choose how its activations are quantized, and write its matmul.

A matmul is computed as

    round((x - mean) * smoothing @ rotation / x_scale) @ int8_weights * scales * x_scale + offset

The mean and the smoothing factors even out the channels, as in SmoothQuant. The rotation spreads an
outlier channel over its neighbours, as in QuaRot. The weights take the opposite changes, so the
result stays the same. Each token has its own scale, so a row's score does not depend on its batch.
`Int8Builder` writes this formula. The int8 weights are stored as `.bytes`, and the smoothing
factors as `.input_gain`.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastcloze.models.builder import Builder, Value
from fastcloze.models.kernel_builder import INT8_INPUT_PARTS, KernelBuilder

MAX_ACTIVATION = 255  # Activations are quantized to the integers from 0 to this one.
_ZERO_POINT = 128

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
    smoothing = np.float32(1) if parameters.smoothing is None else parameters.smoothing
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


class Int8Builder(Builder):
    """It writes standard operators. A matrix with no `.bytes` among the weights stays in fp32."""

    rounds_inputs = True

    @cached_property
    def _activations(self) -> dict[tuple[Value | None, ...], tuple[Value, Value]]:
        """Each input's quantized values and scales, which the query, key and value share."""
        return {}

    def matmul(self, x: Value, name: str) -> tuple[Value, Value | None]:
        if not self.has(f"{name}.bytes"):
            return super().matmul(x, name)
        mean, smoothing, rotation, zero = (
            self.optional(f"{name}.{part}") for part in INT8_INPUT_PARTS
        )
        if (key := (x, mean, smoothing, zero)) not in self._activations:
            y = self._smoothed(x, mean, smoothing)
            if rotation:  # The int8 weights of version 0.1 have none.
                blocks = self.reshape(y, -1, self.weights.slots[rotation.name or ""].shape[0])
                y = self.op("Reshape", self.op("MatMul", blocks, rotation), self.op("Shape", y))
            self._activations[key] = self._quantize(y, f"{name}.input_zero")
        quantized, x_scales = self._activations[key]
        matrix, scales, offset = (
            self.optional(f"{name}.{part}") for part in ("bytes", "scales", "offset")
        )
        return self.fused("MatMulIntegerToFloat", quantized, matrix, x_scales, scales, zero), offset

    def decode(self, features: Value) -> Value:
        is_int8 = self.has("decoder.bytes")
        return self.linear(features, "decoder") if is_int8 else super().decode(features)

    def with_exact_first(self, x: Value, name: str, offsets: str) -> Value:
        if not self.weights.keeps_first_token_exact:
            return x
        exact = self.input(f"first.{name}", np.float32, ["first_tokens", f"{name}_width"])
        tokens = self.input(f"{offsets}_tokens", np.int64, [offsets])
        indices = self.input(offsets, np.int64, [offsets, f"{offsets}_axes"])
        return self.op("ScatterND", x, indices, self.op("Gather", exact, tokens))

    def _smoothed(self, x: Value, mean: Value | None, smoothing: Value | None) -> Value:
        """Compute (x - mean) * smoothing. Where x comes from a norm, that norm does it for free."""

        def changed(y: Value | None, mean: Value | None) -> Value | None:
            y = y if mean is None else self.op("Sub", y, mean)
            return y if smoothing is None else self.op("Mul", y, smoothing)

        norm = x.producer()
        if (mean or smoothing) and norm is not None and norm.op_type.endswith("Normalization"):
            given, scale, *shift = norm.inputs
            epsilon = norm.attributes.get_float("epsilon")
            if norm.op_type == "LayerNormalization" and shift:
                settings = changed(scale, None), changed(shift[0], mean)
                return self.op(norm.op_type, given, *settings, epsilon=epsilon)
            if norm.op_type == "RMSNormalization" and mean is None:
                return self.op(norm.op_type, given, changed(scale, None), epsilon=epsilon)
        return changed(x, mean) or x

    def _quantize(self, x: Value, zero: str) -> tuple[Value, Value]:
        """Quantize x, and give for each token the smallest scale at which no value is clipped."""
        last, n_below = self.constant([-1]), int(self.weights.read(zero)[0])

        def scale_for(extreme: str, limit: int) -> Value:
            return self.op("Div", self.op(extreme, x, last), self.constant(limit, np.float32))

        sides = scale_for("ReduceMax", MAX_ACTIVATION - n_below), scale_for("ReduceMin", -n_below)
        x_scales = self.op("Max", *sides, self.constant(1e-20, np.float32))
        flat = self.reshape(x_scales, -1)
        zeros = self.op("Expand", self.weight(zero), self.op("Shape", flat))
        quantized = self.op("QuantizeLinear", self.op("Flatten", x, axis=-1), flat, zeros, axis=0)
        return self.op("Reshape", quantized, self.op("Shape", x)), x_scales


class Int8KernelBuilder(KernelBuilder, Int8Builder):
    """The same forward pass, with each linear layer as one operator of our own."""
