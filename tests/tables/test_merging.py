"""One output file: whenever a run is killed, the same command finishes and leaves nothing else."""

import os
import random
import shutil
import signal
import subprocess
import time
from datetime import UTC, datetime
from decimal import Decimal
from unittest import mock

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastcloze import FastclozeError, choose, stimuli
from fastcloze.engine.executor import Executor
from fastcloze.engine.options import ScoreOptions
from fastcloze.engine.tasks.score import Score
from fastcloze.locks import output_lock
from fastcloze.studies.priming import stimuli as building
from fastcloze.tables.write.output import Output
from tests.support.helpers import EXAMPLES, FASTCLOZE, cloze_rows, state_of
from tests.support.internals import write_rows

ROWS = cloze_rows(6)


def write(engine, out, data=ROWS, task=None, **options):
    return write_rows(engine, data, out, task, **{"shard_rows": 2} | options)


def restore(folder, state):
    shutil.rmtree(folder)
    folder.mkdir()
    for path, content in state.items():
        path.mkdir() if content is None else path.write_bytes(content)


def states_during(owner, name, folder, run):
    """What a kill would leave in `folder` at each step on the disk from `owner.name` on."""
    states, sound = [], getattr(owner, name)

    def noting(step):
        def noted(*arguments, **options):
            states.append(state_of(folder))
            step(*arguments, **options)
            states.append(state_of(folder))

        return noted

    with pytest.MonkeyPatch.context() as patch:

        def watched(*arguments, **options):
            for step in "fsync", "replace", "unlink", "rmdir":
                patch.setattr(os, step, noting(getattr(os, step)))
            return sound(*arguments, **options)

        patch.setattr(owner, name, watched)
        run()
    return [state for at, state in enumerate(states) if state not in states[:at]]


@pytest.fixture
def results(tiny, tmp_path, monkeypatch):
    """A folder for the output, beside a cache of its own."""
    monkeypatch.setenv("FASTCLOZE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "results").mkdir()
    return tmp_path / "results"


@pytest.mark.parametrize("name", ["x[1].csv", "x.parquet"])
def test_a_kill_at_any_step_of_the_merge(tiny, results, tmp_path, name, sequences_run):
    out = results / name
    states = states_during(Output, "merge", tmp_path, lambda: write(tiny, out))
    expected = state_of(results)
    assert list(expected) == [out]
    assert len(states) >= 8
    sequences_run.clear()
    for state in states:
        restore(tmp_path, state)
        report = write(tiny, out)
        assert (report.resumed_rows, report.statuses.total()) == (6, 6)
        assert state_of(results) == expected
    assert not sequences_run


def test_a_kill_on_a_machine_whose_cache_is_lost(tiny, results, tmp_path):
    out = results / "x.csv"
    states = states_during(Output, "merge", results, lambda: write(tiny, out))
    expected = state_of(results)
    # Once the receipt has gone, the folder holds a lock, or nothing. Only the cache can tell then.
    for state in states[:-3]:
        restore(results, state)
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        write(tiny, out)
        assert state_of(results) == expected


def test_a_csv_file_is_taken_as_finished_only_if_this_run_wrote_it(tiny, results):
    write(tiny, out := results / "x.csv")
    written = out.read_bytes()
    for other in (
        {"data": ROWS.reverse()},
        {"task": Score(ScoreOptions(top_k=2))},
        {"escape": False},
    ):
        with pytest.raises(FastclozeError, match="already exists"):
            write(tiny, out, **other)
    out.write_bytes(edited := written.replace(b"ok", b"no"))
    with pytest.raises(FastclozeError, match="already exists"):
        write(tiny, out)
    assert state_of(results) == {out: edited}


def test_a_finished_file_leaves_what_is_not_its_own(tiny, results):
    (results / ".y.csv.0123abcd.fastcloze-tmp").touch()
    write(tiny, results / "x.parquet")
    write(tiny, results / "x.parquet.shards", ROWS.reverse())
    before = state_of(results)
    write(tiny, results / "x.parquet")
    assert state_of(results) == before
    assert len(before) == 6


def test_a_second_run_is_turned_away_during_the_merge(tiny, results):
    write(tiny, results / "x.csv")
    with output_lock(results / "x.csv.shards"), pytest.raises(FastclozeError, match="Another"):
        write(tiny, results / "x.csv")


def test_a_kill_while_stimuli_are_written(tiny, results):
    def run():
        stimuli(EXAMPLES / "triples.csv", EXAMPLES / "corpus.txt", results / "x.csv", models=tiny)

    states = states_during(building, "_write", results, run)
    expected = state_of(results)
    for state in states[:-1]:  # The last is the finished file alone.
        restore(results, state)
        run()
        assert state_of(results) == expected
    restore(results, states[0] | {results / "x.csv": b"the user's"})
    with pytest.raises(FastclozeError, match="already exists"):
        run()
    assert (results / "x.csv").read_bytes() == b"the user's"


def test_types_that_polars_lacks_are_written_as_text(tiny, results):
    noon, wide = datetime(2020, 1, 1, 12, tzinfo=UTC), pa.decimal256(50, 2)
    months = pd.Series(pd.period_range("2020-01", periods=1, freq="M"))
    cells = {
        "wide": (Decimal("1" * 45 + ".10"), wide, "1" * 45 + ".10"),
        "india": (noon, pa.timestamp("us", "+05:30"), "2020-01-01T17:30:00.000000+0530"),
        "west": (noon, pa.timestamp("ms", "-03:30"), "2020-01-01T08:30:00.000-0330"),
        "named": (noon, pa.timestamp("us", "Asia/Kolkata"), "2020-01-01T17:30:00.000000+0530"),
        "month": (months[0].ordinal, pa.array(months).type, "2020-01"),
        "listed": ([Decimal("1.10")], pa.list_(wide), '["1.10"]'),
        "times": ([noon], pa.list_(pa.timestamp("us", "+05:30")), '["2020-01-01 17:30:00+05:30"]'),
    }
    columns = {name: pa.array([value, None], kind) for name, (value, kind, _) in cells.items()}
    pq.write_table(pa.table(ROWS[:2].to_dict(as_series=False) | columns), results / "in.parquet")
    write(tiny, results / "x.csv", results / "in.parquet")
    found = pl.read_csv(results / "x.csv", infer_schema=False).select(list(cells))
    assert found.rows() == [tuple(text for _, _, text in cells.values()), (None,) * len(cells)]


@pytest.mark.full
@pytest.mark.parametrize("name", ["x.csv", "x.parquet"])
def test_real_kills_during_the_merge(tiny, tiny_model, tmp_path, name):
    """25 kills for each kind of file. Every run starts from finished shards, and so only merges."""
    file, results, chance = tmp_path / "rows.parquet", tmp_path / "results", random.Random(0)
    out, staging = results / name, results / f"{name}.shards"
    cloze_rows(600).write_parquet(file)
    write(tiny, staging, file, shard_rows=10)
    finished_shards = state_of(results)
    command = [*FASTCLOZE, "score", file, "-m", tiny_model, "--device", "cpu", "-o", out]

    def wait_while(is_true, process):
        while is_true() and process.poll() is None:
            time.sleep(0.0002)

    moments = [  # The file is being written; it has its name; its shards are gone.
        (lambda: not any(results.glob(".*")), 0.03),
        (lambda: not out.exists(), 0.002),
        (lambda: staging.exists(), 0.002),
    ]
    write(tiny, out, file)
    expected, n_killed = state_of(results), 0
    while n_killed < 25:
        restore(results, finished_shards)
        is_early, longest_seconds = moments[n_killed % 5 // 2]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            wait_while(is_early, process)
            time.sleep(chance.uniform(0, longest_seconds))
            process.kill()
        assert process.returncode in {0, -signal.SIGKILL}
        n_killed += process.returncode != 0
        assert write(tiny, out, file).resumed_rows == 600
        assert state_of(results) == expected


def test_a_file_that_another_run_finishes_meanwhile_is_left_whole(tiny, results, monkeypatch):
    write(tiny, results / "x.csv.shards")
    check = Output.check

    def and_then_the_other_run(output, runs):
        check(output, runs)
        monkeypatch.setattr(Output, "check", check)
        write(tiny, results / "x.csv")

    monkeypatch.setattr(Output, "check", and_then_the_other_run)
    write(tiny, results / "x.csv")
    assert [len(pl.read_csv(path)) for path in results.iterdir()] == [6]


def test_a_stopped_overwrite_gives_a_file_up_only_to_its_own_command(tiny, results):
    write(tiny, out := results / "x.csv")
    before = out.read_bytes()
    with (
        mock.patch.object(Executor, "fill", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        write(tiny, out, task=Score(ScoreOptions(top_k=2)), overwrite=True)
    with pytest.raises(FastclozeError, match="already exists"):
        write(tiny, out, task=Score(ScoreOptions(top_k=3)))
    assert out.read_bytes() == before


def test_left_over_scores_do_not_let_other_stimuli_replace_a_file(tiny, results):
    given = EXAMPLES / "triples.csv", EXAMPLES / "corpus.txt", results / "x.csv"
    (results / "x.csv.shards/notes").mkdir(parents=True)
    stimuli(*given, models=tiny)
    with pytest.raises(FastclozeError, match="already exists"):
        stimuli(*given, models=tiny, seed=5)


def test_a_study_leaves_another_commands_rows_alone(tiny, results):
    tiny.score(ROWS, models=[tiny], out=results / "scores")
    (results / "scores/INCOMPLETE").touch()
    before = state_of(results)
    with pytest.raises(FastclozeError, match="another command's rows"):
        choose({"a": "a dog", "b": "a cat"}, results, option_columns=["a", "b"], models=tiny)
    assert state_of(results) == before
