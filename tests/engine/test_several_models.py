"""Several models in one run."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pytest

import fastcloze as package
from fastcloze import Engine, FastclozeError, provenance, scan
from fastcloze.engine.executor import Executor
from fastcloze.errors import ResumableError
from tests.support.helpers import (
    EXAMPLES,
    FASTCLOZE,
    assert_same_rows,
    cloze_rows,
    fastcloze,
    state_of,
)
from tests.support.stored_runs import write_small_checkpoint

ROWS = cloze_rows(9).with_columns(model=pl.lit("the user's own"))


@pytest.fixture(scope="module")
def models(checkpoint):
    return [str(checkpoint(kind)) for kind in ("bert", "gpt2", "llama")]


@pytest.fixture(scope="module")
def expected(models):
    rows = ROWS.rename({"model": "input_model"})
    return pl.concat(
        Engine(m, precision="fp32").score(rows).with_columns(model=pl.lit(m)) for m in models
    )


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
    assert (
        subprocess.run([FASTCLOZE[0], "-c", dying, *command, "--precision=fp32"]).returncode == -9
    )
    if out == "folder":
        with pytest.raises(FastclozeError, match="unfinished"):
            scan(tmp_path / out)
        with pytest.raises(duckdb.Error):
            duckdb.sql(f"select * from read_parquet('{tmp_path / out}/*/*')").pl()
    assert fastcloze(*command, "--precision=fp32").stderr.count("All 9 rows were already done") == 1
    found = scan(tmp_path / out) if out == "folder" else pl.read_csv(tmp_path / out)
    assert_same_rows(found.select("model", "surprisal_bits"), expected["model", "surprisal_bits"])
    assert fastcloze(*command).stderr.count("All 9 rows were already done") == 3


def test_a_folder_holds_only_the_models_that_are_named(tiny, models, tmp_path):
    tiny.score(ROWS, models=models[:2], out=tmp_path)
    with pytest.raises(FastclozeError, match=r"also holds scores of .*gpt2"):
        tiny.score(ROWS, models=models[0], out=tmp_path)
    found = tiny.score(ROWS, models=models[0], out=tmp_path, overwrite=True).collect()
    assert found["model"].unique().to_list() == models[:1]
    with pytest.raises(FastclozeError, match="different names"):
        tiny.score(ROWS, models=f"{models[0]},{models[0]}")


def test_runs_of_other_inputs_never_pass_for_one_table(tiny, models, tmp_path):
    tiny.score(ROWS, models=models[:2], out=tmp_path)
    with pytest.raises(FastclozeError, match="differs in: input"):
        tiny.score(ROWS[1:], models=models, out=tmp_path)
    with pytest.raises(FastclozeError, match="absent does not exist"):
        tiny.score(ROWS, models="./absent", out=tmp_path, overwrite=True)
    assert scan(tmp_path).collect()["model"].unique(maintain_order=True).to_list() == models[:2]
    with pytest.raises(FastclozeError, match=r"bert failed: leading_space"):
        tiny.score(ROWS, models=models[1::-1], leading_space=True, out=tmp_path, overwrite=True)
    assert scan(tmp_path).collect()["model"].unique(maintain_order=True).to_list() == models[:2]


def test_two_names_for_the_same_weights_draw_a_warning(tiny, models, tmp_path, caplog):
    tiny.score(ROWS, models=[models[0], shutil.copytree(models[0], tmp_path / "copy")])
    assert f"copy has the same weights as {models[0]}" in caplog.text


def test_engines_may_stand_for_models(tiny, models, expected):
    assert_same_rows(
        tiny.score(ROWS, models=[tiny, Engine(models[1], precision="fp32"), models[2]]), expected
    )


@pytest.fixture
def file(tmp_path):
    ROWS.with_columns(other=pl.lit("cat")).write_csv(tmp_path / "rows.csv")
    return tmp_path / "rows.csv"


@pytest.fixture
def at_model(monkeypatch):
    """Call `act` when the named model is about to compute its shards."""

    def arrange(name, act):
        fill = Executor.fill

        def filling(executor, *arguments):
            if executor.model.name == name:
                monkeypatch.setattr(Executor, "fill", fill)
                act()
            return fill(executor, *arguments)

        monkeypatch.setattr(Executor, "fill", filling)

    return arrange


@pytest.mark.parametrize("extra", ["int8", "mistyped", "mistyped, overwrite", "option"])
def test_a_refused_run_touches_nothing(models, file, tmp_path, extra):
    start = "score", file, "--out", tmp_path / "out", "--models"
    fastcloze(*start, ",".join(models[:2]), "--precision=fp32")
    before = state_of(tmp_path)
    names, *flags = {
        "int8": (models[::-1], "--precision=int8"),
        "mistyped": ([*models, "./absent"],),
        "mistyped, overwrite": ([*models, "./absent"], "--overwrite"),
        "option": (models[::-1], "--overwrite", "--no-bos"),
    }[extra]
    fastcloze(*start, ",".join(names), *flags, ok=False)
    assert state_of(tmp_path) == before


def test_a_refused_study_touches_nothing(models, file, tmp_path):
    options = "--option-column=target", "--option-column=other", "--context-column=context"
    start = "choose", file, *options, "--out", tmp_path / "out", "--models"
    fastcloze(*start, models[0], "--precision=fp32")
    before = state_of(tmp_path)
    fastcloze(*start, ",".join(models[::-1]), "--precision=int8", ok=False)
    assert state_of(tmp_path) == before


def test_a_marker_that_no_row_needs_is_cleared_by_the_same_command(tiny, models, tmp_path):
    tiny.score(ROWS, models=models[:2], out=tmp_path)
    (tmp_path / "INCOMPLETE").touch()
    assert len(tiny.score(ROWS, models=models[:2], out=tmp_path).collect()) == 18


@pytest.mark.parametrize("out", ["folder", "file.parquet"])
def test_a_model_that_fails_midway_does_not_lose_the_others(
    tiny, models, expected, tmp_path, out, sequences_run, at_model
):
    def fail():
        raise ResumableError("The device is gone.")

    at_model(models[1], fail)
    with pytest.raises(FastclozeError, match=r"gpt2 failed: The device is gone.*are kept"):
        tiny.score(ROWS, models=models, out=tmp_path / out)
    if out == "folder":
        with pytest.raises(FastclozeError, match="unfinished"):
            scan(tmp_path / out)
    sequences_run.clear()
    found = tiny.score(ROWS, models=[models[0], models[2]], out=tmp_path / out)
    assert_same_rows(found, expected.filter(pl.col("model") != models[1]))
    assert not sequences_run


def test_a_model_that_fails_is_an_error_in_python_too(tiny, models):
    with pytest.raises(FastclozeError, match=r"\./absent failed"):
        tiny.score(ROWS, models=[models[0], "./absent"])


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("out", ["folder", "x.csv", "x.parquet"])
def test_a_stopped_overwrite_resumes_as_its_message_says(
    models, file, tmp_path, out, several, at_model
):
    command = "score", file, "--precision=fp32", "--out", tmp_path / out
    command += ("--models", ",".join(models)) if several else ("-m", models[1])
    fastcloze(*command, "--surprisal-only")
    at_model(models[1], lambda: os.kill(os.getpid(), signal.SIGTERM))
    stopped = fastcloze(*command, "--overwrite", ok=False)
    assert "run the same command without --overwrite" in stopped.stderr
    assert fastcloze(*command).stderr.count("already done") == several
    found = pl.read_csv(tmp_path / out) if out == "x.csv" else scan(tmp_path / out).collect()
    assert (len(found), "rank" in found.columns) == (27 if several else 9, True)
    assert {path.name for path in tmp_path.iterdir()} == {out, file.name}


def test_every_command_takes_both_spellings_and_names_the_models_as_given(
    models, file, tmp_path, monkeypatch
):
    monkeypatch.chdir(Path(models[0]).parent)
    options = "--option-column=target", "--option-column=other", "--context-column=context"
    commands = {
        "": [
            ["score", file],
            ["predict", file],
            ["words", EXAMPLES / "texts.csv"],
            ["embed", EXAMPLES / "spans.csv", "--layers=1"],
        ],
        "choices.parquet": [["choose", file, *options]],
        "trials.parquet": [["prime", file, "--related-column=other", "--unrelated-column=model"]],
        "pairs.parquet": [["similarity", EXAMPLES / "pairs.tsv"]],
    }
    for table, each in commands.items():
        for command in each:
            out = tmp_path / command[0]
            fastcloze(*command, "-m", "bert", "-m", "./gpt2", "--out", out)
            assert (
                "already done" in fastcloze(*command, "--models=bert,./gpt2", "--out", out).stderr
            )
            found = pl.read_parquet(out / table) if table else scan(out).collect()
            assert set(found["model"]) == {"bert", "./gpt2"}
    assert len(list(tmp_path.glob("similarity/models/*/predictions.png"))) == 2
    for flags in ["-m", "bert", "-m", "gpt2"], ["--models=bert,gpt2"]:
        assert fastcloze("check", file, *flags).stdout.count("9 input rows") == 2
        assert fastcloze("export", *flags).stderr.count("is ready") == 2


def test_each_models_similarities_are_those_of_its_own_study(models):
    both = package.similarity(EXAMPLES / "pairs.tsv", models=models[:2], precision="fp32")
    for name in models[:2]:
        alone = package.similarity(EXAMPLES / "pairs.tsv", model=name, precision="fp32")
        assert_same_rows(both.pairs.filter(model=name).drop("model"), alone.pairs)
        assert_same_rows(both.metrics.filter(model=name).drop("model"), alone.metrics)


def test_stored_vectors_of_several_models_are_never_taken_for_one(models, tmp_path):
    pairs = EXAMPLES / "pairs.tsv"
    package.similarity(pairs, tmp_path, model=models[2])
    both = package.similarity(pairs, tmp_path, models=models[:2], overwrite=True)
    with pytest.raises(FastclozeError, match="has those of several"):
        package.similarity(pairs, from_shards=tmp_path)
    again = package.similarity(pairs, from_shards=next(tmp_path.glob("scores/bert-*")))
    assert_same_rows(again.pairs, both.pairs.filter(model=models[0]).drop("model"))


def test_vectors_of_other_widths_are_refused(tiny, tiny_model, tmp_path):
    narrow = write_small_checkpoint(tmp_path / "narrow", "bert")
    with pytest.raises(FastclozeError, match="narrow failed: `layers` gives it other columns"):
        tiny.embed(["a <strong>dog</strong>"], layers=1, models=[tiny_model, narrow])


def test_a_pattern_stands_for_its_folders_in_natural_order(tiny, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in 1000, 20, 3:
        shutil.copytree(tiny_model, f"run/checkpoint-{step}")
    (tmp_path / "run/checkpoint-notes.txt").touch()
    found = tiny.score(ROWS[:1], models="run/checkpoint-*")["model"].to_list()
    assert found == [f"run/checkpoint-{step}" for step in (3, 20, 1000)]
    with pytest.raises(FastclozeError, match="No folder matches"):
        tiny.score(ROWS, models="run/step-*")


@pytest.mark.parametrize("length", [60, 125])
def test_a_long_name_in_another_script_is_kept(tiny, tiny_model, tmp_path, monkeypatch, length):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model, name := "ж" * length)
    assert set(tiny.score(ROWS, models=[name], out="out").collect()["model"]) == {name}
    (as_read,) = set(pl.read_parquet("out")["model"])
    assert (as_read == name) == (length == 60)
