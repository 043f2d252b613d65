"""Output is whole or says that it is not, and the same command resumes."""

import os
import subprocess
import time
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

from fastcloze import Engine, FastclozeError, provenance, scan
from fastcloze.locks import output_lock
from tests.support.checkpoints import write_checkpoint
from tests.support.helpers import FASTCLOZE, assert_same_rows, cloze_rows, fastcloze

ROWS = cloze_rows(50)
NAMES = ["part-000000.parquet", "part-000001.parquet", "part-000002.parquet"]


@pytest.fixture
def out(tiny, tmp_path):
    tiny.score(ROWS, out=tmp_path / "out", shard_rows=20)
    return tmp_path / "out"


def stamps(folder):
    return {p.name: (p.stat().st_ino, p.stat().st_mtime_ns) for p in folder.glob("part-*")}


def test_a_finished_folder_holds_only_shards_that_every_reader_opens(tiny, out):
    assert sorted(path.name for path in out.iterdir()) == NAMES
    expected = tiny.score(ROWS)
    assert_same_rows(scan(out), expected)
    assert_same_rows(pl.read_parquet(out), expected)
    assert_same_rows(pl.DataFrame(pq.read_table(out)), expected)
    assert list(pd.read_parquet(out)["row"]) == list(range(50))
    query = f"select count(rank) > 0, count(*) from read_parquet('{out}/*')"
    assert duckdb.sql(query).fetchall() == [(True, 50)]


def test_footers_say_how_each_shard_was_made(out, tiny_model):
    footers = provenance(out)
    assert [(f["first_row"], f["end_row"]) for f in footers] == [(0, 20), (20, 40), (40, 50)]
    expected = {"format_version": 1, "model": str(tiny_model), "precision": "fp32", "device": "cpu"}
    assert expected.items() <= footers[0].items()
    assert footers[0]["options"]["multi_piece"] == "l2r"


def test_shards_written_in_many_parts_hold_the_same_rows(tiny, out, tmp_path, set_limits):
    set_limits(tiny, slice_bytes=500, block_bytes=700)
    assert_same_rows(tiny.score(ROWS, out=tmp_path / "parts", shard_rows=30), scan(out))
    assert pq.read_metadata(tmp_path / "parts" / NAMES[0]).num_row_groups > 4


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "harm", [lambda p: p.unlink(), lambda p: p.write_bytes(p.read_bytes()[:-9])]
)
def test_a_lost_or_truncated_shard_is_refused_and_then_mended(tiny, out, name, harm):
    expected, others = scan(out).collect(), stamps(out)
    del others[name]
    harm(out / name)
    with pytest.raises(FastclozeError, match="resume"):
        scan(out)
    assert_same_rows(tiny.score(ROWS, out=out, shard_rows=7), expected)  # The footers' size wins.
    assert others.items() <= stamps(out).items()


def test_a_different_run_is_refused_until_overwrite(tiny, tiny_model, out, tmp_path):
    before = stamps(out)
    other = Engine(write_checkpoint(tmp_path / "other", seed=1), device="cpu")
    half = Engine(tiny_model, device="cpu", precision="fp16")
    attempts = {
        "input": lambda: tiny.score(ROWS.reverse(), out=out),
        "model": lambda: other.score(ROWS, out=out),
        "precision": lambda: half.score(ROWS, out=out),
        "multi_piece": lambda: tiny.score(ROWS, out=out, multi_piece="joint"),
    }
    for cause, attempt in attempts.items():
        with pytest.raises(FastclozeError, match=f"differs in: {cause}.*overwrite=True"):
            attempt()
    assert stamps(out) == before
    assert len(list(out.iterdir())) == 3
    assert_same_rows(other.score(ROWS[:5], out=out, overwrite=True), other.score(ROWS[:5]))
    assert len(list(out.iterdir())) == 1


@pytest.mark.parametrize("name", ["notes.txt", "part-000009.parquet"])
def test_overwrite_never_removes_a_users_file(tiny, out, name):
    ROWS.write_parquet(out / name)
    with pytest.raises(FastclozeError, match=f"{name}, which is not a fastcloze shard"):
        tiny.score(ROWS, out=out, overwrite=True)
    assert len(list(out.iterdir())) == 4


def test_output_never_replaces_the_input(tiny, tmp_path):
    ROWS.write_parquet(path := tmp_path / "rows.parquet")
    with pytest.raises(FastclozeError, match="the input"):
        tiny.score(path, out=path, overwrite=True)
    assert pl.read_parquet(path).equals(ROWS)


def test_a_second_run_on_a_folder_is_turned_away(tiny, tmp_path):
    with output_lock(tmp_path), pytest.raises(FastclozeError, match="Another fastcloze run"):
        tiny.score(ROWS, out=tmp_path)


def test_one_parquet_file(tiny, out, tmp_path, sequences_run):
    path = tmp_path / "one" / "scores.parquet"
    assert_same_rows(tiny.score(ROWS, out=path, shard_rows=20), scan(out))
    assert list(path.parent.iterdir()) == [path]
    sequences_run.clear()
    tiny.score(ROWS, out=path)
    assert not sequences_run
    with pytest.raises(FastclozeError, match="already exists"):
        tiny.score(ROWS[:3], out=path)


def test_a_killed_run_resumes_without_recomputing(tiny, tiny_model, tmp_path):
    rows, out = cloze_rows(6000, longest=5), tmp_path / "out"
    rows.write_csv(tmp_path / "rows.csv")
    command = ["score", tmp_path / "rows.csv", "-m", tiny_model, "--device", "cpu", "-o", out]
    with subprocess.Popen(
        [*FASTCLOZE, *command, "--shard-rows=100", "--precision=fp32"]
    ) as process:
        while len(stamps(out)) < 3 and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    kept = stamps(out)
    assert 3 <= len(kept) < 60
    assert (out / "INCOMPLETE").exists()
    with pytest.raises(FastclozeError, match="unfinished"):
        scan(out)
    assert "Resuming" in fastcloze(*command, "--max-batch-tokens", "500").stderr
    assert kept.items() <= stamps(out).items()
    assert len(list(out.iterdir())) == 60
    assert_same_rows(scan(out), tiny.score(rows))


def test_the_marker_goes_while_the_lock_is_held(tiny, tmp_path, monkeypatch):
    """Afterwards, it could be the marker of a second run."""
    unlink, was_locked = os.unlink, []

    def noting(path, *arguments, **options):
        if Path(path).name == "INCOMPLETE":
            with (
                pytest.raises(FastclozeError, match="Another fastcloze run"),
                output_lock(tmp_path),
            ):
                pass
            was_locked.append(path)
        unlink(path, *arguments, **options)

    monkeypatch.setattr(os, "unlink", noting)
    tiny.score(ROWS, out=tmp_path)
    assert was_locked
