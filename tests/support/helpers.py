"""Names, paths and small tools that many tests share."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from fastcloze import ReadOptions
from fastcloze.engine.read.source import open_source
from tests.support.checkpoints import KINDS

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "tests" / "reference"
EXAMPLES = ROOT / "examples"

SMALL = "google/bert_uncased_L-2_H-128_A-2"
BASE = "google-bert/bert-base-uncased"
FASTCLOZE = [sys.executable, "-m", "fastcloze"]


def reference(name):
    return json.loads((REFERENCE / f"{name}.json").read_text(encoding="utf-8"))


def research_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public research data is not at ../shared/data/{name}")
    return path


def fastcloze(*arguments, before=(), ok=True, env=None):
    """Run the command line in a process of its own."""
    command = [*map(str, before), *FASTCLOZE, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3000, env=env)
    assert "Traceback" not in done.stderr, done.stderr
    assert (done.returncode == 0) == ok, done.stderr
    return done


def cloze_rows(count, seed=0, longest=12):
    """Rows of many lengths in the small checkpoints' vocabulary, some several-piece targets."""
    random = np.random.default_rng(seed)
    words = ["the", "dog", "cat", "saw", "her", "door", "with", "opened", "ran", "a", "and"]
    contexts = []
    for _ in range(count):
        row = list(random.choice(words, random.integers(3, longest)))
        row.insert(random.integers(len(row)), "[MASK]")
        contexts.append(" ".join(row) + ".")
    targets = random.choice(["key", "dog", "hummingbird", "cat door"], count)
    return pl.DataFrame({"context": contexts, "target": targets})


def assert_same_rows(found, expected, tolerance=1e-3):
    assert_frame_equal(
        found.lazy().collect(), expected.lazy().collect(), abs_tol=tolerance, rel_tol=0
    )


def largest_difference(found, expected):
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    assert found.shape == expected.shape
    return np.abs(found - expected).max()


def large_ones_only_in_full(models):
    quick = [*KINDS, BASE, SMALL]
    return [pytest.param(m, marks=[] if m in quick else pytest.mark.full) for m in sorted(models)]


def read(path, **options):
    source = open_source(
        path, {"context": "--context-column", "target": "--target-column"}, ReadOptions(**options)
    )
    table = pl.DataFrame(source.read_all())
    assert len(table) == source.n_rows
    return table


def n_shards(folder):
    return len(list(folder.glob("part-*")))


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
