"""The body as two graphs, for a back end that would otherwise pool in a reduced precision."""

from dataclasses import dataclass

import numpy as np

from fastcloze.models.builder import Builder, Value
from fastcloze.models.graph import Body, GraphOutputs


@dataclass(frozen=True)
class LayerStates(Body):
    """The body, with the picked rows of each wanted layer in place of the pooled vectors.

    OpenVINO rounds everything before a graph's last matmuls to bf16, and keeps what follows in
    fp32. Pooling is a matmul, so with it the residual stream and the norms would be rounded too.
    """

    def _vectors(self, g: Builder, states: list[Value]) -> GraphOutputs:
        # A value has one name, and the top layer may already be the head's features.
        return {f"state_{n}": (g.op("Identity", x), np.float32) for n, x in enumerate(states)}


@dataclass(frozen=True)
class Pooling(Body):
    """From the states that `LayerStates` gives to the body's vectors."""

    def write(self, g: Builder) -> GraphOutputs:
        shape: list[int | str] = ["rows", self.architecture.sizes.hidden]
        names = (f"state_{n}" for n in range(len(self.outputs.layers)))
        return self._vectors(g, [g.input(name, np.float32, shape) for name in names])
