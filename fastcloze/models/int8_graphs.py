"""Two variants of the body that int8 needs: one calibrates it, and one keeps a first token exact.

In a causal model every token attends to the first, whose values are hundreds of times larger than
theirs, so rounding it spoils them all. It depends on nothing before it. So it runs apart in fp32,
and its keys, values and states are then put in place of the rounded ones.
"""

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
    """From sequences of one token to every value that `Builder.with_exact_first` marks."""

    kept_on_device = frozenset()
    is_run_often = False  # With a start token it runs once.

    def serialize(self, uses_kernels: bool = False) -> bytes:
        self.write(g := _Recorder(self.weights))
        return g.serialize(g.marked)

    def feed_of(self, tokens: np.ndarray) -> dict[str, np.ndarray]:
        """The first token is repeated at the end, since a lone row's sums have another order."""
        tokens, token_index = np.append(tokens, tokens[0]), np.arange(len(tokens) + 1)
        return self.feed(
            Batch(
                tokens[:, None], token_index, np.ones_like(token_index), np.zeros_like(token_index)
            )
        )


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
    """The input of every matmul in the layers. Its name lists the matrices that read it."""

    is_run_often = False

    def serialize(self, uses_kernels: bool = False) -> bytes:
        g = _Recorder(self.weights)
        features, _ = self.write(g)["features"]
        found = {" ".join(names): x for x, names in g.readers.items()}
        # A head without a transform is a causal model's, and is a large share of its arithmetic.
        if not self.architecture.has_head_transform:
            found["decoder"] = features
        return g.serialize({name: (g.op("Identity", x), np.float32) for name, x in found.items()})
