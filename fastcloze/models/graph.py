"""A model runs as a few small ONNX graphs in turn. This file has the first: its layers.

The graphs of the head follow in `head.py`. Values that pass between graphs stay on the device.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnxruntime

from fastcloze.files import cached, checksum, text_checksum
from fastcloze.kernels.build import library_name
from fastcloze.models.architectures.base import Architecture
from fastcloze.models.batch import Batch, Outputs
from fastcloze.models.builder import Builder, Value
from fastcloze.models.int8 import Int8Builder, Int8KernelBuilder
from fastcloze.models.kernel_builder import KernelBuilder
from fastcloze.models.weights import Weights

GraphOutputs = dict[str, tuple["Value", Any]]  # Each with its NumPy type.


@dataclass(frozen=True)
class Graph(ABC):
    """Two graphs of one model are equal if their class and their other fields are."""

    # Outputs that only another graph reads, and that a back end should leave on the device.
    kept_on_device: ClassVar[frozenset[str]] = frozenset()
    # Whether it runs often enough to be worth a copy of its matrices, laid out for the CPU.
    is_run_often: ClassVar[bool] = True
    holds_the_model: ClassVar[bool] = True  # If not, no part of it was traced.

    architecture: Architecture = field(compare=False, repr=False)
    weights: Weights = field(compare=False, repr=False)

    @property
    def is_hand_built(self) -> bool:
        return self.architecture.is_hand_built or not self.holds_the_model

    @abstractmethod
    def write(self, g: Builder) -> GraphOutputs: ...

    def serialize(self, uses_kernels: bool = False) -> bytes:
        g: Builder
        if self.weights.is_int8:
            g = (Int8KernelBuilder if uses_kernels else Int8Builder)(self.weights)
        elif uses_kernels:
            g = KernelBuilder(self.weights, self.architecture.int16_exact_layers)
        else:
            g = Builder(self.weights)
        return g.serialize(self.write(g))


@dataclass(frozen=True)
class Body(Graph):
    """From token ids to pooled vectors, and to the top layer's rows that the head will read."""

    kept_on_device = frozenset({"features"})

    outputs: Outputs

    def __post_init__(self) -> None:
        own = replace(
            self.outputs, top_k=0, boundaries=False, n_next=0, powers=(), least_temperature=1
        )
        object.__setattr__(self, "outputs", own)  # What only the head needs must not change it.

    @property
    def depth(self) -> int:
        outputs = self.outputs
        return self.architecture.sizes.n_layers if outputs.log_prob else max(outputs.layers)

    @property
    def lens_layers(self) -> list[int]:
        """The layers of the logit lens, but for the top one, whose rows the head reads anyway."""
        return [layer for layer in self.outputs.lens if layer != self.depth]

    def write(self, g: Builder) -> GraphOutputs:
        model, depth = self.architecture, self.depth
        ids = g.input("input_ids", np.int32, ["batch", "length"])
        token_indices = g.input("token_indices", np.int64, ["rows"])
        if self.outputs.segments:
            g.input("segment_ids", np.int32, ["batch", "length"])

        def pick(x: Value) -> Value:
            return g.op("Gather", g.op("Flatten", x, axis=-1), token_indices)

        states = model.hidden_states(g, ids, depth, pick)

        @cache
        def rows_of(layer: int) -> Value:
            picked = g.upcast(states[layer] if layer == depth else pick(states[layer]))
            return g.with_exact_first(picked, f"state_{layer}", "first_rows")

        found: GraphOutputs = {}
        if self.outputs.log_prob:
            # The rows of the top layer come first, and then those of each of `lens_layers`.
            inner = [model.final_norm(g, rows_of(layer)) for layer in self.lens_layers]
            features = g.op("Concat", rows_of(depth), *inner, axis=0) if inner else rows_of(depth)
            found["features"] = features, np.float32
        if self.outputs.layers:
            found |= self._vectors(g, list(map(rows_of, self.outputs.layers)))
        return found

    def _vectors(self, g: Builder, states: list[Value]) -> GraphOutputs:
        pieces = g.input("pieces", np.int64, ["readouts", "widest"])
        shares = g.input("shares", np.float32, ["readouts", 1, "widest"])
        if self.outputs.combine == "concat":
            states = [g.op("Concat", *states, axis=1)]
        elif self.outputs.combine:
            total = g.op("Sum", *states)
            if self.outputs.combine == "mean":
                total = g.op("Div", total, g.constant(len(states), np.float32))
            states = [total]
        widths = self.outputs.vector_widths(self.architecture.sizes.hidden)
        found: GraphOutputs = {}
        for (name, width), state in zip(widths.items(), states, strict=True):
            pooled = g.op("MatMul", shares, g.op("Gather", state, pieces))
            found[name] = g.reshape(pooled, -1, width), np.float32
        return found

    def feed(self, batch: Batch) -> dict[str, np.ndarray]:
        """The graph's inputs. `token_indices` lists each token that is read once, and `pieces` says
        which of those belong to each readout."""
        token_indices, pieces = self._token_indices(batch)
        feed = {"input_ids": batch.ids, "token_indices": token_indices, "pieces": pieces}
        if self.outputs.layers:
            inside = np.arange(pieces.shape[1]) < batch.width[:, None]
            feed["shares"] = (inside / batch.width[:, None])[:, None].astype(np.float32)
        if self.outputs.segments:
            feed["segment_ids"] = batch.per_token.get("segment_ids", np.zeros_like(batch.ids))
        return feed | self.architecture.feed(batch)

    def flops(self, batch: Batch) -> int:
        """Of the matmuls that run, the head's included."""
        n_sequences, length = batch.ids.shape
        n_rows, sizes = len(self._token_indices(batch)[0]), self.architecture.sizes
        n_columns = sizes.hidden * self.architecture.has_head_transform + sizes.vocabulary
        head = n_rows * sizes.hidden * n_columns * (self.outputs.log_prob + len(self.lens_layers))
        return 2 * (self.architecture.multiply_adds(n_sequences, length, n_rows, self.depth) + head)

    @staticmethod
    def _token_indices(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        steps = np.arange(batch.width.max())
        inside = steps < batch.width[:, None]  # [readouts, widest]
        padded = batch.token_index[:, None] + steps * inside
        token_indices, pieces = np.unique(padded, return_inverse=True)
        return token_indices, pieces.reshape(padded.shape)


@dataclass(frozen=True)
class UnbranchedBody(Body):
    """A GPU's body for batches of one kind, with no `If`, and in fp16 with fewer passes.

    On CUDA, each `If` that runs holds a stream and cuBLAS handles of its own.
    """

    true_conditions: tuple[str, ...]

    def write(self, g: Builder) -> GraphOutputs:
        names = self.architecture.conditions(is_half=g.is_half)
        g.conditions = {name: name in self.true_conditions for name in names}
        g.is_for_gpu, g.fuses_sums = True, g.is_half
        return super().write(g)


@dataclass(frozen=True)
class Trial(Graph):
    """One kernel and no weights, to find out whether a device works at all."""

    holds_the_model = False

    def write(self, g: Builder) -> GraphOutputs:
        return {"negated": (g.op("Neg", g.input("number", np.float32, [1])), np.float32)}


@dataclass(frozen=True)
class Copy(Trial):
    """Copy a tensor to the device, and leave it there."""

    kept_on_device = frozenset({"copy"})

    dtype: str

    def write(self, g: Builder) -> GraphOutputs:
        flat, shape = g.input("flat", self.dtype, ["size"]), g.input("shape", np.int64, ["axes"])
        return {"copy": (g.op("Reshape", flat, shape), self.dtype)}


def serialized(graph: Graph, uses_kernels: bool = False) -> bytes:
    """Give a graph from the cache, since importing ONNX takes longer than a small run."""
    made_from = graph.architecture.config, graph.weights.path.name, graph.weights.checksum
    key = _source(), made_from, graph, uses_kernels
    return cached("graphs", key, partial(graph.serialize, uses_kernels))


@cache
def _source() -> str:
    """Graphs are built by this package alone. A change to it or to the kernels outdates them."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return text_checksum(onnxruntime.__version__, library_name(), *map(checksum, files))
