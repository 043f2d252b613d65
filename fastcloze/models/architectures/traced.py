"""A model whose graph optimum traced. We cut it above its top layer, and pick rows there."""

from pathlib import Path

import numpy as np

from fastcloze.errors import Option, OptionError
from fastcloze.models.architectures.base import Architecture, Config, Pick, Sizes
from fastcloze.models.batch import Batch
from fastcloze.models.builder import Builder, Value

MODEL_TYPE = "traced"
GRAPH = "graph.onnx"
MAX_TRACED_TOKENS = 2048  # A traced graph holds all attention scores at once.
_CONSTANT_INPUTS = {"attention_mask": 1, "token_type_ids": 0}


def stated_limit(config: Config, is_causal: bool) -> int:
    """Find how many tokens a model takes. One with no limit, such as BLOOM, gets ours."""
    stated = map(config.get, ["max_position_embeddings", "n_positions", "max_seq_len"])
    return int(next(filter(None, stated), MAX_TRACED_TOKENS if is_causal else 512))


class TracedSizes(Sizes):
    takes_trees = False  # Its graph has no input for their positions and masks.


class Traced(Architecture):
    """Its graph's inputs are transformers' own, and the bundle's weights under their names."""

    is_hand_built, model_type = False, MODEL_TYPE

    def __init__(self, config: Config, folder: Path) -> None:
        super().__init__(config)
        self._path, self.objective = folder / GRAPH, config.get("objective", "masked")
        self.has_head_transform = self.objective == "masked"

    def read_sizes(self) -> Sizes:
        return TracedSizes(**self.config["sizes"])

    def identity(self) -> tuple[object, ...]:
        return *super().identity(), self.config["graph_checksum"]

    def feed(self, batch: Batch) -> dict[str, np.ndarray]:
        return {name: np.full(batch.ids.shape, n, np.int64) for name, n in _CONSTANT_INPUTS.items()}

    def hidden_states(self, g: Builder, ids: Value, depth: int, pick: Pick) -> list[Value]:
        _, *states = self._splice(g, ids)
        return [*states[:depth], pick(states[depth])]

    def final_norm(self, g: Builder, rows: Value) -> Value:
        raise OptionError(
            Option("lens"),
            "needs the direct route, and this model is traced with optimum, which hides its last "
            "norm.",
            "Drop it.",
        )

    def logits(self, g: Builder, rows: Value) -> Value:
        """The head is made to read `rows`. The layers below it are then unused, and are pruned."""
        logits, *states = self._splice(g, g.input("input_ids", np.int32, ["batch", "length"]))
        states[-1].replace_all_uses_with(g.reshape(rows, 1, -1, self.sizes.hidden))
        return g.reshape(logits, -1, self.n_logits)

    def _splice(self, g: Builder, ids: Value) -> list[Value]:
        def supply(name: str) -> Value:
            if name in _CONSTANT_INPUTS:
                return g.input(name, np.int64, ["batch", "length"])
            return g.cast(ids, np.int64) if name == "input_ids" else g.weight(name)

        outputs = g.splice(self._path, supply)
        # An output has no uses, and so would not follow a matmul that is replaced.
        outputs[0] = g.op("Identity", outputs[0])
        if g.is_half:
            _multiply_in_fp16(g)
        return outputs


def _multiply_in_fp16(g: Builder) -> None:
    """Only matmuls with a weight. An unknown graph's other values may not fit fp16."""
    for name in g.weights.slots:
        if not name.startswith("fp32."):
            for node, _ in list(g.weight(name).uses()):
                if node.inputs[0] and node.outputs[0].uses():
                    matmul = g.op("MatMul", g.downcast(node.inputs[0]), g.weight(name))
                    node.replace_input_with(1, None)
                    node.outputs[0].replace_all_uses_with(g.upcast(matmul))
