"""A GPU's two heads on the CPU, with the fused one's kernel built for the host."""

from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

from fastcloze import Engine
from fastcloze.models.batch import Batch, Outputs
from fastcloze.models.head import FusedHead
from fastcloze.runtime.backends.fused_head import FusedSession
from fastcloze.runtime.device import Device, Gpu
from fastcloze.runtime.head import HeadRunner, head_graph
from tests.support.causal_variants import open_network
from tests.support.checkpoints import HIDDEN, write_checkpoint
from tests.support.cuda_on_host import build, host_as_a_gpu, needs_cxx
from tests.support.helpers import ROOT, assert_same_rows, cloze_rows
from tests.support.internals import executor_of

pytestmark = needs_cxx

SIZE, N_ROWS = 50_257, 6
SURPRISAL, DEFAULT = Outputs(log_prob=True), Outputs(log_prob=True, top_k=1)
TRACED = ROOT / "tests" / "stored" / "v1" / "traced"


def bytes_moved(node, inputs, outputs):
    """Count each input and output of a kernel once, but for what its CUDA source does otherwise."""
    read, written = (sum(x.nbytes for x in side) for side in (inputs, outputs))
    if node.op_type == "Reshape":
        return 0
    if node.op_type in {"Gather", "GatherElements"}:
        return inputs[1].nbytes + 2 * written
    if node.op_type in {"Softmax", "LogSoftmax"} and inputs[0].shape[-1] > 1024:
        return 3 * read + written  # For the maximum, for the sum and for the result.
    return read + written


class NodeByNode:
    """It stands in for a session, and counts the bytes that the nodes read and write."""

    def __init__(self):
        self.n_bytes = 0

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
        for name in [
            n
            for n in tensors
            if n.endswith(("wte.weight", "word_embeddings.weight", "embed_tokens.weight"))
        ]:
            tensors[name] = random.randn(SIZE, HIDDEN).astype("f4") * 0.4
        if "cls.predictions.bias" in tensors:
            tensors["cls.predictions.bias"] = random.randn(SIZE).astype("f4")

    @cache
    def opened(kind):
        folder = tmp_path_factory.mktemp("head") / kind
        return open_network(write_checkpoint(folder, kind, edit=enlarged, vocab_size=SIZE), "fp16")

    return opened


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("cuda") / "head.so", 32, "-shared", "-fPIC")


@pytest.fixture
def as_a_gpu(library, monkeypatch):
    monkeypatch.setattr(Device, "has_fused_head", True)
    with host_as_a_gpu(library):
        yield


def features_of(rows):
    """A causal model's rows go from a nearly flat distribution to a nearly certain one."""
    scales = np.geomspace(0.02, 4, rows.max() + 1)[:, None]
    return (np.random.RandomState(1).randn(len(scales), HIDDEN) * scales).astype("f4")


def run_head(network, rows, targets, outputs, tunings=(), session=None, **batch_fields):
    setup = replace(network.setup, device=Gpu(), tunings=frozenset(tunings))
    graph = head_graph(network.architecture, network.weights, setup)
    batch = Batch(np.zeros((1, 1), np.int32), rows, np.ones_like(rows), targets, **batch_fields)
    head = HeadRunner(graph, setup, session or network.session)
    return head.run(features_of(rows), rows, batch, outputs, 256)


@pytest.mark.parametrize("kind", ["gpt2", "bert", "gemma2"])
def test_every_column_is_that_of_float64_on_the_same_logits(network, as_a_gpu, kind):
    network, random = network(kind), np.random.RandomState(2)
    rows = np.repeat(np.arange(N_ROWS), [1, 1, 30, 3, 1, 1])
    targets = np.append(SIZE - 1, random.randint(SIZE, size=len(rows) - 1))
    classes = random.rand(SIZE, 2).astype("f4")
    outputs = Outputs(log_prob=True, top_k=5, boundaries=True, n_next=3)
    found = run_head(network, rows, targets, outputs, token_classes=classes)

    graph = FusedHead(network.architecture, network.weights)
    feed = {"features": features_of(rows), "rows": np.arange(N_ROWS), "buffer": np.zeros(1, "u1")}
    bare = network.session(graph)._session.run(feed)["bare_logits"]
    logits = bare.numpy()[:, :SIZE].astype("f8")
    if cap := network.architecture.config.get("final_logit_softcapping"):
        logits = cap * np.tanh(logits / cap)
    logits += network.weights.read("decoder.bias")[:SIZE]
    exact = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    order, within = np.argsort(-exact, axis=1, kind="stable"), {"abs": 2e-5}
    best = np.take_along_axis(exact, order[:, :5], axis=1)[rows]
    assert found["log_prob"] == pytest.approx(exact[rows, targets], **within)
    assert found["top_log_probs"] == pytest.approx(best, **within)
    assert found["next_log_probs"] == pytest.approx(best[:, :3], **within)
    assert exact[rows[:, None], found["top_ids"]] == pytest.approx(best, **within)
    assert found["class_probs"] == pytest.approx((np.exp(exact) @ classes)[rows], **within)
    assert found["entropy"] == pytest.approx(-(np.exp(exact) * exact).sum(1)[rows], **within)
    ranks = np.argsort(order, axis=1)[rows, targets]
    assert found["n_above"] == pytest.approx(ranks, rel=0.001 if cap else 0)  # tanh makes ties.


@pytest.fixture
def twins(tmp_path):
    """A model in which tokens n and n + 200 always tie."""

    def twinned(tensors):
        half = np.random.RandomState(0).randn(200, HIDDEN).astype("f4")
        tensors["transformer.wte.weight"] = np.tile(half, (2, 1))

    folder = write_checkpoint(tmp_path / "m", "gpt2", edit=twinned, vocab_size=400)
    return open_network(folder, "fp16")


@pytest.mark.parametrize("tunings", [[], ["summed-entropy"], ["summed-entropy", "compared-ranks"]])
def test_tied_logits_are_ranked_by_token_id(twins, as_a_gpu, tunings):
    """The first row has so many targets that the plain head sorts it."""
    rows, targets = np.repeat([0, 1, 2], [400, 2, 2]), np.array([*range(400), 5, 205, 207, 7])
    found = run_head(twins, rows, targets, DEFAULT, tunings)
    ranks = found["n_above"].astype(int)
    expected = np.argsort(np.argsort(-found["log_prob"][:400], kind="stable"))
    assert sorted(ranks[:400]) == list(range(400))
    assert np.abs(ranks[:400] - expected).max() <= 2  # Two logits may round to one log probability.
    assert (ranks[:200] < ranks[200:400]).all()
    assert (ranks[401] - ranks[400], ranks[402] - ranks[403]) == (1, 1)
    assert ranks[found["top_ids"][0, 0]] == 0


@pytest.mark.parametrize("tunings", [[], ["summed-entropy"]])
def test_top_tokens_follow_the_ranks_in_whatever_order_topk_gives_ties(twins, as_a_gpu, tunings):
    class LaterTwinFirst:
        def __init__(self, graph):
            self._session = twins.session(graph)

        def run(self, feed):
            found = self._session.run(feed)
            for name in {"top_ids", "next_ids"} & found.keys() if "log_probs" in feed else ():
                found[name] = (found[name] + 200) % 400
            return found

    rows, outputs = np.zeros(400, int), Outputs(log_prob=True, top_k=3)
    found = run_head(twins, rows, np.arange(400), outputs, tunings, LaterTwinFirst)
    assert found["n_above"][found["top_ids"][0]].tolist() == [0, 1, 2]


@pytest.mark.parametrize("kind", ["gpt2", "bert", "traced"])
def test_commands_give_the_same_rows_with_either_head(checkpoint, library, monkeypatch, kind):
    def results():
        engine = Engine(model, device="cpu", precision="fp32")
        texts = {"text": ["the dog saw a hummingbird with her ."]}
        found = engine.score(cloze_rows(20), top_k=3), engine.predict(["the dog saw a ___ ."])
        return *found, engine.words(texts, correct_boundaries=kind == "gpt2")

    model = TRACED if kind == "traced" else checkpoint(kind)
    expected = results()
    monkeypatch.setattr(Device, "has_fused_head", True)
    with host_as_a_gpu(library):
        for found, plain in zip(results(), expected, strict=True):
            assert_same_rows(found, plain, 1e-4)


@pytest.mark.parametrize(
    "spoilt",
    [None, "log_prob", "tempered", "entropy", "class_probs", "top_log_probs", "top_ids", "n_above"],
)
@pytest.mark.parametrize("kind", ["gemma2", "bert"])
def test_a_kernel_with_any_wrong_output_gives_way_to_the_plain_head(
    checkpoint, as_a_gpu, monkeypatch, caplog, kind, spoilt
):
    def faulty(session, feed):
        found = run(session, feed)
        if spoilt in found:
            found[spoilt][-1] += 1 if spoilt in {"top_ids", "n_above"} else 0.002
        return found

    run, rows = FusedSession.run, cloze_rows(5)
    monkeypatch.setattr(FusedSession, "run", faulty)
    engine = Engine(checkpoint(kind), device="cpu", precision="fp16")
    assert engine.score(rows)["surprisal_bits"].null_count() == 0
    is_fused = isinstance(executor_of(engine)._runner.network.head, FusedHead)
    warning = f"failed the self-check on {spoilt}. This run goes on with the plain head"
    assert (is_fused, warning in caplog.text) == (not spoilt, bool(spoilt))


def test_the_bytes_that_each_head_moves_for_a_logit(network):
    """The fused kernel reads a logit once, so that is added to what its graph moves."""
    gpt2 = network("gpt2")

    def per_logit(run):
        """Count what further rows add, which leaves out the weights."""
        few, many = NodeByNode(), NodeByNode()
        run(few, np.arange(1))
        run(many, np.arange(3))
        return round((many.n_bytes - few.n_bytes) / 2 / SIZE)

    def plain(outputs):
        tunings = ["summed-entropy"]
        return per_logit(
            lambda nodes, rows: run_head(gpt2, rows, rows, outputs, tunings, nodes.open)
        )

    def fused(nodes, rows):
        feed = {"features": features_of(rows), "rows": rows, "buffer": np.zeros(1, "u1")}
        logits = nodes.open(FusedHead(gpt2.architecture, gpt2.weights)).run(feed)["bare_logits"]
        nodes.n_bytes += logits.nbytes

    table = (ROOT / "docs" / "gpu.md").read_text()
    assert f"| The fused head | {per_logit(fused)} | {per_logit(fused)} |" in table
    assert f"| The plain head | {plain(SURPRISAL)} | {plain(DEFAULT)} |" in table
