"""How the cores are shared among batches. No time is measured here."""

import numpy as np
import pytest

from fastcloze import Engine
from fastcloze.models.architectures.base import Sizes
from fastcloze.runtime.backends import onnx_cpu
from fastcloze.runtime.backends.onnx_cpu import CAN_FLUSH, denormals_flushed
from fastcloze.runtime.batching import thread_layouts
from tests.support.helpers import assert_same_rows, cloze_rows
from tests.support.internals import executor_of

BERT = Sizes(12, 768, 12, 3072, 30_522, 512)
SHARD = [(400, length) for length in range(10, 21)]


def best(shapes, n_cores, free_gb=256):
    fitting = thread_layouts(shapes, n_cores, BERT, free_gb << 30, 2048, is_asked=False)
    return min(fitting, key=lambda split: split.time).concurrent_batches


def test_many_short_rows_get_a_batch_for_each_core():
    assert [best(SHARD, n_cores) for n_cores in (1, 2, 6, 16)] == [1, 2, 6, 16]
    assert best([(40_000, 16)], 64) == 64


def test_one_sequence_gets_all_the_cores():
    assert best([(1, 500)], 64) == best([(1, 12)], 2) == 1


def test_little_free_memory_allows_fewer_batches_at_once():
    assert 1 == best(SHARD, 16, free_gb=0) < best(SHARD, 16, free_gb=2) < 16


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_batches_at_once_share_one_session_and_change_no_result(checkpoint, kind):
    rows, engine = cloze_rows(1500, longest=30), Engine(checkpoint(kind), device="cpu", threads=2)
    few = engine.score(rows[:3])
    network = executor_of(engine)._runner.network
    assert network.concurrent_batches == 1
    many = engine.score(rows)
    assert (
        network.concurrent_batches,
        [type(g).__name__ for g in network.sessions].count("Body"),
    ) == (2, 1)
    assert_same_rows(many[:3], few)


@pytest.mark.skipif(not CAN_FLUSH, reason="only for Linux on x86-64")
def test_denormals_are_flushed_only_while_a_model_runs(tiny):
    def halved_least_normal():
        return float(np.finfo(np.float32).tiny * np.float32(0.5))

    with denormals_flushed():
        inside = halved_least_normal()
    tiny.score(cloze_rows(2))
    assert (inside, halved_least_normal()) == (0, 2.0**-127)


@pytest.mark.parametrize(("n_rows", "concurrent_batches"), [(3, 1), (400, 2)])
def test_a_model_is_first_opened_for_the_split_that_its_input_needs(
    tiny_model, monkeypatch, n_rows, concurrent_batches
):
    opened, real = [], onnx_cpu.Backend.open
    monkeypatch.setattr(onnx_cpu.Backend, "open", lambda b, g, n: opened.append(n) or real(b, g, n))
    engine = Engine(tiny_model, device="cpu", threads=2)
    opened.clear()  # The export may have run it too.
    engine.score(cloze_rows(n_rows), surprisal_only=True)
    assert opened == [concurrent_batches] * 2  # The layers and the head, once each.
