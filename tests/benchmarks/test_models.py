"""Each model against a plain transformers loop: the largest difference, and the speed."""

import time
from statistics import median

import polars as pl
import pytest

from fastcloze import Engine, scan
from fastcloze.bench.measure import file_to_shards
from fastcloze.bench.peers.masked import PlainLoop
from fastcloze.bench.workloads import Sentences
from fastcloze.engine.tasks.score import Score
from tests.support.helpers import BASE, largest_difference
from tests.support.internals import encoder_of, executor_of

MODELS = [
    BASE,
    "google-bert/bert-base-multilingual-cased",
    "google-bert/bert-large-uncased",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "answerdotai/ModernBERT-base",
    "albert/albert-base-v2",
]


@pytest.mark.full
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.partition("/")[2])
def test_against_a_plain_loop(benchmark, record, model, tmp_path):
    engine, peer = Engine(model, device="cpu", precision="fp32"), PlainLoop(model, "cpu", 32)
    Sentences(encoder_of(engine)).write("cloze", file := tmp_path / "rows.parquet", 64)
    columns, theirs = [column.to_list() for column in pl.read_parquet(file)], []
    file_to_shards(executor_of(engine), Score(), file)
    found = scan(tmp_path / "shards").collect()["surprisal_bits"]
    difference = largest_difference(found, peer.surprisal(*columns))
    assert difference < 0.001

    def time_the_peer():
        started = time.perf_counter()
        peer.surprisal(*columns)
        theirs.append(time.perf_counter() - started)

    benchmark.pedantic(
        file_to_shards, [executor_of(engine), Score(), file], setup=time_the_peer, rounds=2
    )
    record({"difference_bits": difference, "lead": median(theirs) / benchmark.stats["median"]})
