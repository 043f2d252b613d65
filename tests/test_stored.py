"""What a released fastcloze wrote still opens. Never write the files in stored/ again."""

import json
import shutil

import pytest

from fastcloze import Engine, provenance, scan
from tests.support.comparisons import assert_scores_match, assert_vectors_match
from tests.support.helpers import ROOT, cloze_rows, largest_difference, reference

STORED = ROOT / "tests/stored"
# From plain transformers, for the smaller checkpoints of the bundles in dee1f87/ and v2/.
LATER = json.loads((STORED / "dee1f87/expected.json").read_text())
LATER_ROWS = STORED / "dee1f87/rows.csv"
INT8_BITS = 0.1
EXPECTED = [row["l2r"] for row in reference("scores")["bert"][:6]]
FP16_BITS = 0.05


def test_shards_open_and_resume_with_their_bundle(tmp_path):
    stored = STORED / "v1"
    found = scan(stored / "shards").collect()
    assert largest_difference(found["surprisal_bits"], EXPECTED) < FP16_BITS

    out = shutil.copytree(stored / "shards", tmp_path / "shards")
    (out / "part-000001.parquet").unlink()
    resumed = Engine(stored / "bundle", device="cpu").score(stored / "rows.csv", out=out).collect()
    assert resumed.schema == found.schema
    assert largest_difference(resumed["surprisal_bits"], EXPECTED) < FP16_BITS


def test_a_bundle_from_optimum_runs_without_pytorch():
    bundle, stored = ROOT / "tests" / "stored" / "v1" / "traced", reference("traced")
    engine, half = (Engine(bundle, device="cpu", precision=p) for p in ("fp32", "fp16"))
    assert_scores_match(engine, stored["scores"])
    assert_vectors_match(engine, stored["vectors"])
    found, expected = (e.score(cloze_rows(30))["surprisal_bits"] for e in (half, engine))
    assert 0 < largest_difference(found, expected) < 0.05


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
@pytest.mark.parametrize("version", ["dee1f87", "v2"])
def test_an_int8_bundle_runs_on_its_own_weights(version, kind):
    engine = Engine(STORED / version / f"{kind}-bundle", precision="int8")
    found = engine.score(LATER_ROWS)["surprisal_bits"]
    assert 1e-4 < largest_difference(found, LATER[kind]["target"]) < INT8_BITS
    assert engine.weights["int8"].path.parent == engine.bundle.folder


@pytest.mark.parametrize(("version", "is_new"), [("dee1f87", False), ("v2", True)])
def test_an_int8_run_resumes_and_warns_if_its_weights_were_made_anew(
    version, is_new, tmp_path, caplog
):
    out = shutil.copytree(STORED / "dee1f87/unfinished/int8", tmp_path / "out")
    engine = Engine(STORED / version / "bert-bundle", precision="int8")
    found = engine.score(LATER_ROWS, out=out).collect()["surprisal_bits"]
    assert largest_difference(found, LATER["bert"]["target"]) < INT8_BITS
    assert ("other int8 weights" in caplog.text) == is_new
    assert ("begun without the compiled kernels" in caplog.text) == (not is_new)
    recorded = [footer.get("weights_checksum") for footer in provenance(out)]
    assert recorded == [None, engine.weights["int8"].checksum]
