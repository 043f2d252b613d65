"""A reduced precision says what it costs, and is refused where it is poor."""

import re
from dataclasses import replace

import polars as pl
import pytest

from fastcloze import Engine, FastclozeError, provenance
from fastcloze.models.precisions import PRECISIONS
from fastcloze.runtime.device import Device
from fastcloze.runtime.self_check import accuracy
from tests.support.checkpoints import write_checkpoint
from tests.support.helpers import SMALL, assert_same_rows, cloze_rows
from tests.support.internals import bundle_of

ROWS = cloze_rows(5)


def test_the_stated_error_is_that_of_the_held_out_sentences(small, tmp_path, caplog):
    half = Engine(SMALL, device="cpu", precision="fp16")
    half.score(ROWS, out=tmp_path)
    (footer,) = provenance(tmp_path)
    parts = [re.split(r"[][]", line) for line in accuracy.HELD_OUT.read_text().splitlines()]
    rows = pl.DataFrame({"context": f"{a}___{b}", "target": word} for a, word, b in parts)
    errors = (half.score(rows)["surprisal_bits"] - small.score(rows)["surprisal_bits"]).abs()
    assert footer["precision_error"]["mean_bits"] == pytest.approx(errors.mean(), rel=0.15)
    assert footer["self_check"] == "passed"
    assert caplog.text.count("fp16 moves the scores") == 1


@pytest.fixture
def poor_fp16(monkeypatch):
    monkeypatch.setitem(PRECISIONS, "fp16", replace(PRECISIONS["fp16"], max_mean_error_bits=1e-9))


def test_a_poor_precision_that_was_asked_for_is_refused(tiny_model, poor_fp16, tmp_path):
    with pytest.raises(FastclozeError, match=r'over the limit.*precision="fp32"'):
        Engine(tiny_model, device="cpu", precision="fp16").score(ROWS, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_poor_default_precision_gives_way_to_tf32(
    tiny, tiny_model, poor_fp16, monkeypatch, caplog
):
    monkeypatch.setattr(Device, "precision", "fp16")
    engine = Engine(tiny_model, device="cpu")
    assert_same_rows(engine.score(ROWS), tiny.score(ROWS), 1e-5)
    assert (engine.precision, "goes on in tf32" in caplog.text) == ("tf32", True)


def test_every_token_of_the_sentences_counts_for_a_causal_model(tmp_path, caplog):
    model = write_checkpoint(tmp_path / "model", "llama", max_position_embeddings=128)
    half = Engine(model, device="cpu", precision="fp16")
    half.score(ROWS, out=tmp_path / "out")
    lines = re.sub(r"[][]", "", accuracy.HELD_OUT.read_text()).splitlines()
    found, expected = (
        engine.words(lines, per_token=True)["surprisal_bits"]
        for engine in (half, Engine(model, device="cpu", precision="fp32"))
    )
    error = provenance(tmp_path / "out")[0]["precision_error"]
    assert error["n_tokens"] == sum(map(len, bundle_of(half).load_tokenizer().encode_batch(lines)))
    assert error["max_bits"] == pytest.approx((found - expected).abs().max(), rel=0.2)
    assert "at most" not in caplog.text


def test_a_precision_of_the_cpu_is_refused_on_a_gpu(tiny_model):
    with pytest.raises(FastclozeError, match="is for the CPU"):
        Engine(tiny_model, device="cuda", precision="int8")
