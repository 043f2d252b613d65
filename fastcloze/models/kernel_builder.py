"""Write a forward pass whose matmuls and attention run in our own kernels.

A matrix that is stored in int8 runs in int8, and any other in int16. The packed matrices are
inputs of the graph, so that all of a model's sessions share one copy of them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastcloze import kernels
from fastcloze.models.builder import Attention, Builder, Value
from fastcloze.models.weights import Weights

PACKED = "packed."  # It begins the name of each such input.
# The tensors that say how an int8 matrix's input is quantized.
INT8_INPUT_PARTS = "input_mean", "input_gain", "input_rotation", "input_zero"
_FUSED_INPUTS = {"Mul": 3, "Add": 4}  # The places of the multiplier and the residual.


class KernelBuilder(Builder):
    """One operator quantizes, multiplies, adds the bias, and does the steps that follow."""

    def __init__(self, weights: Weights, n_exact_layers: int = 0) -> None:
        super().__init__(weights)
        self._exact_prefixes = tuple(f"{layer}." for layer in range(n_exact_layers))
        # Each input as it is quantized, which the query, the key and the value share.
        self._quantized: dict[tuple[Value | None, ...], Value] = {}

    def linear(self, x: Value, name: str) -> Value:
        return self.activated(x, name, None)

    def activated(self, x: Value, name: str, activation: str | None) -> Value:
        if name.startswith(self._exact_prefixes):
            return super().activated(x, name, activation) if activation else super().linear(x, name)
        matrix = self.input(f"{PACKED}{name}", np.uint8, [f"{name}_bytes"])
        number = self.constant([kernels.ACTIVATIONS.index(activation)])
        key = x, *(self.optional(f"{name}.{part}") for part in INT8_INPUT_PARTS)
        inputs = x, matrix, number, None, None, self._quantized.get(key)
        y, quantized = self.custom("Linear", 2, *inputs)
        self._quantized.setdefault(key, quantized)
        return y

    def decode(self, features: Value) -> Value:
        return self.linear(features, "decoder")

    def op(self, kind: str, *inputs: Value | None, **attributes: Any) -> Value:
        """Fuse a Mul or an Add into the linear layer that makes its second operand.

        That layer is written again. The first copy is pruned, since nothing else reads it.
        """
        node = inputs[1].producer() if kind in _FUSED_INPUTS and inputs[1] else None
        if node and node.op_type == "Linear" and not any(node.inputs[_FUSED_INPUTS[kind] : -1]):
            fused = list(node.inputs)
            fused[_FUSED_INPUTS[kind]] = inputs[0]
            return self.custom("Linear", 2, *fused)[0]
        return super().op(kind, *inputs, **attributes)

    def attention(self, query: Value, key: Value, value: Value, pattern: Attention) -> Value:
        """Attention of any kind and length, with no mask. kernels.h describes the arguments."""
        width = pattern.head_width
        trees = [
            self.input(name, np.int64, ["batch", "length"]) if pattern.is_causal else None
            for name in ("ends", "position_ids")
        ]
        counts = self.constant([width, pattern.window or 0])
        factors = self.constant([pattern.scale or width**-0.5, pattern.cap or 0], np.float32)
        return self.custom("Attention", 1, query, key, value, counts, factors, *trees)[0]

    def custom(self, kind: str, n_outputs: int, *inputs: Value | None) -> Sequence[Value]:
        self.graph.opset_imports[kernels.DOMAIN] = 1
        return self._tape.op_multi_out(kind, inputs, num_outputs=n_outputs, domain=kernels.DOMAIN)
