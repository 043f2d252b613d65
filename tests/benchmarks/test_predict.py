"""What a context costs in `predict`, against its cost in `score`."""

import time
from statistics import median

import polars as pl
import pytest

from fastcloze import Engine, predict
from tests.benchmarks.test_large_models import peak_unmapped_bytes
from tests.support.helpers import FASTCLOZE, research_data
from tests.support.internals import bundle_of

GPT2 = "openai-community/gpt2"


def contexts(count):
    """The priming study's sentences, where at least three words come before the blank."""
    rows = pl.read_csv(research_data("priming/stimuli.csv"), infer_schema=False)
    rows = rows.filter(pl.col("context").str.contains(r"^(\S+ ){4,}\[MASK]"))
    return rows.unique("context", maintain_order=True)["context", "target"].sample(count, seed=0)


def test_a_context_costs_at_most_ten_times_its_score(record):
    engine, rows, seconds = Engine(GPT2, device="cpu"), contexts(200), [[], []]
    for _ in range(4):  # The first round warms them up.
        for run, own in zip(
            [engine.score, lambda r: predict(r, model=engine)], seconds, strict=True
        ):
            started, found = time.perf_counter(), run(rows)
            own.append(time.perf_counter() - started)
    scoring, predicting = (median(own[1:]) for own in seconds)
    n_cut = found.filter(pl.col("note").str.contains("cut_short"))["row"].n_unique()
    record(
        {"ratio": predicting / scoring, "contexts_per_second": 200 / predicting, "cut_short": n_cut}
    )
    assert predicting <= 10 * scoring


@pytest.mark.full
def test_ten_times_the_contexts_take_no_more_memory(record, tmp_path):
    peaks = []
    for count in 600, 6000:
        contexts(count).write_parquet(file := tmp_path / "rows.parquet")
        command = [*FASTCLOZE, "predict", file, "-m", GPT2, "-o", tmp_path / str(count)]
        peaks.append(peak_unmapped_bytes(command, bundle_of(Engine(GPT2)).folder.parent) / 2**30)
    record({"peak_gb": peaks})
    assert peaks[1] <= 1.1 * peaks[0]
