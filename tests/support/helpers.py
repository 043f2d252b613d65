"""Names, paths and small tools that many tests share.

polars is imported only where it is used, because the `gpu` tests must run without it.
"""

import inspect
import io
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from fastcloze import Engine, ReadOptions, cli, kernels
from fastcloze.engine.tasks.score import Score
from fastcloze.errors import Option, log
from fastcloze.tables.read.source import open_source
from tests.support.checkpoints import KINDS
from tests.support.revisions import REVISIONS

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "tests" / "reference"
EXAMPLES = ROOT / "examples"

SMALL = "google/bert_uncased_L-2_H-128_A-2"
BASE = "google-bert/bert-base-uncased"
CPU_DEFAULT = "fp32" if kernels.why_unavailable() else "int16"
FASTCLOZE = [sys.executable, "-m", "fastcloze"]


def reference(name):
    return json.loads((REFERENCE / f"{name}.json").read_text(encoding="utf-8"))


def research_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public research data is not at ../shared/data/{name}")
    return path


def fastcloze(*arguments, before=(), ok=True, env=None):
    """Run the command line, and return a `CompletedProcess`.

    It runs in this process, unless it has a command to go `before` it or an `env` of its own.
    """
    arguments = [str(argument) for argument in arguments]
    if before or env is not None:
        done = _run_in_a_new_process(arguments, before, env)
    else:
        done = _run_in_this_process(arguments)
    assert "Traceback" not in done.stderr, done.stderr
    assert (done.returncode == 0) == ok, done.stderr
    return done


def _run_in_a_new_process(arguments, before, env):
    for flag, value in pairwise(arguments):
        if flag in {"-m", "--model"} and value in REVISIONS and env is None:
            Engine(value, device="cpu")  # Puts the pinned commit in the cache that both share.
    command = [*map(str, before), *FASTCLOZE, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=3000, env=env)


def _run_in_this_process(arguments):
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        _logging_and_signals_restored(),
        mock.patch.dict(os.environ),
        mock.patch.object(Option, "shows_flags", False),
        mock.patch.object(sys, "argv", ["fastcloze", *arguments]),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as ended,
    ):
        cli.main()
    status = ended.value.code or 0
    if status == 128 + signal.SIGINT:  # The command took a Ctrl-C that was meant for pytest.
        raise KeyboardInterrupt
    return subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())


@contextmanager
def _logging_and_signals_restored():
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    level = log.level
    try:
        with mock.patch.multiple(log, handlers=[], propagate=log.propagate):
            yield
    finally:
        log.setLevel(level)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def cloze_columns(count, seed=0, longest=12):
    """Rows of many lengths in the small checkpoints' vocabulary, some several-piece targets."""
    random = np.random.default_rng(seed)
    words = ["the", "dog", "cat", "saw", "her", "door", "with", "opened", "ran", "a", "and"]
    contexts = []
    for _ in range(count):
        row = list(random.choice(words, random.integers(3, longest)))
        row.insert(random.integers(len(row)), "[MASK]")
        contexts.append(" ".join(row) + ".")
    targets = random.choice(["key", "dog", "hummingbird", "cat door"], count)
    return {"context": contexts, "target": targets.tolist()}


def cloze_rows(count, seed=0, longest=12):
    import polars as pl

    return pl.DataFrame(cloze_columns(count, seed, longest), {"context": str, "target": str})


def assert_same_rows(found, expected, tolerance=1e-3):
    from polars.testing import assert_frame_equal

    # polars renamed these two keywords in 1.32, and the tests also run on the oldest version.
    is_renamed = "abs_tol" in inspect.signature(assert_frame_equal).parameters
    limits = {"abs_tol": tolerance, "rel_tol": 0} if is_renamed else {"atol": tolerance, "rtol": 0}
    assert_frame_equal(found.lazy().collect(), expected.lazy().collect(), **limits)


def largest_difference(found, expected):
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    assert found.shape == expected.shape
    return np.abs(found - expected).max()


def large_ones_only_in_full(models):
    quick = [*KINDS, BASE, SMALL]
    return [pytest.param(m, marks=[] if m in quick else pytest.mark.full) for m in sorted(models)]


def read(path, **options):
    import polars as pl

    source = open_source(path, Score().columns(), ReadOptions(**options))
    table = pl.DataFrame(source.read_all())
    assert len(table) == source.n_rows
    return table


def n_shards(folder):
    return len(list(folder.glob("part-*")))


def shard_states(folder):
    """A shard that is written again becomes another file, even if it holds the same bytes."""
    return {p: (p.stat().st_ino, p.stat().st_mtime_ns) for p in folder.rglob("part-*.parquet")}


def state_of(folder):
    """Each file's bytes, and None for each folder."""
    return {p: p.read_bytes() if p.is_file() else None for p in sorted(folder.rglob("*"))}


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
