"""Inputs and output on an S3-compatible server."""

import os
import subprocess

import polars as pl
import pytest

from fastcloze import FastclozeError, prime, scan
from fastcloze.files import atomic
from fastcloze.paths import as_path
from tests.support.helpers import FASTCLOZE, assert_same_rows, cloze_rows, fastcloze, wait_for

ROWS = cloze_rows(1500)


def put(address, write):
    with atomic(as_path(address)) as temporary:
        write(temporary)
    return address


def stamps(folder):
    return {path.name: path.stat().st_mtime_ns for path in as_path(folder).glob("part-*")}


@pytest.mark.parametrize(
    "resumers",
    [[], pytest.param(["--workers=2"], marks=pytest.mark.full)],
    ids=["one process", "workers"],
)
def test_an_interrupted_run_resumes(bucket, tiny, tiny_model, resumers):
    file, out = put(f"{bucket}/rows.parquet", ROWS.write_parquet), f"{bucket}/out{len(resumers)}"
    command = ["score", file, "-m", tiny_model, "--device", "cpu", "-o", out, "--shard-rows=50"]
    with subprocess.Popen([*FASTCLOZE, *command, "--precision=fp32"]) as process:
        wait_for(lambda: len(stamps(out)) >= 3 or process.poll() is not None)
        process.kill()
    with pytest.raises(FastclozeError, match="unfinished"):
        scan(out)
    kept = stamps(out)
    env = os.environ if resumers else None  # Ray starts in a process of its own.
    assert "Resuming" in fastcloze(*command, *resumers, env=env).stderr
    assert kept.items() < stamps(out).items()
    assert len(list(as_path(out).glob("*"))) == 30
    assert_same_rows(scan(out), tiny.score(ROWS))


def test_patterns_text_files_and_one_output_file(bucket, tiny):
    put(f"{bucket}/in/a/1.csv", ROWS[:5].write_csv)
    put(f"{bucket}/in/b/2.csv", ROWS[5:9].write_csv)
    found = tiny.score(f"{bucket}/in/*/*.csv", out=f"{bucket}/one/x.parquet", shard_rows=4)
    assert_same_rows(found, tiny.score(ROWS[:9]))
    assert [path.name for path in as_path(f"{bucket}/one").glob("*")] == ["x.parquet"]
    with pytest.raises(FastclozeError, match="the input"):
        tiny.score(f"{bucket}/in/a", out=f"{bucket}/in/a", overwrite=True)
    with pytest.raises(FastclozeError, match="does not exist"):
        tiny.score(f"{bucket}/absent.csv")
    with pytest.raises(FastclozeError, match="Cannot write to s3://no-such-bucket"):
        tiny.score(ROWS, out="s3://no-such-bucket/out")


def test_a_study(bucket, tiny):
    rows = ROWS[:9].with_columns(related=pl.lit("cat"), unrelated=pl.lit("door"))
    found = prime(rows, f"{bucket}/priming", models=tiny, scenarios="word")
    assert_same_rows(found.trials, prime(rows, models=tiny, scenarios="word").trials)
    assert as_path(f"{bucket}/priming/primed.png").is_file()
