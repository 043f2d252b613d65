"""Variants of the body: for int8, and for a back end that would pool in a reduced precision."""

from dataclasses import dataclass

import numpy as np

from fastcloze.models.batch import Batch
from fastcloze.models.builder import Builder, Value
from fastcloze.models.graph import Body, GraphOutputs
from fastcloze.models.weights import Weights


class _Recorder(Builder):
    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.marked: GraphOutputs = {}
        self.readers: dict[Value, list[str]] = {}

    def with_exact_first(self, x: Value, name: str, offsets: str) -> Value:
        self.marked[f"first.{name}"] = self.op("Flatten", x, axis=-1), np.float32
        return x

    def matmul(self, x: Value, name: str) -> tuple[Value, Value | None]:
        self.readers.setdefault(x, []).append(name)
        return super().matmul(x, name)


@dataclass(frozen=True)
class FirstTokens(Body):
    """From sequences of one token to every value that `Builder.with_exact_first` marks.

    In a causal model every token attends to the first, whose values are hundreds of times larger
    than theirs, so int8's rounding of it spoils them all. It depends on nothing before it. So it
    runs apart in fp32, and its keys, values and states are put in place of the rounded ones.
    """

    kept_on_device = frozenset()
    is_run_often = False  # With a start token it runs once.

    def serialize(self, uses_kernels: bool = False) -> bytes:
        self.write(g := _Recorder(self.weights))
        return g.serialize(g.marked)

    def feed_of(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        """The first token is repeated at the end, since a lone row's sums have another order."""
        tokens, token_index = np.append(tokens, tokens[0]), np.arange(len(tokens) + 1)
        width, target = np.ones_like(token_index), np.zeros_like(token_index)
        return self.feed(Batch(tokens[:, None], token_index, width, target))


def find_first_tokens(feed: dict[str, np.ndarray]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Give a batch's distinct first tokens, and the inputs that say where each of them stands."""
    ids, is_first = feed["input_ids"], feed["position_ids"] == 0
    tokens, which = np.unique(ids[is_first], return_inverse=True)
    rows = np.flatnonzero(is_first.flat[feed["token_indices"]])
    return tokens, {
        "first_token_indices": np.argwhere(is_first),
        "first_token_indices_tokens": which,
        "first_rows": rows[:, None],
        "first_rows_tokens": np.searchsorted(tokens, ids.flat[feed["token_indices"][rows]]),
    }


@dataclass(frozen=True)
class MatmulInputs(Body):
    """Each matmul's input, for calibration. Its name lists the matrices that read it."""

    is_run_often = False

    def serialize(self, uses_kernels: bool = False) -> bytes:
        g = _Recorder(self.weights)
        features, _ = self.write(g)["features"]
        found = {" ".join(names): x for x, names in g.readers.items()}
        # A head without a transform is a causal model's, and is a large share of its arithmetic.
        if not self.architecture.has_head_transform:
            found["decoder"] = features
        return g.serialize({name: (g.op("Identity", x), np.float32) for name, x in found.items()})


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
