"""The path from a parquet file to shards, when the model takes no time."""

import gzip
import os
import re
import shutil
import subprocess
import time
from collections import defaultdict
from contextlib import suppress
from statistics import median

import numpy as np
import polars as pl
import psutil
import pyarrow.parquet as pq
import pytest

from fastcloze import Engine
from fastcloze.bench.measure import file_to_shards, idle_like
from fastcloze.bench.workloads import Sentences
from fastcloze.engine.options import EmbedOptions
from fastcloze.engine.tasks.embed import Embed
from fastcloze.engine.tasks.score import Score
from tests.support.dry_run import dry_run, needs_dry_run
from tests.support.helpers import BASE, EXAMPLES, FASTCLOZE, fastcloze
from tests.support.internals import bundle_of, encoder_of, executor_of

MILLION = 1_000_000
MODELS = [BASE, "FacebookAI/roberta-base"]


def idle(model):
    engine = Engine(model, device="cuda", precision="fp32")
    engine._executor = idle_like(executor_of(engine))
    return engine


def tokenizer_rate(engine, file):
    """On a tenth of the rows, in lots small enough that it is not slowed by its own results."""
    tokenizer = bundle_of(engine).load_tokenizer()
    texts = pl.read_parquet(file)["context"].gather_every(10).to_list()
    started = time.perf_counter()
    for first in range(0, len(texts), 5000):
        tokenizer.encode_batch_fast(texts[first : first + 5000])
    return len(texts) / (time.perf_counter() - started)


def against_the_tokenizer(benchmark, record, engine, file):
    theirs, count = [], len(pl.read_parquet(file))
    benchmark.pedantic(
        lambda: file_to_shards(executor_of(engine), Score(), file),
        setup=lambda: theirs.append(tokenizer_rate(engine, file)),
        rounds=3,
    )
    ours = count / benchmark.stats["median"]
    record({"rows": count, "rows_per_second": ours, "ratio": ours / median(theirs)})
    return ours / median(theirs)


@pytest.mark.parametrize("model", MODELS, ids=["bert", "roberta"])
def test_a_million_distinct_rows(benchmark, record, model, tmp_path):
    engine = idle(model)
    Sentences(encoder_of(engine)).write("cloze", tmp_path / "rows.parquet", MILLION)
    assert against_the_tokenizer(benchmark, record, engine, tmp_path / "rows.parquet") >= 6


def test_real_text(benchmark, record, tmp_path):
    """Any large gzipped English text, such as Debian's dict-gcide, cut into rows of 8 words."""
    if not (path := os.environ.get("FASTCLOZE_BENCH_TEXT")):
        pytest.skip("set FASTCLOZE_BENCH_TEXT to a large gzipped text")
    with gzip.open(path, "rt", errors="ignore") as file:
        words = file.read().replace("_", "").split()
    rows = [
        (" ".join([*words[at : at + 4], "___", *words[at + 5 : at + 8]]), words[at + 4])
        for at in range(0, len(words) - 8, 8)
    ]
    pl.DataFrame(rows, ["context", "target"], orient="row").write_parquet(tmp_path / "rows.parquet")
    benchmark.extra_info["distinct_words"] = len(set(words))
    assert against_the_tokenizer(benchmark, record, idle(BASE), tmp_path / "rows.parquet") > 1


@pytest.mark.parametrize("count", [20_000, pytest.param(80_000, marks=pytest.mark.full)])
def test_vectors_against_arrows_own_writer(benchmark, record, tmp_path, count):
    """The whole path keeps half the rate at which Arrow alone writes the finished tables.

    A plain write of as many bytes is only recorded. Encoding parquet takes one core, whatever
    the disk, so that ratio falls as disks get faster.
    """
    engine, file, plain, arrow = idle(BASE), tmp_path / "rows.parquet", [], []
    Sentences(encoder_of(engine)).write("vectors", file, count)
    task = Embed(EmbedOptions(layers="all"))
    file_to_shards(executor_of(engine), task, file)
    shards = sorted((tmp_path / "shards").glob("*.parquet"))
    sizes, table = [path.stat().st_size for path in shards], pq.read_table(shards[0])
    lengths = [pq.read_metadata(path).num_rows for path in shards]
    data = np.random.default_rng(0).bytes(max(sizes))

    def seconds_to_write(write):
        for folder in "shards", "plain":
            shutil.rmtree(tmp_path / folder, ignore_errors=True)
        (tmp_path / "plain").mkdir()
        started = time.perf_counter()
        for number in range(len(shards)):
            with (tmp_path / "plain" / str(number)).open("wb") as out:
                write(number, out)
                os.fsync(out.fileno())
        return time.perf_counter() - started

    def as_parquet(number, out):
        fastest = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        pq.write_table(table[: lengths[number]], out, **fastest)

    def time_the_others():
        plain.append(seconds_to_write(lambda at, out: out.write(memoryview(data)[: sizes[at]])))
        arrow.append(seconds_to_write(as_parquet))

    benchmark.pedantic(
        lambda: file_to_shards(executor_of(engine), task, file), setup=time_the_others, rounds=3
    )
    ours = benchmark.stats["median"]
    ratios = {"ratio_to_arrow": median(arrow) / ours, "ratio_to_plain_write": median(plain) / ours}
    record({"megabytes_per_second": sum(sizes) / ours / 1e6} | ratios)
    assert ratios["ratio_to_arrow"] >= 0.5


@pytest.mark.full
@needs_dry_run
def test_ten_million_rows_from_outside(benchmark, record, tmp_path):
    """The whole command on the real CUDA provider, whose kernels do nothing."""
    engine, runs = idle(BASE), defaultdict(list)
    options = ["--device", "cuda", "--no-self-check", "--overwrite", "-o", tmp_path / "out"]
    fastcloze("score", EXAMPLES / "cloze.csv", *options, before=dry_run())

    def run(count):
        command = [*dry_run(), *FASTCLOZE, "score", tmp_path / f"{count}.parquet", *options]
        process, peak = psutil.Popen(command, stderr=subprocess.PIPE, text=True), 0
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, *(member.memory_info().rss for member in family))
            time.sleep(0.05)
        seconds = float(re.search(r"rows in ([\d.]+) s", process.stderr.read())[1])
        runs[count].append({"seconds": seconds, "peak_gb": peak / 2**30})

    for count in MILLION, 10 * MILLION:
        Sentences(encoder_of(engine)).write("cloze", tmp_path / f"{count}.parquet", count)
    theirs = []
    for _ in range(3):
        run(MILLION)
        theirs.append(tokenizer_rate(engine, tmp_path / f"{MILLION}.parquet"))
    benchmark.pedantic(run, [10 * MILLION])
    one, ten = (pl.DataFrame(each).median().row(0, named=True) for each in runs.values())
    lead = MILLION / one["seconds"] / median(theirs)
    record({"million": one, "ten_million": ten, "ratio_to_tokenizer": lead})
    assert ten["seconds"] / one["seconds"] <= 11
    assert ten["peak_gb"] / one["peak_gb"] <= 1.2
    assert lead >= 6


@pytest.mark.parametrize(
    ("arguments", "limit_seconds"),
    [(["--help"], 0.5), (["score", EXAMPLES / "cloze.csv"], 3)],
    ids=["help", "ten rows"],
)
def test_start_up(benchmark, record, monkeypatch, tmp_path, arguments, limit_seconds):
    # An installed package has its bytecode. Here the warm-up writes it.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path))
    in_a_new_process = {"env": dict(os.environ)}
    benchmark.pedantic(fastcloze, arguments, in_a_new_process, rounds=5, warmup_rounds=1)
    record({"seconds": benchmark.stats["median"]})
    assert benchmark.stats["median"] <= limit_seconds
