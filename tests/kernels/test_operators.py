"""The library inside ONNX Runtime: whole models against plain transformers (tests/reference)."""

import numpy as np
import polars as pl
import pytest

from fastcloze import Engine, FastclozeError, kernels, provenance
from fastcloze.export.cache import ModelSource
from fastcloze.models.weights import write_weights
from fastcloze.runtime.backends import onnx_cpu
from tests.support.causal_variants import VARIANTS, largest_errors, open_network, write_variant
from tests.support.checkpoints import KINDS
from tests.support.helpers import ROOT, SMALL, cloze_rows, largest_difference, reference
from tests.support.internals import encoder_of

pytestmark = pytest.mark.skipif(bool(kernels.why_unavailable()), reason="no kernels are built")


@pytest.mark.parametrize("model", [*KINDS, SMALL])
def test_masked_models_stay_close_to_transformers(checkpoint, model):
    expected = pl.DataFrame(reference("scores")[model])
    engine = Engine(checkpoint(model) if model in KINDS else model, precision="int16")
    found = engine.score(expected.select("context", "target"))
    errors = (found["surprisal_bits"] - expected["l2r"]).abs() / expected["n_pieces"]
    assert 1e-5 < errors.mean() < 0.002
    assert errors.max() < 0.01
    assert largest_difference(found["entropy_bits"], expected["entropy_bits"]) < 0.01


@pytest.mark.parametrize("name", VARIANTS)
def test_causal_sequences_and_trees_stay_close_to_transformers(tmp_path, name):
    in_scores, in_vectors = largest_errors(
        open_network(write_variant(tmp_path / "m", name), "int16"), name
    )
    assert 1e-5 < in_scores < 0.01
    assert in_vectors < 0.01


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_score_depends_on_neither_its_batch_nor_the_threads(checkpoint, kind):
    rows = cloze_rows(60)
    one, many = (Engine(checkpoint(kind), precision="int16", threads=n) for n in (1, 5))
    alone = [one.score(row)["surprisal_bits"][0] for row in rows[:10].iter_slices(1)]
    assert largest_difference(many.score(rows)["surprisal_bits"][:10], alone) < 1e-5


@pytest.mark.parametrize("odd", [np.nan, np.inf])
@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_a_value_that_is_not_finite_gives_its_status(checkpoint, tmp_path, monkeypatch, kind, odd):
    """An export refuses such a weight, so it is put in afterwards, at the last position."""
    tensors = dict(open_network(checkpoint(kind)).weights.tensors())
    next(table for name, table in tensors.items() if "positions" in name)[-2:, 5] = odd
    spoiled = write_weights(tmp_path, "fp32", tensors.items())
    monkeypatch.setattr(ModelSource, "weights", lambda *_: spoiled)
    engine = Engine(checkpoint(kind), precision="int16", self_check=False)
    found = [
        engine.score({"context": f"{'a ' * n}___", "target": "dog"}, as_written=True)
        for n in (100, 1)
    ]
    assert pl.concat(found)["status"].to_list() == ["non_finite", "ok"]


def test_each_matrix_is_packed_once_however_often_the_graphs_are_opened(tiny_model, monkeypatch):
    packed, pack = [], onnx_cpu.pack_matrix
    monkeypatch.setattr(onnx_cpu, "pack_matrix", lambda *a: packed.append(a[-1]) or pack(*a))
    engine = Engine(tiny_model, precision="int16", threads=2)
    engine.score(cloze_rows(1))
    engine.score(cloze_rows(2000), layers="all")
    engine.embed(["a <strong>dog</strong>"])
    assert len(packed) == len(set(packed)) == 6 * encoder_of(engine).sizes.n_layers + 2


def test_shards_record_the_precision_its_check_and_its_error(tiny, tiny_model, tmp_path):
    tiny.score(cloze_rows(3))  # The graphs of fp32, which read the same weights, are now cached.
    Engine(tiny_model, precision="int16").score(cloze_rows(3), out=tmp_path)
    (footer,) = provenance(tmp_path)
    assert (footer["precision"], footer["self_check"]) == ("int16", "passed")
    assert 1e-5 < footer["precision_error"]["mean_bits"] < 0.002
    with pytest.raises(FastclozeError, match="precision"):
        tiny.score(cloze_rows(3), out=tmp_path)


def test_the_self_check_catches_a_faulty_kernel(tiny_model, monkeypatch):
    pack = onnx_cpu.pack_matrix
    monkeypatch.setattr(onnx_cpu, "pack_matrix", lambda *a: pack(*a[:2], a[2].replace("1.", "0.")))
    with pytest.raises(FastclozeError, match="int16 on cpu failed the self-check"):
        Engine(tiny_model, precision="int16").score(cloze_rows(3))


def test_a_traced_model_is_refused():
    with pytest.raises(FastclozeError, match="direct route, which int16 needs"):
        Engine(ROOT / "tests/stored/v1/traced", precision="int16").score(cloze_rows(2))
