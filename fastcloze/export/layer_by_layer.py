"""Run a causal model in fp32 with one layer in memory at a time, straight from its checkpoint.

This gives the results that a reduced precision is checked against, where no fp32 copy is stored.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import onnxruntime as ort
from scipy.special import log_softmax

from fastcloze.export.checkpoint import Checkpoint
from fastcloze.models.architectures.causal import CausalLM
from fastcloze.models.batch import Batch, Results
from fastcloze.models.builder import Builder, Value
from fastcloze.models.precisions import EXACT
from fastcloze.models.weights import NamedTensors, Weights
from fastcloze.progress import with_progress
from fastcloze.runtime.backends.onnx_cpu import LOG_ONLY_FATAL, input_types, typed_feed

_HEAD_ROWS = 128


class _Step(Builder):
    """One part of the forward pass. Its weights are inputs, so ONNX Runtime copies none of them."""

    def __init__(
        self, tensors: NamedTensors, write: Callable[[Builder], Value], n_threads: int
    ) -> None:
        super().__init__(Weights(Path(), EXACT.name, "", {}))
        self.tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors}
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False  # It would outlast the step, as the weights would.
        options.intra_op_num_threads = n_threads
        options.log_severity_level = LOG_ONLY_FATAL
        graph = self.serialize({"y": (write(self), np.float32)})
        self._session = ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    def has(self, name: str) -> bool:
        return name in self.tensors

    def weight(self, name: str) -> Value:
        return self.input(name, np.float32, self.tensors[name].shape)

    def run(self, feed: Results) -> np.ndarray:
        given = typed_feed(input_types(self._session), self.tensors | feed)
        return np.asarray(self._session.run(["y"], given)[0])


def exact_results(
    model: CausalLM,
    checkpoint: Checkpoint,
    batches: list[Batch],
    n_with_layers: int,
    n_threads: int,
) -> list[Results]:
    """Give each batch's scores as `probes.exact_model` would, and every layer of the first few."""
    hidden, feeds = model.sizes.hidden, [model.feed(b) | {"ids": b.ids} for b in batches]
    found: list[Results] = [{} for _ in batches]

    def embed(g: Builder) -> Value:
        return model.embed(g, g.input("ids", np.int32, ["batch", "length"]))

    def layer(n: int, g: Builder) -> Value:
        x = g.input("x", np.float32, ["batch", "length", hidden])
        return model.layer(g, model.attention(g), x, n)[0]

    def advance(number: int, step: _Step) -> None:
        for feed in feeds:
            feed["x"] = step.run(feed)
        for batch, feed, results in zip(batches[:n_with_layers], feeds, found, strict=False):
            rows = feed["x"].reshape(-1, hidden)
            spans = zip(batch.token_index, batch.width, strict=True)
            results[f"layer_{number}"] = np.array([rows[at:][:n].mean(axis=0) for at, n in spans])
        step.tensors.clear()  # A graph has cycles, so its weights would wait for a collection.

    advance(0, _Step(_embeddings(model, checkpoint), embed, n_threads))
    rotary, n_layers = list(model.rotary_tables()), model.sizes.n_layers
    layers = ((str(n), n) for n in range(n_layers))
    for _, n in with_progress(layers, n_layers, "Computing reference scores in fp32"):
        tensors = chain(model.layer_weights(checkpoint, n), rotary)
        advance(n + 1, _Step(tensors, partial(layer, n), n_threads))

    rows = np.concatenate(
        [f["x"].reshape(-1, hidden)[b.token_index] for b, f in zip(batches, feeds, strict=True)]
    )
    targets = np.concatenate([batch.target for batch in batches])
    scores = _scores(model, checkpoint, rows, targets, n_threads)
    edges = np.cumsum([len(batch) for batch in batches])[:-1]
    for name, values in scores.items():
        for results, own in zip(found, np.split(values, edges), strict=True):
            results[name] = own
    return found


def _embeddings(model: CausalLM, checkpoint: Checkpoint) -> NamedTensors:
    yield from model.learned_positions(checkpoint)
    for name, tensor in model.token_tables(checkpoint):
        yield name, tensor
        if name == "tokens":
            return


def _decoder(model: CausalLM, checkpoint: Checkpoint) -> NamedTensors:
    for name, tensor in model.token_tables(checkpoint):
        if name.startswith("decoder"):
            yield name, tensor
        del tensor  # Before the next table is read.


def _scores(
    model: CausalLM, checkpoint: Checkpoint, rows: np.ndarray, targets: np.ndarray, n_threads: int
) -> Results:
    def logits(g: Builder) -> Value:
        return model.logits(g, g.input("rows", np.float32, ["rows", model.sizes.hidden]))

    step, found = _Step(_decoder(model, checkpoint), logits, n_threads), []
    for first in range(0, len(rows), _HEAD_ROWS):
        some = slice(first, first + _HEAD_ROWS)
        for row, target in zip(step.run({"rows": rows[some]}), targets[some], strict=True):
            row = log_softmax(row.astype(np.float64))
            found.append((row[target], (row > row[target]).sum(), -np.exp(row) @ row, row.max()))
    columns = np.array(found, np.float32).T
    return dict(zip(["log_prob", "n_above", "entropy", "top_log_probs"], columns, strict=True))
