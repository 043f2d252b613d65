"""The head's reductions, against NumPy on the same log probabilities."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcloze import Engine, provenance
from fastcloze.models.batch import Batch, Outputs
from fastcloze.models.head import Distribution
from fastcloze.runtime.backends import onnx_cpu
from tests.support.checkpoints import VOCABULARY
from tests.support.internals import bundle_of, encoder_of, executor_of

SIZE = len(VOCABULARY)
RANKED = Outputs(log_prob=True, top_k=1)


def batch_of(targets_by_sequence):
    ids = np.array([[0, 5 + n, 4, 9, 2] for n in range(len(targets_by_sequence))], np.int32)
    token_index = np.repeat(np.arange(len(ids)) * 5 + 2, list(map(len, targets_by_sequence)))
    return Batch(ids, token_index, np.ones_like(token_index), np.concatenate(targets_by_sequence))


@settings(max_examples=25)
@given(counts=st.lists(st.integers(1, SIZE), min_size=1, max_size=6), head_rows=st.integers(1, 7))
def test_ranks_are_right_for_any_number_of_targets_and_any_slices(tiny, counts, head_rows):
    network, random = executor_of(tiny).runner(RANKED).network, np.random.default_rng(0)
    targets = [random.permutation(SIZE)[:count] for count in counts]
    found = network.run(batch_of(targets), RANKED, head_rows)
    every = batch_of([np.arange(SIZE)] * len(counts))
    table = network.run(every, Outputs(log_prob=True), head_rows)["log_prob"].reshape(-1, SIZE)
    expected = [(row > row[t]).sum() for row, own in zip(table, targets, strict=True) for t in own]
    assert found["n_above"].tolist() == expected


@pytest.mark.parametrize("top_k", [1, 2])
def test_the_entropy_in_numpy_and_in_the_graph(tiny, top_k):
    network = executor_of(tiny).runner(RANKED).network
    probs = np.random.default_rng(0).dirichlet(np.ones(network.architecture.n_logits), 3)
    graph = Distribution(network.architecture, network.weights)
    feed = {"log_probs": np.log(probs, dtype="f4"), "thresholds": np.zeros((3, 1), "f4")}
    found = onnx_cpu.Backend(network.setup).open(graph).run(feed | {"top_k": np.array([top_k])})
    assert found["entropy"] == pytest.approx(-(probs * np.log(probs)).sum(axis=1), abs=1e-5)


def test_many_targets_run_each_context_once_in_one_shard(small, sequences_run, tmp_path):
    words = [
        w for w in sorted(encoder_of(small).tokenizer.get_vocab()) if w.isascii() and w.isalpha()
    ]
    contexts = [f"The {word} was in the ___ today." for word in words[:6]]
    rows = {"context": np.repeat(contexts, 1000), "target": words[:1000] * 6}
    Engine(bundle_of(small).folder, device="cpu", precision="fp32", max_batch_tokens=64).score(
        rows, out=tmp_path
    )
    assert sum(map(len, sequences_run)) == 6
    assert len(provenance(tmp_path)) == 1
