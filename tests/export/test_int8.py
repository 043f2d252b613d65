"""int8 against plain transformers in fp32 (tests/reference), and against exact integer sums."""

import numpy as np
import onnxruntime as ort
import polars as pl
import pytest

from fastcloze import Engine, FastclozeError
from fastcloze.export import calibration
from fastcloze.export.cache import ModelSource
from fastcloze.models.int8 import (
    ActivationStatistics,
    Int8Builder,
    QuantizationParameters,
    quantize_matrix,
)
from fastcloze.models.weights import write_weights
from tests.support.causal_variants import largest_errors, open_network
from tests.support.checkpoints import CAUSAL_KINDS
from tests.support.helpers import ROOT, SMALL, cloze_rows, largest_difference, reference


@pytest.fixture(scope="module")
def engine():
    return Engine(SMALL, device="cpu", precision="int8")


def errors_bits(engine, model):
    expected = pl.DataFrame(reference("scores")[model])
    found = engine.score(expected.select("context", "target"))
    return (found["surprisal_bits"] - expected["l2r"]).abs() / expected["n_pieces"]


def test_a_real_model_stays_close_to_transformers(engine):
    errors = errors_bits(engine, SMALL)
    assert 0.001 < errors.mean() < 0.1
    assert errors.max() < 0.5


@pytest.mark.parametrize("kind", ["roberta", "modernbert"])
def test_other_architectures_stay_close_to_transformers(checkpoint, kind):
    assert 0.001 < errors_bits(Engine(checkpoint(kind), precision="int8"), kind).mean() < 0.15


def test_a_score_does_not_depend_on_its_batch(engine):
    rows = cloze_rows(40, longest=5)
    alone = [engine.score(row)["surprisal_bits"][0] for row in rows.iter_slices(1)]
    assert largest_difference(engine.score(rows)["surprisal_bits"], alone) < 1e-3


@pytest.mark.parametrize("kind", CAUSAL_KINDS)
def test_causal_sequences_and_trees_stay_close_to_transformers(checkpoint, kind):
    in_scores, in_vectors = largest_errors(open_network(checkpoint(kind), "int8"), kind)
    # Gemma's norms double every value here, and the others' wide heads have larger scores.
    limit = 0.75 if "gemma" in kind else 0.3
    assert 0.001 < in_scores < limit
    assert in_vectors < limit


@pytest.mark.parametrize("bos", [True, False])
def test_a_causal_score_does_not_depend_on_its_batch(checkpoint, bos):
    engine = Engine(checkpoint("llama"), precision="int8", self_check=False)
    rows = cloze_rows(30, longest=6).filter(~pl.col("context").str.starts_with("[MASK]"))
    alone = [engine.score(row, bos=bos)["surprisal_bits"][0] for row in rows.iter_slices(1)]
    assert largest_difference(engine.score(rows, bos=bos)["surprisal_bits"], alone) < 1e-3


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "qwen2"])
def test_a_causal_score_does_not_depend_on_the_threads(checkpoint, kind):
    engines = (Engine(checkpoint(kind), precision="int8", threads=n) for n in (1, 8))
    alone, shared = (engine.score(cloze_rows(120))["surprisal_bits"] for engine in engines)
    assert largest_difference(alone, shared) < 1e-4


def test_gpt2_scores_a_row_alike_alone_and_in_a_tree():
    """A real model is needed: only there does a change in the last bit grow through the layers."""
    engine = Engine("openai-community/gpt2", precision="int8", self_check=False)
    rows = cloze_rows(12).filter(~pl.col("context").str.starts_with("[MASK]")).drop("target")
    rows = rows.join(pl.DataFrame({"target": ["hummingbird", "old door"]}), how="cross")
    alone = [engine.score(row)["surprisal_bits"][0] for row in rows.iter_slices(1)]
    assert largest_difference(engine.score(rows)["surprisal_bits"], alone) < 1e-4


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_causal_models_first_token_is_exact_whichever_token_it_is(checkpoint, kind):
    texts = [f"<strong>{word}</strong> saw <strong>a</strong>" for word in ("the", "a", "bird")]
    exact, rounded = (
        Engine(checkpoint(kind), precision=name, self_check=False)
        .embed(texts, bos=False)["layer_3"]
        .to_numpy()
        for name in ("fp32", "int8")
    )
    assert largest_difference(rounded[::2], exact[::2]) < 1e-4
    assert 1e-3 < largest_difference(rounded[1::2], exact[1::2]) < 0.25


@pytest.mark.parametrize("n_tokens", [1, 7])
def test_the_largest_inputs_do_not_saturate_on_this_cpu(tmp_path, n_tokens):
    """Without VNNI, plain 8-bit weights fail this: sums of two products are clipped to 16 bits."""
    random = np.random.default_rng(0)
    weight = random.uniform(-0.2, 1, (201, 48)) * random.choice([-1, 1], 48)
    unrotated = QuantizationParameters(None, None, np.eye(1, dtype=np.float32))
    channels = ActivationStatistics(np.zeros(201, np.float32), np.ones(201))
    tensors = quantize_matrix(weight.astype(np.float32), unrotated, channels)
    levels = tensors["bytes"].astype(np.int64)
    assert np.abs(levels[:-1:2] + levels[1::2]).max() in {127, 128}

    weights = write_weights(tmp_path, "int8", ((f"w.{n}", t) for n, t in tensors.items()))
    g = Int8Builder(weights)
    y, _ = g.matmul(g.input("x", np.float32, ["tokens", 201]), "w")
    (tmp_path / "g.onnx").write_bytes(g.serialize({"y": (y, np.float32)}))
    session = ort.InferenceSession(tmp_path / "g.onnx", providers=["CPUExecutionProvider"])
    x = np.full((n_tokens, 201), 127, np.float32)  # Level 255, at a step of 1.
    expected = 127 * levels.sum(axis=0) * tensors["scales"]
    np.testing.assert_allclose(session.run(None, {"x": x})[0][-1], expected, rtol=1e-5)


def test_an_int8_bundle_stands_alone_and_is_not_calibrated_again(engine, tmp_path, monkeypatch):
    rows = cloze_rows(10)
    expected = engine.score(rows)["surprisal_bits"]
    bundle = ModelSource(SMALL).export(tmp_path / "bundle", ["int8"])
    assert bundle.precisions == ["fp32", "int8"]  # Its error is measured wherever it runs.
    monkeypatch.delattr(calibration, "_activation_statistics")
    for again in Engine(bundle.folder, precision="int8"), Engine(SMALL, precision="int8"):
        assert largest_difference(again.score(rows)["surprisal_bits"], expected) < 1e-3
        assert again.precision == "int8"


def test_a_bundle_for_bf16_holds_the_fp32_weights(tiny_model, tmp_path):
    assert ModelSource(str(tiny_model)).export(tmp_path / "b", ["bf16"]).precisions == ["fp32"]


def test_a_traced_model_is_refused():
    with pytest.raises(FastclozeError, match="direct route, which int8 needs"):
        Engine(ROOT / "tests" / "stored" / "v1" / "traced", precision="int8").score(cloze_rows(2))


def test_no_calibration_sentence_is_held_out():
    held_out = (ROOT / "fastcloze/runtime/self_check/held_out.txt").read_text("utf-8")
    text = (ROOT / "fastcloze/export/calibration.txt").read_text("utf-8")
    lines = held_out.replace("[", "").replace("]", "").splitlines()
    assert lines
    assert not [line for line in lines if line in text]
