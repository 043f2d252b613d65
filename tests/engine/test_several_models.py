"""Several models in one run."""

import shutil
import subprocess

import duckdb
import pandas as pd
import polars as pl
import pytest

from fastcloze import Engine, FastclozeError, provenance, scan
from fastcloze.engine.job import Job
from tests.support.helpers import FASTCLOZE, assert_same_rows, cloze_rows, fastcloze

ROWS = cloze_rows(9).with_columns(model=pl.lit("the user's own"))


@pytest.fixture(scope="module")
def models(checkpoint):
    return [str(checkpoint(kind)) for kind in ("bert", "gpt2", "llama")]


@pytest.fixture(scope="module")
def expected(models):
    rows = ROWS.rename({"model": "input_model"})
    return pl.concat(Engine(m).score(rows).with_columns(model=pl.lit(m)) for m in models)


def in_order(table):
    return table.lazy().with_columns(pl.col("model").cast(str)).sort("model", "row").collect()


@pytest.mark.parametrize("out", [None, "folder", "file.parquet"])
def test_it_equals_single_runs(tiny, models, expected, tmp_path, out, sequences_run):
    options = {"models": models, "out": out and tmp_path / out, "shard_rows": 4}
    assert_same_rows(tiny.score(ROWS, **options), expected)
    if out:
        sequences_run.clear()
        assert_same_rows(tiny.score(ROWS, **options), expected)
        assert not sequences_run
        assert [path.name for path in tmp_path.iterdir()] == [out]
        with pytest.raises(FastclozeError, match=r"already exists|differs in"):
            tiny.score(ROWS, top_k=2, **options)
        assert len(provenance(tmp_path / out)) == (9 if out == "folder" else 1)


def test_other_programs_read_the_model_column(tiny, models, expected, tmp_path):
    tiny.score(ROWS, models=models, out=tmp_path)
    names, rows = ["model", "row", "surprisal_bits"], expected["model", "row", "surprisal_bits"]
    for found in (
        pl.scan_parquet(tmp_path).select(names),
        pl.DataFrame(pd.read_parquet(tmp_path)[names].to_dict("list")),
        duckdb.sql(f"select {', '.join(names)} from '{tmp_path}/*/*.parquet'").pl(),
    ):
        assert_same_rows(in_order(found), rows)
    if shutil.which("Rscript"):
        code = f'rows <- as.data.frame(arrow::open_dataset("{tmp_path}"));'
        code += 'write.csv(rows[c("model", "row", "surprisal_bits")], row.names = FALSE)'
        in_r = pl.read_csv(subprocess.check_output(["Rscript", "-e", code]))
        assert_same_rows(in_order(in_r), rows)


def test_whole_texts_of_both_kinds_share_their_columns(tiny, models, tmp_path):
    tiny.words(["the dog ran"], per_text=True, models=models[:2], out=tmp_path)
    found = pl.read_parquet(tmp_path)
    assert found["pll_nats"].is_null().to_list() == [False, True]
    assert found["log_prob_nats"].is_null().to_list() == [True, False]


@pytest.mark.parametrize("out", ["folder", "file.csv"])
def test_a_kill_between_two_models_loses_nothing(models, expected, tmp_path, out):
    ROWS.write_parquet(file := tmp_path / "rows.parquet")
    command = ["score", file, "--models", ",".join(models), "--out", tmp_path / out]
    dying = (
        "import os; from fastcloze import cli; from fastcloze.engine.executor import Executor;"
        "Executor.close = lambda self: self._runner and os.kill(os.getpid(), 9); cli.main()"
    )
    assert subprocess.run([FASTCLOZE[0], "-c", dying, *command]).returncode == -9
    if out == "folder":
        with pytest.raises(FastclozeError, match="unfinished"):
            scan(tmp_path / out)
        with pytest.raises(duckdb.Error):
            duckdb.sql(f"select * from read_parquet('{tmp_path / out}/*/*')").pl()
    assert fastcloze(*command).stderr.count("All 9 rows were already done") == 1
    found = scan(tmp_path / out) if out == "folder" else pl.read_csv(tmp_path / out)
    assert_same_rows(found.select("model", "surprisal_bits"), expected["model", "surprisal_bits"])
    assert fastcloze(*command).stderr.count("All 9 rows were already done") == 3


@pytest.mark.parametrize("out", ["folder", "file.parquet"])
def test_a_model_that_fails_does_not_lose_the_others(
    tiny, models, expected, tmp_path, out, sequences_run
):
    with pytest.raises(FastclozeError, match=r"absent failed: .* does not exist.*are kept in"):
        tiny.score(ROWS, models=[models[0], tmp_path / "absent", *models[1:]], out=tmp_path / out)
    if out == "folder":
        with pytest.raises(FastclozeError, match="unfinished"):
            scan(tmp_path / out)
    sequences_run.clear()
    assert_same_rows(tiny.score(ROWS, models=models, out=tmp_path / out), expected)
    assert not sequences_run


def test_a_folder_holds_only_the_models_that_are_named(tiny, models, tmp_path):
    tiny.score(ROWS, models=models[:2], out=tmp_path)
    with pytest.raises(FastclozeError, match=r"also holds scores of .*gpt2"):
        tiny.score(ROWS, models=models[0], out=tmp_path)
    found = tiny.score(ROWS, models=models[0], out=tmp_path, overwrite=True).collect()
    assert found["model"].unique().to_list() == models[:1]
    with pytest.raises(FastclozeError, match="different names"):
        tiny.score(ROWS, models=f"{models[0]},{models[0]}")


def test_a_repeated_model_flag_names_the_option_and_check_takes_it(models, tmp_path):
    ROWS.write_csv(file := tmp_path / "rows.csv")
    assert "give --models" in fastcloze("score", file, "-m", models[0], "-m", models[1]).stderr
    assert fastcloze("check", file, "--models", ",".join(models)).stdout.count("9 input rows") == 3


def test_runs_of_other_inputs_never_pass_for_one_table(tiny, models, tmp_path):
    tiny.score(ROWS, models=models[:2], out=tmp_path)
    with pytest.raises(FastclozeError, match="differs in: input"):
        tiny.score(ROWS[1:], models=models, out=tmp_path)
    with pytest.raises(FastclozeError, match="absent failed"):
        tiny.score(ROWS, models="./absent", out=tmp_path, overwrite=True)
    assert scan(tmp_path).collect()["model"].unique(maintain_order=True).to_list() == models[:2]
    with pytest.raises(FastclozeError, match=r"No model was run, because of .*bert: leading_space"):
        tiny.score(ROWS, models=models[1::-1], leading_space=True, out=tmp_path, overwrite=True)
    assert scan(tmp_path).collect()["model"].unique(maintain_order=True).to_list() == models[:2]


def test_a_stopped_overwrite_resumes_and_never_passes_for_whole(
    tiny, models, tmp_path, monkeypatch
):
    tiny.score(ROWS, models=models, out=tmp_path)
    write = Job.write_to

    def stop_at_the_second(job, *arguments, **options):
        if job.executor.model.name == models[1]:
            raise KeyboardInterrupt
        return write(job, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Job, "write_to", stop_at_the_second)
        tiny.score(ROWS[2:], models=models, out=tmp_path, overwrite=True)
    with pytest.raises(FastclozeError, match="unfinished"):
        scan(tmp_path)
    resumed = tiny.score(ROWS[2:], models=models, out=tmp_path)
    assert_same_rows(resumed, tiny.score(ROWS[2:], models=models))


def test_two_names_for_the_same_weights_draw_a_warning(tiny, models, tmp_path, caplog):
    tiny.score(ROWS, models=[models[0], shutil.copytree(models[0], tmp_path / "copy")])
    assert f"copy has the same weights as {models[0]}" in caplog.text


def test_engines_may_stand_for_models(tiny, models, expected):
    assert_same_rows(tiny.score(ROWS, models=[tiny, Engine(models[1]), models[2]]), expected)


def test_a_missing_model_fails_the_command_after_the_others_are_printed(models, tmp_path):
    ROWS.write_csv(file := tmp_path / "rows.csv")
    done = fastcloze("score", file, "--models", f"{models[0]},./absent", ok=False)
    assert (done.stdout.count(models[0]), "./absent failed" in done.stderr) == (9, True)
