"""What the releases wrote still opens, whole. Never write the files in stored/ again.

v1 is from commit 9ca3d5d. v2 and v3 hold the first bundles of those format versions, and each other
folder is named for its commit. The expected values are from plain transformers.
"""

import json
import shutil

import polars as pl
import pytest

from fastcloze import Engine, FastclozeError, provenance, scan
from tests.support.checkpoints import write_checkpoint
from tests.support.comparisons import assert_scores_match, assert_vectors_match
from tests.support.helpers import (
    ROOT,
    assert_same_rows,
    cloze_rows,
    fastcloze,
    largest_difference,
    reference,
    shard_states,
    state_of,
)
from tests.support.internals import bundle_of, weights_of
from tests.support.stored_runs import CAUSAL, COMMANDS, MASKED, write_small_checkpoint

STORED = ROOT / "tests/stored"
EXPECTED = json.loads((STORED / "inputs/expected.json").read_text())
BERT, GPT2 = EXPECTED["bert"], EXPECTED["gpt2"]
SURPRISALS = {
    "score": [row["target"] for row in BERT],
    "words-by": [bits for row in GPT2 for bits in row["words"]],
    "per-token": [bits for row in GPT2 for bits in row["tokens"]],
    "models": [row["target"] for row in BERT + GPT2],
}
TARGETS = {MASKED: SURPRISALS["score"], CAUSAL: [row["target"] for row in GPT2]}
TABLES = {"prime": "trials.parquet", "similarity": "pairs.parquet", "choose": "choices.parquet"}
RELEASES = ["v1", "dee1f87", "5581cae", "b116dd8"]
FP32_BITS, FP16_BITS, INT8_BITS = 0.001, 0.05, 0.1


def stored(pattern):
    paths = sorted(STORED.glob(pattern))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda p: str(p.relative_to(STORED)))


def run_again(release, name, out, monkeypatch, *flags, ok=True):
    monkeypatch.chdir(STORED / release)
    command = ["bundle" if (release, part) == ("v1", MASKED) else part for part in COMMANDS[name]]
    return fastcloze(*command, "--device=cpu", "--out", out, *flags, ok=ok)


@pytest.mark.parametrize("name", SURPRISALS)
def test_finished_shards_open_whole(name):
    paths = [path for path in STORED.glob(f"*/finished/{name}") if path.parts[-3] != "v1"]
    assert len(paths) >= 2
    for path in paths:
        found = scan(path).collect()
        assert largest_difference(found["surprisal_bits"], SURPRISALS[name]) < FP32_BITS
        if name == "models":
            assert found["model"].to_list() == [MASKED] * 6 + [CAUSAL] * 6


@pytest.mark.parametrize("release", RELEASES[1:])
def test_finished_vectors_and_choices_open_whole(release):
    vectors = scan(STORED / release / "finished/vectors.parquet").collect()["layer_2"].to_list()
    assert largest_difference(vectors, [row["vector"] for row in BERT]) < 1e-3
    (shards,) = (STORED / release / "finished/choose/scores").iterdir()
    expected = [row[option] for row in GPT2 for option in ("target", "other")]
    assert largest_difference(scan(shards).collect()["surprisal_bits"], expected) < FP32_BITS
    assert provenance(shards)[0]["command"] == "choose"


def test_the_first_releases_shards_and_bundle_open_whole():
    expected = [row["l2r"] for row in reference("scores")["bert"][:6]]
    engine = Engine(STORED / "v1/bundle", device="cpu")
    for found in scan(STORED / "v1/shards").collect(), engine.score(STORED / "v1/rows.csv"):
        assert largest_difference(found["surprisal_bits"], expected) < FP16_BITS


@pytest.mark.parametrize("name", ["score", "vectors.parquet"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_finished_run_is_left_as_it_is_by_its_command(release, name, tmp_path, monkeypatch):
    shutil.copytree(STORED / release / "finished", tmp_path, dirs_exist_ok=True)
    before, done = state_of(tmp_path), run_again(release, name, tmp_path / name, monkeypatch)
    assert f"All 6 {'words' if name == 'vectors.parquet' else 'rows'} were already" in done.stderr
    assert "The scoring rules have changed since" in done.stderr
    assert state_of(tmp_path) == before


@pytest.mark.parametrize(
    ("release", "name"),
    [
        (release, name)
        for release in RELEASES
        for name in TABLES
        if (release, name) != ("v1", "choose")
    ],
)
def test_a_finished_study_is_summarised_again_from_its_scores(release, name, tmp_path, monkeypatch):
    out = shutil.copytree(STORED / release / "finished" / name, tmp_path / name)
    shards, released = shard_states(out), pl.read_parquet(out / TABLES[name])
    assert "were already done" in run_again(release, name, out, monkeypatch).stderr
    assert shard_states(out) == shards
    found = pl.read_parquet(out / TABLES[name])
    names = [name for name in released.columns if name != "model"]  # It is now named as given.
    released = released.cast(dict(found.schema))  # The user's columns of numbers were text.
    assert_same_rows(found[names], released[names], 1e-6)
    assert list(out.glob("*.png"))


@pytest.mark.parametrize(
    ("release", "name"),
    [
        ("v1", "prime"),
        *(("5581cae", n) for n in ("score", "models", "choose")),
        ("b116dd8", "score"),
    ],
)
def test_an_unfinished_run_of_other_rules_is_refused_untouched(
    release, name, tmp_path, monkeypatch
):
    out = shutil.copytree(STORED / release / "unfinished" / name, tmp_path / name)
    before, refused = state_of(out), run_again(release, name, out, monkeypatch, ok=False)
    assert "Finish it with that release, choose another --out, or add --overwrite" in refused.stderr
    assert state_of(out) == before
    run_again(release, name, out, monkeypatch, "--overwrite")
    assert not list(out.rglob("INCOMPLETE"))


def test_no_model_joins_a_finished_run_of_other_rules(tiny_model, tmp_path, monkeypatch):
    out = shutil.copytree(STORED / "b116dd8/finished/models", tmp_path / "out")
    before = state_of(out)
    refused = run_again("b116dd8", "models", out, monkeypatch, "--models", tiny_model, ok=False)
    assert "whose scoring rules differ" in refused.stderr
    assert state_of(out) == before


@stored("*/*-bundle")
def test_a_bundle_gives_the_scores_of_its_checkpoint(path):
    found = Engine(path, device="cpu", precision="fp32").score(STORED / "inputs/rows.csv")
    assert largest_difference(found["surprisal_bits"], TARGETS[path.name]) < FP32_BITS


@stored("*/*-bundle/weights.int8.bin")
def test_an_int8_bundle_runs_on_its_own_weights(path):
    engine = Engine(path.parent, precision="int8")
    found = engine.score(STORED / "inputs/rows.csv")["surprisal_bits"]
    assert 1e-4 < largest_difference(found, TARGETS[path.parent.name]) < INT8_BITS
    assert weights_of(engine).path == path


def test_a_bundle_from_optimum_runs_without_pytorch():
    bundle, expected = STORED / "v1/traced", reference("traced")
    engine, half = (Engine(bundle, device="cpu", precision=p) for p in ("fp32", "fp16"))
    assert_scores_match(engine, expected["scores"])
    assert_vectors_match(engine, expected["vectors"])
    found, exact = (e.score(cloze_rows(30))["surprisal_bits"] for e in (half, engine))
    assert 0 < largest_difference(found, exact) < FP16_BITS


@pytest.mark.parametrize("bundle", ["v1/bundle", f"b116dd8/{MASKED}", f"b116dd8/{CAUSAL}"])
def test_a_checkpoint_keeps_the_fingerprint_by_which_its_studies_know_it(bundle, tmp_path):
    manifest = json.loads((STORED / bundle / "bundle.json").read_text())
    write = write_checkpoint if bundle == "v1/bundle" else write_small_checkpoint
    engine = Engine(write(tmp_path / "model", manifest["model_type"]), device="cpu")
    assert bundle_of(engine).fingerprint == manifest["fingerprint"]


def test_int8_shards_of_another_calibration_draw_a_warning(tmp_path, caplog):
    rows = STORED / "inputs/rows.csv"
    Engine(STORED / "dee1f87" / MASKED, precision="int8").score(rows, out=tmp_path, shard_rows=3)
    (tmp_path / "part-000001.parquet").unlink()
    Engine(STORED / "v2" / MASKED, precision="int8").score(rows, out=tmp_path)
    assert "other int8 weights" in caplog.text


def test_a_newer_format_is_refused(tmp_path):
    bundle = shutil.copytree(STORED / "v3" / MASKED, tmp_path / "bundle")
    manifest = json.loads((bundle / "bundle.json").read_text())
    (bundle / "bundle.json").write_text(json.dumps(manifest | {"format_version": 4}))
    with pytest.raises(FastclozeError, match="written by a newer fastcloze"):
        Engine(bundle)
