"""A GPU's fp16 head, run on the CPU a node at a time, so that each node rounds as it would
there."""

from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

from fastcloze.models.batch import Batch, Outputs
from fastcloze.runtime.device import Gpu
from fastcloze.runtime.head import HeadRunner, head_graph
from tests.support.causal_variants import open_network
from tests.support.checkpoints import HIDDEN, write_checkpoint

SIZE, N_ROWS = 50_257, 6
SURPRISAL, DEFAULT = Outputs(log_prob=True), Outputs(log_prob=True, top_k=1)


def bytes_moved(node, inputs, outputs):
    """Count each input and output of a kernel once, but for what its CUDA source does otherwise."""
    read, written = (sum(x.nbytes for x in side) for side in (inputs, outputs))
    if node.op_type == "Reshape":
        return 0
    if node.op_type in {"Gather", "GatherElements"}:
        return inputs[1].nbytes + 2 * written
    if node.op_type in {"Softmax", "LogSoftmax"} and inputs[0].shape[-1] > 1024:
        return 3 * read + written  # For the maximum, for the sum and for the result.
    if node.op_type == "Gemm" and len(inputs) == 3:
        return read + 3 * written  # The bias is written first, and is read back.
    return read + written


class NodeByNode:
    """It stands in for `Sessions`, and counts the bytes that the nodes read and write."""

    def __init__(self):
        self.n_bytes, self.values = 0, {}

    def open(self, graph):
        self._model = onnx.load_from_string(graph.serialize())
        self._folder = str(graph.weights.path.parent)
        return self

    def run(self, feed):
        graph = self._model.graph
        values = {t.name: numpy_helper.to_array(t, self._folder) for t in graph.initializer} | feed
        for node in graph.node:
            outputs = self._run_node(node, {name: values[name] for name in node.input})
            self.n_bytes += bytes_moved(node, [values[name] for name in node.input], outputs)
            values |= zip(node.output, outputs, strict=True)
        self.values |= values
        return {output.name: values[output.name] for output in graph.output}

    def _run_node(self, node, feed):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        outputs = list(map(helper.make_empty_tensor_value_info, node.output))
        model = helper.make_model(
            helper.make_graph([node], "node", inputs, outputs),
            opset_imports=self._model.opset_import,
            ir_version=self._model.ir_version,
        )
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        providers = ["CPUExecutionProvider"]
        return ort.InferenceSession(model.SerializeToString(), options, providers).run(None, feed)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    def enlarged(tensors):
        random = np.random.RandomState(0)
        for name in [n for n in tensors if n.endswith(("wte.weight", "word_embeddings.weight"))]:
            tensors[name] = random.randn(SIZE, HIDDEN).astype("f4") * 0.4
        if "cls.predictions.bias" in tensors:
            tensors["cls.predictions.bias"] = random.randn(SIZE).astype("f4")

    @cache
    def opened(kind):
        folder = tmp_path_factory.mktemp("head") / kind
        return open_network(write_checkpoint(folder, kind, edit=enlarged, vocab_size=SIZE), "fp16")

    return opened


def run_head(network, rows, targets, outputs, tunings=()):
    setup, sessions = replace(network.setup, device=Gpu(), tunings=frozenset(tunings)), NodeByNode()
    head = HeadRunner(
        head_graph(network.architecture, network.weights, setup), setup, sessions.open
    )
    # A causal model's rows then go from a nearly flat distribution to a nearly certain one.
    scales = np.geomspace(0.02, 4, rows.max() + 1)[:, None]
    features = (np.random.RandomState(1).randn(len(scales), HIDDEN) * scales).astype("f4")
    batch = Batch(np.zeros((1, 1), np.int32), rows, np.ones_like(rows), targets)
    return head.run(features, rows, batch, outputs, 256), sessions


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_every_column_is_that_of_float64_on_the_same_logits(network, kind):
    # One row has so many targets that it is sorted, and another has a few.
    rows = np.repeat(np.arange(N_ROWS), [1, 1, 300, 3, 1, 1])
    targets = np.random.RandomState(2).randint(SIZE, size=len(rows))
    targets[0] = SIZE - 1
    outputs = Outputs(log_prob=True, top_k=5, boundaries=True, n_next=3)
    found, sessions = run_head(network(kind), rows, targets, outputs)
    logits = sessions.values["logits"][:, :SIZE].astype(np.float64)
    exact = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    scores, best = exact[rows, targets], -np.sort(-exact)[rows, :5]
    within = {"abs": 2**-11}  # The rounding of a share in fp16.
    assert found["log_prob"] == pytest.approx(scores, **within)
    assert found["top_log_probs"] == pytest.approx(best, **within)
    assert found["next_log_probs"] == pytest.approx(best[:, :3], **within)
    assert (exact[rows[:, None], found["top_ids"]] == best).all()
    assert found["class_probs"] == pytest.approx(1, **within)
    assert found["entropy"] == pytest.approx(-(np.exp(exact) * exact).sum(1)[rows], abs=0.002)
    assert (found["n_above"] == (exact[rows] > scores[:, None]).sum(axis=1)).all()
    plain, _ = run_head(network(kind), rows, targets, SURPRISAL, ["summed-entropy"])
    assert found["log_prob"] == pytest.approx(plain["log_prob"], abs=0.02)


@pytest.mark.parametrize(("kind", "limits"), [("gpt2", (10, 31)), ("bert", (14, 35))])
def test_the_bytes_that_the_head_moves_for_a_logit(network, kind, limits):
    def per_logit(outputs, *tunings):
        """Count what further rows add, which leaves out the weights."""
        few, many = (
            run_head(network(kind), np.arange(n), np.arange(n), outputs, tunings)[1].n_bytes
            for n in (1, 3)
        )
        return (many - few) / 2 / SIZE

    for outputs, limit in zip([SURPRISAL, DEFAULT], limits, strict=True):
        blocked, plain = per_logit(outputs), per_logit(outputs, "summed-entropy")
        print(f"{kind}, top_k={outputs.top_k}: {blocked:.1f} bytes a logit, against {plain:.1f}")
        assert blocked < min(limit, plain / 2)


def test_a_large_bias_is_added_in_fp32(tmp_path):
    def suppressed(tensors):
        tensors["cls.predictions.bias"][:64] = -1e4

    network = open_network(write_checkpoint(tmp_path / "bert", "bert", edit=suppressed), "fp16")
    _, sessions = run_head(network, np.arange(2), np.arange(2), SURPRISAL)
    assert sessions.values["log_probs"].dtype == np.float32
