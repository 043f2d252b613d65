"""Write a forward pass whose matrix products run in bytes. `quantized.py` has the formula."""

from functools import cached_property

import numpy as np

from fastcloze.models.builder import Builder, Value
from fastcloze.models.kernel_builder import KernelBuilder
from fastcloze.models.quantized import INT8_INPUT_PARTS, TOP_LEVEL


class Int8Builder(Builder):
    """It writes standard operators. A matrix with no `.bytes` among the weights stays in fp32."""

    rounds_inputs = True

    @cached_property
    def _rounded(self) -> dict[tuple[Value | None, ...], tuple[Value, Value]]:
        """Each input's levels and steps, which the query, the key and the value share."""
        return {}

    def matmul(self, x: Value, name: str) -> tuple[Value, Value | None]:
        if not self.has(f"{name}.bytes"):
            return super().matmul(x, name)
        mean, gain, rotation, zero = (self.optional(f"{name}.{part}") for part in INT8_INPUT_PARTS)
        if (key := (x, mean, gain, zero)) not in self._rounded:
            even = self._evened(x, mean, gain)
            if rotation:  # The int8 weights of version 0.1 have none.
                blocks = self.reshape(even, -1, self.weights.slots[rotation.name or ""].shape[0])
                even = self.op(
                    "Reshape", self.op("MatMul", blocks, rotation), self.op("Shape", even)
                )
            self._rounded[key] = self._round(even, f"{name}.input_zero")
        levels, steps = self._rounded[key]
        matrix, scales, offset = (
            self.optional(f"{name}.{part}") for part in ("bytes", "scales", "offset")
        )
        return self.fused("MatMulIntegerToFloat", levels, matrix, steps, scales, zero), offset

    def decode(self, features: Value) -> Value:
        is_rounded = self.has("decoder.bytes")
        return self.linear(features, "decoder") if is_rounded else super().decode(features)

    def with_exact_first(self, x: Value, name: str, places: str) -> Value:
        if not self.weights.keeps_first_token_exact:
            return x
        exact = self.input(f"first.{name}", np.float32, ["first_tokens", f"{name}_width"])
        tokens = self.input(f"{places}_tokens", np.int64, [places])
        indices = self.input(places, np.int64, [places, f"{places}_axes"])
        return self.op("ScatterND", x, indices, self.op("Gather", exact, tokens))

    def _evened(self, x: Value, mean: Value | None, gain: Value | None) -> Value:
        """Compute (x - mean) * gain. Where x comes from a norm, that norm does it for free."""

        def changed(y: Value | None, mean: Value | None) -> Value | None:
            y = y if mean is None else self.op("Sub", y, mean)
            return y if gain is None else self.op("Mul", y, gain)

        norm = x.producer()
        if (mean or gain) and norm is not None and norm.op_type.endswith("Normalization"):
            given, scale, *shift = norm.inputs
            epsilon = norm.attributes.get_float("epsilon")
            if norm.op_type == "LayerNormalization" and shift:
                settings = changed(scale, None), changed(shift[0], mean)
                return self.op(norm.op_type, given, *settings, epsilon=epsilon)
            if norm.op_type == "RMSNormalization" and mean is None:
                return self.op(norm.op_type, given, changed(scale, None), epsilon=epsilon)
        return changed(x, mean) or x

    def _round(self, x: Value, zero: str) -> tuple[Value, Value]:
        """Give x in bytes, and for each token the smallest step at which no value is clipped."""
        last, n_below = self.constant([-1]), int(self.weights.read(zero)[0])

        def step_for(extreme: str, n_levels: int) -> Value:
            return self.op("Div", self.op(extreme, x, last), self.constant(n_levels, np.float32))

        sides = step_for("ReduceMax", TOP_LEVEL - n_below), step_for("ReduceMin", -n_below)
        steps = self.op("Max", *sides, self.constant(1e-20, np.float32))
        flat = self.reshape(steps, -1)
        zeros = self.op("Expand", self.weight(zero), self.op("Shape", flat))
        levels = self.op("QuantizeLinear", self.op("Flatten", x, axis=-1), flat, zeros, axis=0)
        return self.op("Reshape", levels, self.op("Shape", x)), steps


class Int8KernelBuilder(KernelBuilder, Int8Builder):
    """The same forward pass, with each linear layer as one operator of our own."""
