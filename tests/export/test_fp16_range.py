"""The CPU upcasts fp16, so it cannot show overflow. Look at the values that a GPU must hold."""

import numpy as np
import pytest

from fastcloze import Engine
from fastcloze.models.batch import Outputs
from fastcloze.models.builder import Builder
from fastcloze.models.bundles.bundle import PROBES
from fastcloze.runtime.backends import onnx_cpu
from fastcloze.runtime.self_check.probes import read_probes
from tests.support.causal_variants import open_network, plain_batch
from tests.support.checkpoints import write_checkpoint
from tests.support.helpers import BASE, REFERENCE
from tests.support.internals import bundle_of, encoder_of, executor_of

FP16_MAX = 65_504
LARGE = [
    "google-bert/bert-base-cased",
    "google-bert/bert-base-multilingual-cased",
    "google-bert/bert-large-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
]
HELD_IN_FP16 = {"MatMul", "FusedMatMul", "Attention", "BiasGelu", "Mul", "Add"}


@pytest.mark.parametrize("model", [BASE, *(pytest.param(m, marks=pytest.mark.full) for m in LARGE)])
def test_no_intermediate_value_comes_near_the_limit(model, monkeypatch):
    engine = Engine(model, device="cpu", precision="fp32")
    serialize, peaks = Builder.serialize, []

    def with_every_peak(g, outputs):
        """Add an output with the largest magnitude of any value, those inside kernels included."""
        values = []
        for node in list(g.graph):
            if any(value is not None and value.name == "decoder.bias" for value in node.inputs):
                break  # From here on the graph is fp32 in every precision.
            if node.op_type == "SkipLayerNormalization":
                values.append(g.op("Sum", *node.inputs[:2], *node.inputs[4:]))
            if node.op_type == "Attention":  # Unscaled, as an unfused kernel may hold them.
                n_heads = node.attributes["q_num_heads"].value
                query, key = (g.reshape(x, 0, 0, n_heads, -1) for x in node.inputs[:2])
                values.append(g.op("Einsum", query, key, equation="bqhd,bkhd->bhqk"))
            if node.op_type in HELD_IN_FP16 or "Normalization" in node.op_type:
                values += node.outputs
        assert len(values) > (
            10 * encoder_of(engine).sizes.n_layers if "features" in outputs else 2
        )
        peak = g.op("Max", *(g.op("ReduceMax", g.op("Abs", v), keepdims=0) for v in values))
        return serialize(g, outputs | {"peak": (peak, np.float32)})

    monkeypatch.setattr(Builder, "serialize", with_every_peak)
    monkeypatch.setattr(onnx_cpu, "serialized", lambda graph, _: graph.serialize())
    run = onnx_cpu.Session.run

    def run_and_note(session, feed):
        results = run(session, feed)
        peaks.append(results.pop("peak"))
        return results

    monkeypatch.setattr(onnx_cpu.Session, "run", run_and_note)
    engine.score(REFERENCE / "cloze.tsv", surprisal_only=True)
    for batch, _ in read_probes(bundle_of(engine).folder / PROBES):
        executor_of(engine).runner(Outputs(log_prob=True)).run_batch(batch)
    print(f"{model}: largest magnitude {max(peaks):,.0f}")
    assert 10 < max(peaks) < FP16_MAX / 4


def test_gemmas_matmuls_fit_fp16_where_gate_times_up_would_not(tmp_path, monkeypatch):
    """Each value that the fp16 graph holds in fp16 is computed in fp32, by that same graph."""

    def huge(tensors):
        for name in "gate", "up":
            tensors[f"model.layers.1.mlp.{name}_proj.weight"] *= 100

    network = open_network(write_checkpoint(tmp_path / "m", "gemma3_text", edit=huge))
    body, g = network.body(Outputs(log_prob=True)), Builder(network.weights)
    g.is_half, constant, products, unshrunk = True, g.constant, [], []
    g.constant = lambda value, dtype=np.int64: constant(
        value, "f4" if dtype == np.float16 else dtype
    )
    project = g.linear_to_fp32

    def noting(x, name, gate=None):
        unshrunk.extend([g.op("Mul", x, gate)] if gate else [])
        return project(x, name, gate)

    g.linear_to_fp32 = noting
    body.write(g)
    for node in list(g.graph):
        if node.op_type in {"MatMul", "FusedMatMul"}:
            products += [node.inputs[0], node.outputs[0]]
    peaks = {
        name: (g.op("Max", *(g.op("ReduceMax", g.op("Abs", v), keepdims=0) for v in values)), "f4")
        for name, values in {"held": products, "unshrunk": unshrunk}.items()
    }
    monkeypatch.setattr(onnx_cpu, "serialized", lambda graph, _: g.serialize(peaks))
    found = onnx_cpu.Backend(network.setup).open(body).run(body.feed(plain_batch()))
    assert found["held"] < FP16_MAX / 4 < FP16_MAX < found["unshrunk"]
