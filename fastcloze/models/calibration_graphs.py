"""A variant of a model's body that shows what each matrix reads, to calibrate int8."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastcloze.models.builder import Builder, Value
from fastcloze.models.graph import Body


class _Recorder(Builder):
    @cached_property
    def readers(self) -> dict[Value, list[str]]:
        return {}

    def product(self, x: Value, name: str) -> tuple[Value, Value | None]:
        self.readers.setdefault(x, []).append(name)
        return super().product(x, name)


@dataclass(frozen=True)
class ProductInputs(Body):
    """The input of every product in the layers. Its name lists the matrices that read it."""

    is_run_often = False

    def serialize(self) -> bytes:
        g = _Recorder(self.weights)
        features, _ = self.write(g)["features"]
        found = {" ".join(names): x for x, names in g.readers.items()}
        # A head without a transform is a causal model's, and is a large share of its arithmetic.
        if not self.architecture.has_head_transform:
            found["decoder"] = features
        return g.serialize({name: (g.op("Identity", x), np.float32) for name, x in found.items()})
