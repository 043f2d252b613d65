"""What a released fastcloze wrote still opens. Never write the files in stored/ again."""

import shutil

import pytest

from fastcloze import Engine, scan
from tests.support.comparisons import assert_scores_match, assert_vectors_match
from tests.support.helpers import ROOT, cloze_rows, largest_difference, reference

VERSIONS = sorted((ROOT / "tests/stored").iterdir())
EXPECTED = [row["l2r"] for row in reference("scores")["bert"][:6]]
FP16_BITS = 0.05


@pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)
def test_shards_open_and_resume_with_their_bundle(stored, tmp_path):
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
