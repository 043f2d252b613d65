"""The vocabulary in which forward passes are written: functions from values to values."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcloze.lazy import ir
from fastcloze.models.weights import Weights

if TYPE_CHECKING:
    Value = ir.Value
else:
    Value = Any
_Branch = Callable[["Builder"], Value]

# From transformers' names for the activations to ours.
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
}
ACTIVATIONS |= dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh")

_CONTRIB = "com.microsoft"
_OPSETS = {"": 23, _CONTRIB: 1}
_IR_VERSION = 11
_HEADROOM = 64  # A power of two, so that dividing by it rounds nothing.


def _data_type(dtype: Any) -> "ir.DataType":
    return ir.DataType.from_numpy(np.dtype(dtype))


@dataclass(frozen=True)
class Attention:
    """One layer's attention: which tokens each token sees, and how their scores are scaled."""

    head_width: int
    in_standard_operators: Callable[[Value, Value, Value], Value]  # Of the query, key and value.
    scale: float | None = None  # By default 1 / sqrt(head_width).
    cap: float | None = None
    window: int | None = None  # Tokens this far apart, or farther, do not see each other.
    is_causal: bool = False  # The graph's `ends` and positions then describe its prefix trees.


class Builder:
    """In fp16 it writes the kernels that do several steps at once, which are fast on a GPU. In fp32
    it writes the steps apart, because the CPU runs them up to four times as fast that way."""

    rounds_inputs = False  # To int8, which turns the least difference into a far larger one.

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.float_type = weights.float_type
        self.is_half = self.float_type != np.float32
        self.graph = ir.Graph([], [], nodes=[], opset_imports=dict(_OPSETS), name="fastcloze")
        self._root = self._tape = ir.tape.Tape(self.graph)
        self.conditions: dict[str, bool] = {}  # Those of `branch` that are known beforehand.
        self.is_for_gpu = False
        self.fuses_sums = False  # Whether a causal layer's biases and sums go into its norms.
        self._taken: set[str] = set()
        self._depth = 0  # Of branches within branches.
        self._inputs: dict[str, Value] = {}
        self._stored: dict[str, Value] = {}

    def input(self, name: str, dtype: Any, shape: Sequence[int | str]) -> Value:
        """Declare an input of the graph. A name that is already declared gives the same value."""
        if name not in self._inputs:
            self._inputs[name] = ir.val(name, _data_type(dtype), shape)
            self.graph.inputs.append(self._inputs[name])
        return self._inputs[name]

    def declared(self, name: str) -> Value | None:
        return self._inputs.get(name)

    def serialize(self, outputs: Mapping[str, tuple[Value, Any]]) -> bytes:
        for name, (value, dtype) in outputs.items():
            value.name, value.dtype = name, _data_type(dtype)
            self.graph.outputs.append(value)
        model = ir.Model(self.graph, ir_version=_IR_VERSION, producer_name="fastcloze")
        self.graph.sort()
        import_module("onnx_ir.passes.common").RemoveUnusedNodesPass()(model)
        for unused in [value for value in self.graph.inputs if not value.uses()]:
            self.graph.inputs.remove(unused)
        return ir.to_proto(model).SerializeToString()

    def op(self, kind: str, *inputs: Value | None, **attributes: Any) -> Value:
        return self._tape.op(kind, inputs, attributes)

    def ops(self, kind: str, count: int, *inputs: Value, **attributes: Any) -> Sequence[Value]:
        return self._tape.op_multi_out(kind, inputs, attributes, num_outputs=count)

    def fused(self, kind: str, *inputs: Value | None, **attributes: Any) -> Value:
        return self._tape.op(kind, inputs, attributes, domain=_CONTRIB)

    def branch(self, condition: str, if_true: _Branch, if_false: _Branch) -> Value:
        """Choose by the input of that name, or write only one side if it is among `conditions`.

        Each side is written with a builder of its own, and may use any earlier value.
        """
        if condition in self.conditions:
            return if_true(self) if self.conditions[condition] else if_false(self)
        sides = {}
        for name, write in {"then_branch": if_true, "else_branch": if_false}.items():
            inner, sides[name] = copy(self), ir.Graph([], [], nodes=[], name=name)
            inner._tape = ir.tape.Tape(sides[name])
            inner._depth += 1
            sides[name].outputs.append(write(inner))
            for value in (value for node in sides[name] for value in node.outputs):
                value.name = f"{name}_{self._depth}_{len(self.graph)}_{value.name}"
        return self.op("If", self.input(condition, bool, []), **sides)

    def splice(self, path: Path, supply: Callable[[str], Value]) -> list[Value]:
        """Take in a stored graph, with a value supplied for each input, and return its outputs."""
        stored = ir.load(path).graph
        self.graph.opset_imports.update(stored.opset_imports)
        outputs, nodes = list(stored.outputs), list(stored)
        for value in stored.inputs:
            value.replace_all_uses_with(supply(value.name or ""))
        stored.outputs.clear()
        stored.remove(nodes)
        for name in list(stored.initializers):
            self.graph.register_initializer(stored.initializers.pop(name))
        self.graph.extend(nodes)
        return outputs

    def constant(self, value: Any, dtype: Any = np.int64) -> Value:
        name = f"constant_{len(self.graph.initializers)}"
        return self._root.initializer(ir.tensor(np.asarray(value, dtype), name=name))

    def weight(self, name: str) -> Value:
        slot = self.weights.slots[name]
        if (key := repr(slot)) not in self._stored:  # Tied weights reach the device once.
            tensor = ir.ExternalTensor(
                self.weights.path.name,
                slot.offset,
                int(np.prod(slot.shape)) * np.dtype(slot.dtype).itemsize,
                _data_type(slot.dtype),
                shape=ir.Shape(slot.shape),
                name=name,
            )
            self._stored[key] = self._root.initializer(tensor)
        return self._stored[key]

    def has(self, name: str) -> bool:
        return name in self.weights.slots and name not in self._taken

    def take_bias(self, matrix: str) -> np.ndarray | None:
        """Return a linear layer's bias in fp32, if it has one. The layer then leaves it out."""
        if not self.has(name := f"{matrix}.bias"):
            return None
        self._taken.add(name)
        return self.weights.read(name).astype(np.float32)

    def optional(self, name: str) -> Value | None:
        return self.weight(name) if self.has(name) else None

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.op("Reshape", x, self.constant(shape))

    def cast(self, x: Value, dtype: Any) -> Value:
        return self.op("Cast", x, to=int(_data_type(dtype)))

    def upcast(self, x: Value) -> Value:
        return self.cast(x, np.float32) if self.is_half else x

    def downcast(self, x: Value) -> Value:
        return self.cast(x, self.float_type) if self.is_half else x

    def lookup(self, name: str, indices: Value) -> Value:
        return self.op("Gather", self.weight(name), indices)

    def matmul(self, x: Value, name: str) -> tuple[Value, Value | None]:
        """x @ W. If W is stored in int8, also an offset that is still to be added to it."""
        return self.op("MatMul", x, self.weight(f"{name}.weight")), None

    def linear(self, x: Value, name: str) -> Value:
        """x @ W, with the bias if the weights have one."""
        y, bias = self._matmul_and_bias(x, name)
        return self.op("Add", y, bias) if bias else y

    def activated(self, x: Value, name: str, activation: str) -> Value:
        """Apply one of the values of `ACTIVATIONS` to a linear layer."""
        if activation == "silu":  # x * sigmoid(alpha * x), in one kernel.
            return self.fused("QuickGelu", self.linear(x, name), alpha=1.0)
        if activation == "relu":
            return self.op("Relu", self.linear(x, name))
        if self.is_half and self.has(f"{name}.bias"):
            kernel = {"gelu": "BiasGelu", "gelu_tanh": "FastGelu"}[activation]
            return self.fused(kernel, *self._matmul_and_bias(x, name))
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        return self.op("Gelu", self.linear(x, name), approximate=approximate)

    def linear_to_fp32(self, x: Value, name: str, gate: Value | None = None) -> Value:
        """Apply a linear layer whose result may be too large for fp16, and give that in fp32.

        With `gate`, the layer's input is x * gate, which may be too large as well. A GPU sums in
        fp32, and applies `alpha` before it rounds the sum to fp16.
        """
        if not self.is_half:
            return self.linear(self.op("Mul", x, gate) if gate else x, name)
        if gate:
            x = self.op("Mul", x, self.op("Mul", gate, self.constant(1 / _HEADROOM, np.float16)))
        alpha = 1.0 if gate else 1 / _HEADROOM
        shrunk = self.fused("FusedMatMul", x, self.weight(f"{name}.weight"), alpha=alpha)
        upcast = self.op("Mul", self.upcast(shrunk), self.constant(_HEADROOM, np.float32))
        return self._biased(upcast, name, upcasts=True)

    def capped(self, x: Value, cap: float | None) -> Value:
        """Compute cap * tanh(x / cap) in fp32. With no cap, x stays as it is."""
        if not cap:
            return x
        limit = self.constant(cap, np.float32)
        return self.op("Mul", self.op("Tanh", self.op("Div", x, limit)), limit)

    def project(self, features: Value) -> Value:
        """Project onto the vocabulary, with no bias."""
        return self.fused("FusedMatMul", features, self.weight("decoder.weight"), transB=1)

    def decode(self, features: Value) -> Value:
        """Give the logits in fp32."""
        return self.op("Add", self.upcast(self.project(features)), self.weight("decoder.bias"))

    def with_exact_first(self, x: Value, name: str, offsets: str) -> Value:
        """Mark a value that int8 replaces at a causal model's first tokens. See `FirstTokens`."""
        return x

    def exact_linear(self, x: Value, name: str) -> Value:
        """Apply a linear layer that stays in fp32 in every precision."""
        return self._biased(self.op("MatMul", x, self.weight(f"{name}.weight")), name)

    def norm(self, x: Value, name: str, epsilon: float) -> Value:
        return self.op("LayerNormalization", x, *self._scale_and_shift(name), epsilon=epsilon)

    def linear_add_norm(
        self, x: Value, name: str, residual: Value, norm: str, epsilon: float
    ) -> Value:
        """LayerNorm(x @ W + bias + residual)."""
        if not self.is_half:
            return self.norm(self.op("Add", residual, self.linear(x, name)), norm, epsilon)
        y, bias = self._matmul_and_bias(x, name)
        inputs = y, residual, *self._scale_and_shift(norm)
        return self.fused("SkipLayerNormalization", *inputs, bias, epsilon=epsilon)

    def add_norm(self, total: Value, x: Value, scale: str, epsilon: float) -> tuple[Value, Value]:
        """total + x and its LayerNorm, in fp32."""
        if not self.is_half:
            total = self.op("Add", total, x)
            return total, self.op("LayerNormalization", total, self.weight(scale), epsilon=epsilon)
        return self.skip_norm(total, self.upcast(x), self.weight(scale), epsilon=epsilon)

    def skip_norm(
        self, *inputs: Value | None, epsilon: float, is_rms: bool = False
    ) -> tuple[Value, Value]:
        """Return a sum and its norm, from one kernel.

        The inputs are two terms, the norm's scale, its shift unless `is_rms`, and any further bias.
        """
        kind = "SkipSimplifiedLayerNormalization" if is_rms else "SkipLayerNormalization"
        normed, mean, spread, total = self._tape.op_multi_out(
            kind, inputs, {"epsilon": epsilon}, num_outputs=4, domain=_CONTRIB
        )
        mean.name = spread.name = ""
        return total, normed

    def attention(self, query: Value, key: Value, value: Value, pattern: Attention) -> Value:
        """A builder with a kernel reads the pattern. This one has the architecture write it out."""
        return pattern.in_standard_operators(query, key, value)

    def plain_attention(
        self, query: Value, key: Value, value: Value, n_heads: int, mask: Value | None = None
    ) -> Value:
        """With no mask, CUDA takes flash attention. Hence batches of one exact length."""
        inputs = [query, key, value, *filter(None, [mask])]
        return self.op("Attention", *inputs, q_num_heads=n_heads, kv_num_heads=n_heads)

    def _biased(self, y: Value, name: str, *, upcasts: bool = False) -> Value:
        bias = self.optional(f"{name}.bias")
        return self.op("Add", y, self.upcast(bias) if upcasts else bias) if bias else y

    def _matmul_and_bias(self, x: Value, name: str) -> tuple[Value, Value | None]:
        (y, offset), bias = self.matmul(x, name), self.optional(f"{name}.bias")
        return y, self.op("Add", bias, offset) if bias and offset else bias or offset

    def _scale_and_shift(self, name: str) -> tuple[Value, Value]:
        return self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
