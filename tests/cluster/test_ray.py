"""Workers on Ray give the rows of one process."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import numpy as np
import polars as pl
import psutil
import pytest

from fastcloze import Engine, choose, predict, prime, provenance, scan
from tests.support import layers
from tests.support.checkpoints import sharpen_head, write_checkpoint
from tests.support.dry_run import dry_run, needs_dry_run
from tests.support.helpers import (
    CPU_DEFAULT,
    EXAMPLES,
    FASTCLOZE,
    assert_same_rows,
    cloze_rows,
    fastcloze,
    largest_difference,
    n_shards,
    reference,
    wait_for,
)

ROWS = cloze_rows(4000, longest=5)


@pytest.fixture
def score(tiny_model, tmp_path):
    (tmp_path / "in").mkdir()
    ROWS[:1234].write_parquet(tmp_path / "in" / "a.parquet", row_group_size=70)
    ROWS[1234:].write_parquet(tmp_path / "in" / "b.parquet", row_group_size=900)
    return ["score", tmp_path / "in", "-m", tiny_model, "-o", tmp_path / "out", "--shard-rows=50"]


def our_workers():
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * " ".join(process.cmdline()).startswith("ray::Worker")
    return found


def test_two_nodes_and_a_killed_worker(cluster, tiny, score, tmp_path, tmp_path_factory):
    out, command = tmp_path / "out", [*FASTCLOZE, *score, cluster.option, "--workers=2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=cluster.env) as driver:
        wait_for(lambda: n_shards(out) > 5 or driver.poll() is not None)
        for worker in (workers := our_workers()):
            worker.kill()
        assert n_shards(out) < 80
        message = driver.communicate(timeout=300)[1]
    assert (driver.returncode, len(workers)) == (0, 2), message
    default = Engine(tiny.model, device="cpu")
    assert_same_rows(scan(out), expected := default.score(ROWS))
    assert {footer["precision"] for footer in provenance(out)} == {CPU_DEFAULT}
    assert len(list(out.iterdir())) == 80
    assert len(list(tmp_path_factory.getbasetemp().glob("node*/shipped-*/bundle.json"))) >= 2

    (out / "part-000007.parquet").unlink()  # One process resumes what the workers began.
    assert_same_rows(default.score(tmp_path / "in", out=out), expected)


def test_more_workers_than_the_cluster_holds_are_refused(cluster, score, tmp_path):
    done = fastcloze(*score, cluster.option, "--workers=3", env=cluster.env, ok=False)
    assert "there is room for 2" in done.stderr
    assert not (tmp_path / "out").exists()


def test_workers_resume_one_processs_run_of_a_text_file(cluster, tiny, tiny_model, tmp_path):
    expected = tiny.words(EXAMPLES / "texts.csv", out=tmp_path, shard_rows=1).collect()
    for index in 0, 2:
        (tmp_path / f"part-00000{index}.parquet").unlink()
    options = ["-m", tiny_model, "-o", tmp_path, cluster.option, "--workers=1"]
    fastcloze("words", EXAMPLES / "texts.csv", *options, env=cluster.env)
    assert_same_rows(scan(tmp_path), expected)
    assert {footer["precision"] for footer in provenance(tmp_path)} == {"fp32"}


def test_workers_take_a_prefix_and_temperatures(cluster, checkpoint, tmp_path):
    file, engine = EXAMPLES / "cloze.csv", Engine(checkpoint("gpt2"), device="cpu")
    asked = {"prefix": "we saw {target} . ", "temperature": "2", "renyi": "0.5"}
    options = [f"--{name}={value}" for name, value in asked.items()]
    options += ["-m", engine.model, "-o", tmp_path, cluster.option, "--workers=1", "--shard-rows=4"]
    fastcloze("score", file, *options, env=cluster.env)
    assert_same_rows(scan(tmp_path), engine.score(file, **asked))


def test_every_worker_takes_fp32_if_the_default_is_poor(cluster, tmp_path):
    model = write_checkpoint(tmp_path / "model", edit=sharpen_head)
    options = ["-m", model, "-o", tmp_path / "out", cluster.option, "--workers=2", "--shard-rows=2"]
    done = fastcloze("score", EXAMPLES / "cloze.csv", *options, env=cluster.env)
    assert done.stderr.count("in fp32") == 1
    assert {footer["precision"] for footer in provenance(tmp_path / "out")} == {"fp32"}


@pytest.mark.full
def test_workers_score_the_choices_of_a_causal_model(cluster, checkpoint, tmp_path):
    file, model = EXAMPLES / "completions.csv", checkpoint("gpt2")
    options = ["--options-column=options", "--context-template={setting} {sentence}", "-m", model]
    options += ["-o", tmp_path, "--shard-rows=2", cluster.option, "--workers=1"]
    fastcloze("choose", file, *options, env=cluster.env)
    asked = {"options_column": "options", "context_template": "{setting} {sentence}"}
    expected = choose(file, models=model, device="cpu", **asked).choices
    assert_same_rows(pl.read_parquet(tmp_path / "choices.parquet"), expected)


def test_a_local_ray_runs_a_study_and_tries_to_reach_nothing_outside(tiny_model, tmp_path):
    alone = ["env", "-u", "ORT_DISABLE_TELEMETRY"]
    alone += ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    alone += ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,sendmmsg"]
    alone += ["-o", tmp_path / "calls"]
    can_watch = shutil.which("unshare") and subprocess.run([*alone, "true"]).returncode == 0
    rows = ROWS[:30].with_columns(related=pl.lit("cat"), unrelated=pl.lit("door"))
    rows.write_csv(tmp_path / "a.csv")
    options = ["-m", tiny_model, "-o", tmp_path / "out", "--workers=2", "--shard-rows=10"]
    fastcloze(
        "prime", tmp_path / "a.csv", *options, before=alone if can_watch else [], env=os.environ
    )
    expected = prime(tmp_path / "a.csv", models=tiny_model, device="cpu").trials
    assert_same_rows(pl.read_parquet(tmp_path / "out" / "trials.parquet"), expected)
    if not can_watch:
        pytest.skip("the run passed, but watching its network needs root, unshare, ip and strace")
    calls = (tmp_path / "calls").read_text()
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', calls))
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1", "0.0.0.0", "::"}


TWO_ENGINES = """
import os, sys, fastcloze
model, rows, out = sys.argv[1:]
one, many = (fastcloze.Engine(model, workers=1, threads=n) for n in (1, os.cpu_count() + 1))
for number, engine in enumerate([one, many, one]):
    print(len(engine.score(rows, out=f"{out}/{number}").collect()))
"""


@pytest.mark.full
def test_engines_take_turns_and_a_local_ray_grows(tiny_model, tmp_path):
    command = [sys.executable, "-c", TWO_ENGINES, tiny_model, EXAMPLES / "cloze.csv", tmp_path]
    assert subprocess.check_output(command, text=True, timeout=300).split() == ["10"] * 3


@needs_dry_run
def test_two_gpu_workers_each_run_the_cuda_path(tiny_model, tmp_path):
    texts = {"text": [f"<strong>a</strong> {n}" for n in range(10_000)]}
    pl.DataFrame(texts).write_parquet(tmp_path / "a.parquet")
    options = ["-m", tiny_model, "-o", tmp_path / "out", "--workers=2", "--shard-rows=50"]
    before = dry_run("--devices", 2, "--log", tmp_path / "log")
    fastcloze("embed", tmp_path / "a.parquet", *options, "--no-self-check", before=before)
    assert {(f["device"], f["precision"]) for f in provenance(tmp_path / "out")} == {
        ("cuda:0", "fp16")
    }
    lines = (tmp_path / "log").read_text().splitlines()
    assert len({line.split()[0] for line in lines if " gemm " in line}) == 2


def test_a_search_and_several_models_run_on_workers(cluster, checkpoint, tmp_path):
    models, file = [str(checkpoint(kind)) for kind in ("bert", "gemma2")], tmp_path / "rows.csv"
    ROWS[:8].with_columns(rt=pl.lit(2.5)).write_csv(file)
    options = [cluster.option, "--workers=1", "--shard-rows=3", "--parse-numbers"]
    fastcloze("predict", file, "-m", models[1], "-o", tmp_path / "a", *options, env=cluster.env)
    assert_same_rows(scan(tmp_path / "a"), predict(file, model=models[1], parse_numbers=True))
    options += ["--models", ",".join(models), "--precision", "fp16"]
    fastcloze("score", file, "-o", tmp_path / "b", *options, env=cluster.env)
    expected = pl.concat(Engine(model).score(file)["surprisal_bits"] for model in models)
    assert largest_difference(scan(tmp_path / "b").collect()["surprisal_bits"], expected) < 0.1
    assert all(footer["precision_error"]["mean_bits"] > 0 for footer in provenance(tmp_path / "b"))


def test_layers_and_the_lens_run_on_workers(cluster, checkpoint, tmp_path):
    model, file = checkpoint("llama"), tmp_path / "rows.csv"
    pl.DataFrame({"text": [layers.SHORT] * 3}).write_csv(file)
    options = [cluster.option, "--workers=1", "--shard-rows=2", "--precision=fp16"]
    options += ["--layers=all", "--lens=all", "-o", tmp_path / "out"]
    fastcloze("words", file, "-m", model, *options, env=cluster.env)
    found, expected = scan(tmp_path / "out").collect(), reference("layers")["llama"]["short"] * 3
    assert (
        largest_difference(found["surprisal_bits_layer_1"], [w["lens"][1] for w in expected]) < 0.1
    )
    vectors = [np.mean(word["tokens"], 0)[1] for word in expected]
    assert largest_difference(found["layer_1"].to_numpy()[:, layers.STORED_COLUMNS], vectors) < 0.05
    assert all(each["lens_error"]["1"]["mean_bits"] > 0 for each in provenance(tmp_path / "out"))
