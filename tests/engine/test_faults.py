"""Every fault ends in a clear message, and the same command then gives every row exactly once."""

import errno
import random
import signal
import subprocess
import threading

import pytest

from fastcloze import FastclozeError, scan
from fastcloze.engine.tasks.score import Score
from fastcloze.runtime.network import Network
from fastcloze.tables.read import formats
from fastcloze.tables.write.shards import ParquetFile
from tests.support.helpers import (
    FASTCLOZE,
    SMALL,
    assert_same_rows,
    cloze_rows,
    fastcloze,
    n_shards,
    wait_for,
)

ROWS = cloze_rows(3000, longest=5)


@pytest.fixture(scope="module")
def expected(tiny):
    return tiny.score(ROWS)


@pytest.fixture
def job(tiny, tiny_model, tmp_path, expected):
    class Job:
        file, out = tmp_path / "rows.parquet", tmp_path / "out"
        command = "score", file, "-m", tiny_model, "--device=cpu", "--precision=fp32", "-o", out

        def run(self):
            return tiny.score(self.file, out=self.out, shard_rows=50)

        def assert_resumes(self):
            with pytest.raises(FastclozeError, match="unfinished"):
                scan(self.out)
            assert_same_rows(self.run(), expected)
            assert len(list(self.out.iterdir())) == 60

    ROWS.write_parquet(Job.file, row_group_size=100)
    return Job()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_with_a_message(job, number):
    command = [*FASTCLOZE, *job.command, "--shard-rows", "50"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: n_shards(job.out))
        process.send_signal(number)
        message = process.communicate(timeout=60)[1]
    assert (process.returncode, message.splitlines()[-1].partition(".")[0]) == (
        128 + number,
        "Stopped",
    )
    assert not list(job.out.glob(".*"))
    job.assert_resumes()


def test_a_write_that_the_system_refuses(job):
    at_most_one_kilobyte = ["bash", "-c", 'ulimit -f 1; exec "$@"', "-"]
    done = fastcloze(*job.command, "--shard-rows", 50, before=at_most_one_kilobyte, ok=False)
    assert f"Cannot write to {job.out}: File too large" in done.stderr
    assert [path.name for path in job.out.iterdir()] == ["INCOMPLETE"]
    job.assert_resumes()


@pytest.mark.parametrize(
    ("owner", "name", "error", "message"),
    [
        (ParquetFile, "write", OSError(errno.ENOSPC, "full"), "No space left on device"),
        (ParquetFile, "write", KeyError("odd"), "KeyError"),
        (Score, "slices", ValueError("odd"), "ValueError: odd"),
        (Score, "slices", MemoryError(), "Out of memory"),
        (formats.pa, "table", IndexError("odd"), "IndexError: odd"),
    ],
    ids=["full disk", "writing", "encoding", "memory", "reading"],
)
def test_an_exception_in_any_stage(job, monkeypatch, owner, name, error, message):
    sound, threads = getattr(owner, name), threading.active_count()

    def failing(*arguments, **options):
        is_reader = threading.current_thread() is not threading.main_thread()
        if n_shards(job.out) >= 3 and (name != "table" or is_reader):
            raise error
        return sound(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, failing)
        with pytest.raises(FastclozeError, match=f"{message}.*to resume"):
            job.run()
    assert threading.active_count() == threads
    job.assert_resumes()


def test_an_exception_in_the_model(job, tiny, set_network):
    class Failing(Network):
        def run(self, *arguments, **options):
            if n_shards(job.out) >= 3:
                raise RuntimeError("odd")
            return super().run(*arguments, **options)

    threads = threading.active_count()
    set_network(tiny, Failing)
    with pytest.raises(FastclozeError, match=r"The model failed on cpu: odd.*to resume"):
        job.run()
    assert threading.active_count() == threads
    set_network(tiny, Network)
    job.assert_resumes()


def test_an_input_edited_during_or_between_runs(job, monkeypatch):
    commit = ParquetFile.commit

    def commit_and_edit(file, footer):
        commit(file, footer)
        ROWS.reverse().write_parquet(job.file)

    with monkeypatch.context() as patch:
        patch.setattr(ParquetFile, "commit", commit_and_edit)
        with pytest.raises(FastclozeError, match="changed during the run"):
            job.run()
    with pytest.raises(FastclozeError, match=r"differs in: input.*overwrite=True"):
        job.run()


@pytest.mark.full
def test_fifty_kills_leave_the_rows_of_an_uninterrupted_run(small, tmp_path):
    rows, out, chance = cloze_rows(200_000, longest=5), tmp_path / "out", random.Random(0)
    rows.write_parquet(tmp_path / "rows.parquet")
    command = ["score", tmp_path / "rows.parquet", "-m", SMALL, "--device", "cpu", "-o", out]
    command += ["--shard-rows", "1000"]
    for kill in range(50):
        before = n_shards(out)
        with subprocess.Popen([*FASTCLOZE, *command], stderr=subprocess.DEVNULL) as process:
            if kill % 5:  # Otherwise it falls in the start-up.
                wait_for(lambda before=before: n_shards(out) > before)
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(chance.uniform(0, 0.6 if kill % 5 else 2))
            process.kill()
    assert 40 <= n_shards(out) < 200
    fastcloze(*command)
    assert len(list(out.iterdir())) == 200
    assert_same_rows(scan(out).drop("rank"), small.score(rows).drop("rank"))
