"""The memory that the studies' aggregation takes."""

import subprocess
import sys
import time

import numpy as np
import polars as pl
import pytest

from tests.support.helpers import ROOT, cloze_rows

N_ROWS, SHARD_ROWS = 5_000_000, 125_000
RUNS = ["unprimed", "word0", "word1", "sentence0", "sentence1"]

AGGREGATE = """
import re, sys, polars as pl
from pathlib import Path
from fastcloze.studies.priming import figures, stimulus_file, summary, trials
folder = Path(sys.argv[1])
scan = lambda name: pl.scan_parquet(folder / name)
runs = {name: ["unprimed", f"{name}0", f"{name}1"] for name in ("word", "sentence")}
models = {"model": {name: list(map(scan, folders)) for name, folders in runs.items()}}
names = stimulus_file.StimulusColumns()
rows = trials.trials(scan("stimuli"), names, 10**9, models, "___")
rows.sink_parquet(folder / "trials.parquet")
table = summary.summarise(scan("trials.parquet"), names)
figures.draw(folder, table, figures.panels(scan("trials.parquet"), names), list(runs))
peak_kb = re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]
print(table.filter(relation="all")["n"].sum(), peak_kb)
"""


def write_shard(folder, first, random):
    def words(count):
        return "word" + pl.Series(random.integers(count, size=SHARD_ROWS)).cast(pl.String)

    frames = {"stimuli": {name: words(10**6) for name in ("target", "related", "unrelated")}}
    frames["stimuli"] |= {"relation": words(15), "context": words(10**9) + " ___ and so on" * 4}
    for name in RUNS:
        frames[name] = {
            "row": np.arange(first, first + SHARD_ROWS),
            "status": "ok",
            "note": pl.Series([None] * SHARD_ROWS, dtype=pl.String),
            "surprisal_bits": random.exponential(8, SHARD_ROWS),
            "n_pieces": 1,
            "rank": random.integers(1, 1000, SHARD_ROWS),
            "top_prob": random.random(SHARD_ROWS),
        }
    for name, columns in frames.items():
        pl.DataFrame(columns).write_parquet(folder / name / f"{first:09d}.parquet", mkdir=True)


@pytest.mark.full
def test_ten_million_trials(benchmark, record, tmp_path):
    """Nearly every triple is distinct, which is the worst case."""
    random = np.random.default_rng(0)
    for first in range(0, N_ROWS, SHARD_ROWS):
        write_shard(tmp_path, first, random)
    command = [sys.executable, "-c", AGGREGATE, tmp_path]
    printed = benchmark.pedantic(subprocess.check_output, [command], {"cwd": ROOT})
    n_trials, peak_kb = map(int, printed.split())
    record({"peak_gb": peak_kb / 2**20})
    assert n_trials == 2 * N_ROWS
    assert peak_kb < 2e6


CHOOSE = """
import re, sys, fastcloze
from pathlib import Path
model, rows, out, by = sys.argv[1:]
options = {"options_column": "options", "context_column": "context", "device": "cpu"}
result = fastcloze.choose(rows, out, models=model, by=by, **options)
peak_kb = re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]
print(result.summary["n"][0], result.reports[0].resumed_rows, peak_kb)
"""


def test_a_million_choices(record, tiny_model, tmp_path):
    """Each has four options. The second run only aggregates, with a group for every 10 rows."""
    contexts = cloze_rows(1000)["context"].gather(np.arange(10**6) // 1000)
    rows = contexts.to_frame().with_columns(options=pl.lit("dog|cat|key|door"))
    rows = rows.with_columns(list=pl.int_range(pl.len()) % 20, item=pl.int_range(pl.len()) // 10)
    rows.write_parquet(tmp_path / "rows.parquet")
    runs = {}
    for by in "list", "item":
        arguments = [tiny_model, tmp_path / "rows.parquet", tmp_path / "out", by]
        started = time.perf_counter()
        printed = subprocess.check_output([sys.executable, "-c", CHOOSE, *arguments], cwd=ROOT)
        n_rows, n_resumed, peak_kb = map(int, printed.split())
        runs[by] = {"rows": n_rows, "resumed": n_resumed, "peak_gb": peak_kb / 2**20}
        runs[by]["seconds"] = time.perf_counter() - started
    record(runs)
    assert [(run["rows"], run["resumed"]) for run in runs.values()] == [(10**6, 0), (10**6, 10**6)]
    assert max(run["peak_gb"] for run in runs.values()) < 2
