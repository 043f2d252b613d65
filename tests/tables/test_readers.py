"""Output with unscored rows opens in other programs. CI also runs this with pyarrow 18."""

import os
import re
import shutil
import subprocess

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastcloze
from fastcloze import prime, scan, similarity
from fastcloze.engine.options import ScoreOptions
from fastcloze.engine.tasks.score import Score
from tests.support.helpers import ROOT, assert_same_rows
from tests.support.internals import write_rows

STORED = ROOT / "tests/stored/v1"
RSCRIPT = os.environ.get("FASTCLOZE_TEST_RSCRIPT") or shutil.which("Rscript")
needs_r = pytest.mark.skipif(not RSCRIPT, reason="R with the arrow package is not installed")

# In shards of two rows, the first is scored, the second is mixed, and the third is unscored.
IS_OK = [True, True, False, True, False, False]
CLOZE = {"context": ["the ___ ran ." if ok else "no gap" for ok in IS_OK], "target": ["dog"] * 6}
TAGGED = ["the <strong>dog</strong> ran ." if ok else "no tag" for ok in IS_OK]
TWO_TAGS = [text.replace("ran", "<strong>ran</strong>") for text in TAGGED]
OWN = [[1.0, 2.0], None, [None, 3.0], [4.0, 5.0], None, None]
OWN_COLUMN = {"own": pa.array(OWN, pa.list_(pa.float32(), 2))}


@pytest.fixture(scope="module")
def outputs(tiny, tmp_path_factory):
    """Each output, with the column that is empty in its unscored rows."""
    top = tmp_path_factory.mktemp("outputs")
    cloze = pa.table(CLOZE | OWN_COLUMN)
    tiny.score(cloze, top_k=2, layers="last", out=top / "scores", shard_rows=2)
    tiny.embed(TAGGED, layers="all", out=top / "vectors", shard_rows=2)
    tiny.embed(TAGGED, layers="last2", combine="concat", out=top / "one.parquet", shard_rows=2)
    primes = {"related": ["cat"] * 6, "unrelated": ["door"] * 6}
    stimuli = pa.table(CLOZE | OWN_COLUMN | primes)
    prime(stimuli, top / "priming", models=tiny, scenarios="word", add_neutral=False)
    pairs = pa.table({"context1": TWO_TAGS, "context2": TWO_TAGS} | OWN_COLUMN)
    similarity(pairs, top / "similarity", model=tiny, layers="last")
    return {
        top / "scores": "layer_3",
        top / "vectors": "layer_0",
        top / "one.parquet": "vector",
        top / "priming/trials.parquet": "facilitation_bits",
        top / "similarity/pairs.parquet": "sim1",
    }


def by_duckdb(path):
    found = duckdb.sql(f"SELECT * FROM read_parquet('{path}{'/*' * path.is_dir()}') ORDER BY row")
    return dict(zip(found.columns, zip(*found.fetchall(), strict=True), strict=True))


READERS = {
    "pyarrow": lambda path: pq.read_table(path).to_pydict(),
    "pandas": lambda path: pd.read_parquet(path).to_dict("list"),
    "polars": lambda path: pl.read_parquet(path).to_dict(as_series=False),
    "duckdb": by_duckdb,
}


@pytest.mark.parametrize("reader", READERS)
def test_every_output_opens(outputs, reader):
    for path, column in outputs.items():
        found = READERS[reader](path)
        assert [status == "ok" for status in found["status"]] == IS_OK
        cells = [cell if pd.api.types.is_list_like(cell) else [cell] for cell in found[column]]
        assert [all(map(pd.notna, cell)) for cell in cells] == IS_OK
        assert [any(map(pd.notna, cell)) for cell in cells] == IS_OK
        assert len({len(cell) for cell in cells}) == 1


def run_r(code, folder):
    done = subprocess.run([RSCRIPT, "-e", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def documented(page, start):
    """The code in the docs that begins with `start`."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.search(rf"({re.escape(start)}[^`]*)`", text)[1].strip()


@needs_r
def test_every_output_opens_in_r(outputs):
    lines = [
        f'd <- as.data.frame(arrow::open_dataset("{path}")); d <- d[order(d$row), ]; '
        f'cat(sapply(d${column}, function(cell) !anyNA(cell)), "")'
        for path, column in outputs.items()
    ]
    lines.append(documented("input-output.md", "scores <- ") + '; cat(nrow(scores), "")')
    lines.append(documented("vectors.md", "spans <- ") + "; cat(dim(matrix), anyNA(matrix))")
    code = "\n".join(lines).replace("layer_12", "layer_3")  # The small model has three layers.
    folder = next(iter(outputs)).parent
    width = scan(folder / "vectors").collect_schema()["layer_3"].size
    expected = [str(ok).upper() for ok in IS_OK] * len(outputs)
    assert run_r(code, folder) == [*expected, "6", "3", str(width), "FALSE"]


def test_scan_gives_the_nulls_that_a_result_in_memory_has(tiny, outputs):
    scores, vectors, one, *_ = outputs
    in_memory = tiny.score(pa.table(CLOZE | OWN_COLUMN), top_k=2, layers="last")
    assert in_memory["layer_3"].is_not_null().to_list() == IS_OK
    assert_same_rows(scan(scores), in_memory)
    assert scan(scores).collect()["own"].to_list() == OWN
    assert_same_rows(scan(vectors), tiny.embed(TAGGED, layers="all"))
    assert scan(one).select("vector").collect()["vector"].is_not_null().to_list() == IS_OK
    assert pa.types.is_fixed_size_list(pq.read_schema(one).field("vector").type)


def test_our_output_as_an_input(tiny, outputs, tmp_path):
    scores = next(iter(outputs))
    again = tiny.score(scores, out=tmp_path / "again")
    assert_same_rows(again.select("layer_3"), scan(scores).select("layer_3"))


def test_an_unscored_vector_is_an_empty_cell_in_csv(tiny, tmp_path):
    write_rows(tiny, CLOZE, tmp_path / "x.csv", Score(ScoreOptions(layers="last")), shard_rows=2)
    assert pl.read_csv(tmp_path / "x.csv")["layer_3"].is_not_null().to_list() == IS_OK


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A folder that commit 9ca3d5d wrote for TAGGED, in which an unscored vector is a null."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(STORED / "unscored", tmp_path / "vectors")


def test_a_released_folder_with_null_vectors_opens(released):
    assert scan(released).collect()["layer_3"].is_not_null().to_list() == IS_OK


def test_the_docs_line_rewrites_a_released_folder(released):
    exec(documented("../CHANGELOG.md", "old = "), {"fastcloze": fastcloze, "pl": pl})
    expected = scan(released).collect()["layer_3"].to_list()
    assert pq.read_table("rewritten.parquet")["layer_3"].to_pylist() == expected
    if RSCRIPT:
        code = 'cat(lengths(arrow::read_parquet("rewritten.parquet")$layer_3) > 0)'
        assert run_r(code, released.parent) == [str(ok).upper() for ok in IS_OK]
