"""The bodies that a GPU runs, whose branches the host decides, give the right numbers on the
CPU."""

import numpy as np
import pytest

from fastcloze.models.batch import Batch, Outputs
from fastcloze.models.graph import Body
from fastcloze.runtime.backends import onnx_cpu
from fastcloze.runtime.backends.onnx_cuda import _SessionsByKind
from tests.support.causal_variants import VARIANTS, largest_errors, open_network, write_variant
from tests.support.checkpoints import write_checkpoint


def decide_on_the_host(monkeypatch):
    """Make the CPU open bodies as CUDA does, and give a list that collects them."""
    plain_open, opened = onnx_cpu.Backend.open, []

    def open_by_kind(backend, graph, concurrent_batches=1):
        def open_one(unbranched, is_short):
            opened.append(unbranched.true_conditions)
            return plain_open(backend, unbranched)

        if isinstance(graph, Body):
            return _SessionsByKind(graph, open_one, frozenset())
        return plain_open(backend, graph)

    monkeypatch.setattr(onnx_cpu.Backend, "open", open_by_kind)
    return opened


@pytest.mark.parametrize("long", [False, True])
def test_rows_and_trees_past_a_window_match_transformers(tmp_path, monkeypatch, long):
    folder = write_variant(tmp_path / "m", "gemma3_text", max_position_embeddings=4096)
    network, opened = open_network(folder), decide_on_the_host(monkeypatch)
    assert max(largest_errors(network, "gemma3_text", long=long)) < 0.001
    last = ("is_long",) if long else ()
    assert opened == [(), ("is_cut", *last), ("is_tree", "is_cut", *last)]


@pytest.mark.parametrize("name", [name for name in VARIANTS if "yarn" not in name])
def test_biases_and_sums_that_go_into_the_norms_match_transformers(tmp_path, monkeypatch, name):
    """A GPU's fp16 layers are written so. In fp32, a misplaced bias cannot hide in the rounding."""
    write = Body.write

    def fused(body, g):
        g.fuses_sums = True
        written.append(g.graph)
        return write(body, g)

    written, network = [], open_network(write_variant(tmp_path / "m", name))
    monkeypatch.setattr(onnx_cpu, "serialized", lambda graph, _: graph.serialize())
    monkeypatch.setattr(Body, "write", fused)
    assert max(largest_errors(network, name)) < 0.001
    assert any(node.op_type.startswith("Skip") for node in written[0])


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "qwen2", "gemma2"])
def test_a_gpus_fp16_layers_are_as_close_to_transformers_as_the_plain_ones(
    tmp_path, monkeypatch, name
):
    folder = write_variant(tmp_path / "m", name)
    plain = largest_errors(open_network(folder, "fp16"), name)
    decide_on_the_host(monkeypatch)
    assert max(largest_errors(open_network(folder, "fp16"), name)) < 2 * max(plain) < 0.1


def test_modernbert_matches_its_body_with_branches(tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path / "m", "modernbert", max_position_embeddings=1100)

    def scores():
        network, at = open_network(folder), np.array([3])
        rows = (np.arange(length, dtype=np.int32)[None] % 50 for length in (8, 100, 1100))
        batches = (Batch(ids, at, np.ones_like(at), at) for ids in rows)
        return [network.run(batch, Outputs(log_prob=True))["log_prob"][0] for batch in batches]

    expected, opened = scores(), decide_on_the_host(monkeypatch)
    assert scores() == pytest.approx(expected, abs=1e-5)
    assert opened == [(), ("is_beyond_reach",), ("is_long", "is_beyond_reach")]
