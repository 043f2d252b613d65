"""What commit 5581cae wrote opens or resumes, and agrees with plain transformers."""

import json
import shutil
from contextlib import nullcontext

import pyarrow.parquet as pq
import pytest

from fastcloze import Engine, FastclozeError, provenance, scan
from tests.support.helpers import ROOT, largest_difference, shard_states
from tests.support.stored_runs import CAUSAL, FINISHED, MASKED, RUNS

STORED = ROOT / "tests/stored/5581cae"
EXPECTED = json.loads((STORED / "expected.json").read_text())
BERT, GPT2 = EXPECTED["bert"], EXPECTED["gpt2"]
SURPRISALS = {
    "score": [row["target"] for row in BERT],
    "words-by": [bits for row in GPT2 for bits in row["words"]],
    "per-token": [bits for row in GPT2 for bits in row["tokens"]],
    "per-text": [row["text"] for row in BERT],
    "models": [row["target"] for row in BERT + GPT2],
}
FP32_BITS, INT8_BITS = 0.001, 0.1


@pytest.fixture(autouse=True)
def _beside_the_bundles(monkeypatch):
    monkeypatch.chdir(STORED)


@pytest.fixture
def resume(tmp_path):
    """Finish a copy of an unfinished run, and make sure that its shards are left as they were."""

    def finish(name):
        out = shutil.copytree(STORED / "unfinished" / name, tmp_path / name)
        before = shard_states(out)
        result = RUNS[name](out)
        assert before
        assert before.items() < shard_states(out).items()
        return result

    return finish


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_opens_and_is_not_computed_again(name, tmp_path):
    out = shutil.copytree(STORED / "finished" / name, tmp_path / name)
    before, found = shard_states(out), scan(out).collect()
    assert largest_difference(found["surprisal_bits"], SURPRISALS[name]) < FP32_BITS
    assert RUNS[name](out).equals(found)
    assert shard_states(out) == before


@pytest.mark.parametrize("name", SURPRISALS)
def test_unfinished_surprisals_resume(name, resume):
    with pytest.raises(FastclozeError, match="unfinished"):
        scan(STORED / "unfinished" / name)
    assert largest_difference(resume(name)["surprisal_bits"], SURPRISALS[name]) < FP32_BITS


def test_unfinished_predictions_resume(resume):
    found = resume("predict")
    assert found["row", "rank"].rows() == [(row, rank) for row in range(6) for rank in (1, 2, 3)]
    best = [pair for row in BERT for pair in sorted(row["blank"].items(), key=lambda p: p[1])[:3]]
    assert found["word"].to_list() == [word for word, _ in best]
    assert largest_difference(found["surprisal_bits"], [bits for _, bits in best]) < FP32_BITS


def test_unfinished_vectors_resume(resume):
    found = resume("embed")["layer_2"].to_list()
    assert largest_difference(found, [row["vector"] for row in BERT]) < 1e-3


def test_unfinished_choices_resume(resume, tmp_path):
    assert [report.resumed_rows for report in resume("choose").reports] == [3]
    (shards,) = (tmp_path / "choose/scores").iterdir()
    expected = [row[option] for row in GPT2 for option in ("target", "other")]
    assert largest_difference(scan(shards).collect()["surprisal_bits"], expected) < FP32_BITS


def test_the_models_of_a_folder_keep_their_names():
    assert scan("finished/models").collect()["model"].to_list() == [MASKED] * 6 + [CAUSAL] * 6


def test_an_int8_bundle_runs_on_its_own_weights():
    engine = Engine(STORED / CAUSAL, device="cpu", precision="int8")
    found = engine.score("rows.csv")["surprisal_bits"]
    assert 1e-4 < largest_difference(found, [row["target"] for row in GPT2]) < INT8_BITS
    assert engine.weights["int8"].path.parent == STORED / CAUSAL


@pytest.mark.parametrize(
    ("model", "method", "text", "options", "reason"),
    [
        (CAUSAL, "predict", "a dog saw the___", {}, "a blank that touches its text"),
        (CAUSAL, "predict", "the dog`", {}, "ended some words wrongly"),
        (MASKED, "score", "a dog___ saw", {"target": False}, "a stand-in word"),
        (CAUSAL, "predict", "a dog saw the ___", {}, None),
    ],
)
def test_shards_of_rules_3_are_refused_only_if_their_scores_would_change(
    model, method, text, options, reason, tmp_path
):
    run = getattr(Engine(model, device="cpu"), method)
    expected = run({"context": [text]}, out=tmp_path, **options).collect()
    (shard,) = tmp_path.glob("part-*")
    footer = json.dumps(provenance(tmp_path)[0] | {"rules": 3})
    pq.write_table(pq.read_table(shard).replace_schema_metadata({"fastcloze": footer}), shard)
    with pytest.raises(FastclozeError, match=reason) if reason else nullcontext():
        assert run({"context": [text]}, out=tmp_path, **options).collect().equals(expected)
