"""Write a forward pass whose matmuls run in int8. `quantized.py` has the formula."""

from functools import cached_property

import numpy as np

from fastcloze.models.builder import Builder, Value
from fastcloze.models.kernel_builder import KernelBuilder
from fastcloze.models.quantized import INT8_INPUT_PARTS, MAX_ACTIVATION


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
