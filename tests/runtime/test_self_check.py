"""The self-check, with the CPU standing in for a sound GPU and for faulty ones."""

import numpy as np
import pytest

from fastcloze import Engine, FastclozeError
from fastcloze.models.batch import Outputs
from fastcloze.models.bundles.bundle import PROBES
from fastcloze.runtime.backends import OutOfMemoryError
from fastcloze.runtime.network import Network
from fastcloze.runtime.self_check.comparison import require_same_results
from fastcloze.runtime.self_check.probes import read_probes
from tests.support.helpers import assert_same_rows, cloze_rows
from tests.support.internals import bundle_of, encoder_of, executor_of

EVERYTHING = Outputs(log_prob=True, top_k=2, layers=(1, 3))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "wanted",
    [
        EVERYTHING,
        Outputs(log_prob=True),
        Outputs(layers=(0,)),
        *(Outputs(layers=(0, 2), combine=how) for how in ("sum", "mean", "concat")),
    ],
)
def test_a_sound_device_passes(tiny_model, precision, wanted, sequences_run):
    engine = Engine(tiny_model, device="cpu", precision=precision)
    runner = executor_of(engine).runner(wanted)
    require_same_results(
        read_probes(bundle_of(engine).folder / PROBES),
        runner.network.setup,
        wanted,
        runner.run_together,
    )
    assert max(ids.shape[1] for ids in sequences_run) == encoder_of(engine).sizes.max_tokens


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("log_prob", lambda x: x + 0.01),
        ("log_prob", lambda x: x * np.nan),
        ("entropy", lambda x: x - 0.01),
        ("n_above", lambda x: x * 0),
        ("layer_3", lambda x: x * 0),
        ("layer_1", lambda x: x + 0.1),
    ],
)
def test_a_faulty_device_fails(tiny, name, spoil):
    runner = executor_of(tiny).runner(EVERYTHING)

    def faulty(batches):
        return [each | {name: spoil(each[name])} for each in runner.run_together(batches)]

    with pytest.raises(FastclozeError, match="failed the self-check"):
        require_same_results(
            read_probes(bundle_of(tiny).folder / PROBES), runner.network.setup, EVERYTHING, faulty
        )


def test_halving_after_out_of_memory_changes_no_score(tiny, tiny_model, monkeypatch):
    rows = cloze_rows(200)
    expected, run = tiny.score(rows), Network.run

    def cramped(network, batch, outputs, head_rows):
        if batch.ids.size > 40 or min(len(batch), head_rows) > 2:
            raise OutOfMemoryError
        return run(network, batch, outputs, head_rows)

    monkeypatch.setattr(Network, "run", cramped)
    engine = Engine(tiny_model, device="cpu", precision="fp32")
    assert_same_rows(engine.score(rows), expected)
    with pytest.raises(FastclozeError, match="out of memory for one sequence"):
        engine.score({"context": ["a " * 50 + "___ ."], "target": ["dog"]})


def test_a_non_finite_result_nulls_its_own_row_only(tiny, monkeypatch):
    run = Network.run

    def overflowing(network, batch, outputs, head_rows):
        results = run(network, batch, outputs, head_rows)
        results["log_prob"][:] += np.nan if batch.ids.shape[1] == 6 else 0
        return results

    monkeypatch.setattr(Network, "run", overflowing)
    found = tiny.score({"context": ["x", "a a ___ .", "a ___ ."], "target": ["dog"] * 3})
    assert found["status"].to_list() == ["no_blank", "non_finite", "ok"]
    assert found["surprisal_bits"].is_null().to_list() == [True, True, False]
