"""What `fastcloze bench` counts and reports. No time is asserted."""

import json
import tempfile
from dataclasses import replace

import numpy as np
import polars as pl
import psutil
import pyarrow as pa
import pytest

from fastcloze import FastclozeError
from fastcloze.bench.measure import Measurement, count_work, error_against, first_results
from fastcloze.bench.peers import race
from fastcloze.bench.plan import Plan
from fastcloze.bench.run import bench
from fastcloze.bench.workloads import Sentences, built_in, from_source
from fastcloze.engine.tasks.score import Score
from fastcloze.export.cache import ModelSource
from fastcloze.models.bundles.warnings import BundleWarning
from fastcloze.options import GPU_TUNINGS
from fastcloze.tables.read.source import open_source
from tests.support.checkpoints import HIDDEN, LAYERS, VOCABULARY, WIDE
from tests.support.dry_run import dry_run, needs_dry_run
from tests.support.helpers import fastcloze
from tests.support.internals import bundle_of, encoder_of, executor_of

QUICK = ["--rows", 12, "--repeats", 2, "--seconds", 0.01]


@pytest.mark.parametrize(
    ("name", "shortest", "longest"), [("cloze", 10, 20), ("vectors", 60, 200), ("mixed", 8, 512)]
)
def test_workloads_are_seeded_distinct_and_as_long_as_they_say(
    small, tmp_path, name, shortest, longest
):
    tables = []
    for seed in 0, 0, 1:
        workload = built_in(name, Sentences(encoder_of(small), seed), 2)
        workload.write(tmp_path / "rows.parquet", 300)
        tables.append(pl.read_parquet(tmp_path / "rows.parquet"))
    assert [table.equals(tables[0]) for table in tables] == [True, True, False]
    texts = tables[0][:, 0].str.replace_all("</?strong>", "")
    lengths = list(map(len, bundle_of(small).load_tokenizer().encode_batch(texts.to_list())))
    assert shortest <= min(lengths) < 1.1 * shortest < 0.9 * longest < max(lengths) <= longest
    assert texts.n_unique() == 300


def test_rows_saved_by_deduplication_are_not_counted_as_computed(tiny):
    rows = pl.DataFrame({"context": ["a ___ ran ."] * 3, "target": ["dog", "cat", "key"]})
    works = [output.bucket() for output in Score().slices(rows.to_arrow(), encoder_of(tiny))]
    found = count_work(
        works, executor_of(tiny).runner(Score().outputs(encoder_of(tiny).sizes)).graph
    )
    assert (found["saved_by_deduplication"], found["tokens_computed"]) == (2, 6)
    attention = 6 * HIDDEN * 3 * HIDDEN + 2 * 6 * 6 * HIDDEN
    after = HIDDEN * HIDDEN + 2 * HIDDEN * WIDE  # A row's, and the last layer has one row.
    head = HIDDEN * HIDDEN + HIDDEN * len(VOCABULARY)
    assert found["flops"] == 2 * (LAYERS * attention + (6 * (LAYERS - 1) + 1) * after + head)


def test_a_sweep_gives_a_table_json_and_a_plot(tiny_model, tmp_path):
    sweep = ["--precision", "fp32", "--precision", "fp16", "--workload", "targets"]
    sweep += ["--max-batch-tokens", 64, "--max-batch-tokens", 128, "--device", "cpu"]
    done = fastcloze("bench", "-m", tiny_model, "--json", tmp_path / "b.json", *sweep, *QUICK)
    record = json.loads((tmp_path / "b.json").read_text())
    settings = [(r["precision"], r["max_batch_tokens"]) for r in record["results"]]
    assert settings == [("fp32", 64), ("fp32", 128), ("fp16", 64), ("fp16", 128)]
    last = record["results"][-1]
    assert (last["rows"], last["sequences_computed"]) == (12, 1)
    assert 0 < last["error_against_fp32"]["max"] < 0.25
    rates = last["file_to_shards"]
    tokens_a_row = rates["tokens_per_second"]["max"] / rates["rows_per_second"]["max"]
    assert tokens_a_row == pytest.approx(last["tokens_computed"] / 12)
    assert record["hardware"]["versions"]["numpy"] == np.__version__
    assert "fp16, 128 tokens" in done.stdout
    for named in f"Model: {tiny_model}", "Threads: ", f"numpy {np.__version__}", "Device: cpu":
        assert named in done.stdout
    assert last["host_rows"] >= 2000
    assert "Rows a second" in (tmp_path / "b.svg").read_text()
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


def test_random_weights_and_the_users_file(tiny_model, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny_model / "config.json").read_bytes())
    pl.DataFrame({"context": ["a ___ ."] * 3 + ["no gap"], "target": "b"}).write_csv(
        tmp_path / "mine.csv"
    )
    plan = Plan(model=str(tmp_path), random_weights=True, device="cpu", repeats=1, seconds=0.01)
    (result,) = bench(plan, open_source(tmp_path / "mine.csv", {}))["results"]
    assert (result["workload"], result["rows"], result["rows_not_scored"]) == ("mine.csv", 3, 1)
    with pytest.raises(FastclozeError, match="bert-base-uncased"):
        bench(Plan(model="unheard-of", random_weights=True))


@needs_dry_run
def test_every_workload_runs_on_the_cuda_provider(tiny_model, tmp_path):
    options = ["--device", "cuda", "--no-self-check", "--json", tmp_path / "b.json"]
    fastcloze("bench", "-m", tiny_model, *options, *QUICK, before=dry_run())
    results = json.loads((tmp_path / "b.json").read_text())["results"]
    assert [result["precision"] for result in results] == ["fp16"] * 4
    assert results[0]["error_against_fp32"]["mean"] > 1  # The stand-in device returns zeros.


@needs_dry_run
@pytest.mark.full
def test_one_flag_sweeps_every_gpu_tuning(tiny_model, tmp_path):
    config = json.loads((tiny_model / "config.json").read_text()) | {"vocab_size": 500}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = ["--device", "cuda", "--random-weights", "--workload", "cloze", "--sweep-gpu"]
    options += ["--gpu-tuning", "flash,spin", "--json", tmp_path / "b.json"]
    done = fastcloze("bench", "-m", tmp_path, *options, *QUICK, before=dry_run())
    results = json.loads((tmp_path / "b.json").read_text())["results"]
    assert [result["gpu_tuning"] for result in results] == [None, *GPU_TUNINGS, "flash,spin"]
    # The stand-in device returns zeros, and with random weights that is reported, not refused.
    assert {result["precision"] for result in results} == {"fp16"}
    assert "tokens a batch, one-run" in done.stdout


def quick(model, **options):
    fixed = {"device": "cpu", "workload": ["cloze"], "rows": 6, "repeats": 1, "seconds": 0.01}
    return bench(Plan(model=str(model), **fixed | options))


def test_gpu_tunings_are_refused_on_the_cpu_and_when_unknown(tiny_model):
    with pytest.raises(FastclozeError, match="need a GPU"):
        quick(tiny_model, sweep_gpu=True)
    with pytest.raises(FastclozeError, match="cannot be 'fast'"):
        quick(tiny_model, gpu_tuning=["fast"])


def test_a_precision_that_cannot_run_is_named_in_a_sweep_and_an_error_alone(tiny_model, tmp_path):
    bundle = ModelSource(str(tiny_model)).export(tmp_path / "half", ["fp16"]).folder
    record = quick(bundle, precision=["fp32", "fp16"])
    assert [result["precision"] for result in record["results"]] == ["fp16"]
    assert "holds only fp16" in record["not_timed"]["fastcloze, fp32"]
    with pytest.raises(FastclozeError, match="holds only fp16"):
        quick(bundle, precision=["fp32"])


def test_peers_that_are_absent_or_fail_are_named(tiny_model, monkeypatch):
    peers = [race.Peer("absent", "fp32", "masked.PlainLoop", ("no_such_package",))]
    peers.append(race.Peer("broken", "fp32", "masked.NoSuchClass"))
    monkeypatch.setattr(race, "peers_for", lambda device, method: peers)
    monkeypatch.setattr(race, "find_spec", lambda name: name == "torch")
    record = quick(tiny_model, peers=True)
    assert (len(record["results"]), record["peers"]) == (1, [])
    assert "needs no_such_package" in record["not_timed"]["absent, fp32"]
    assert "failed" in record["not_timed"]["broken, fp32, on cloze"]


def test_peers_get_the_rows_that_they_can_do_in_the_form_that_they_know(tiny, tmp_path):
    contexts = ["[CLS] a ___ ran . [SEP]", "the <mask> .", "no gap", "a ___ ."]
    rows = pl.DataFrame({"context": contexts, "target": ["dog", "cat", "dog", "hummingbird"]})
    rows.write_parquet(tmp_path / "rows.parquet")
    workload = from_source(open_source(tmp_path / "rows.parquet", {}), Score())
    found = race.rows_for_peers(
        workload, race.comparable(executor_of(tiny), workload, rows.to_arrow())
    )
    assert found == [("a [MASK] ran .", "dog"), ("the [MASK] .", "cat")]


def test_the_reference_stops_when_its_time_is_up(tiny):
    rows = pa.table({"context": ["a ___ ran ."] * 100, "target": ["dog"] * 100})
    assert [
        len(first_results(executor_of(tiny), Score(), rows, seconds)) for seconds in (0, 1e6)
    ] == [4, 100]


def test_an_error_is_taken_on_the_rows_that_both_have():
    found = error_against(np.array([1, 2, 3.0]), np.array([1.5, 3, np.nan, 9]))
    assert found == {"unit": "bits", "mean": 0.75, "max": 1, "rows": 3, "rows_not_finite": 1}


def test_a_causal_model_has_its_own_workloads_and_text_counts_words(tmp_path):
    shape = {"model_type": "gpt2", "vocab_size": 500, "n_embd": 32, "n_layer": 1, "n_head": 2}
    (tmp_path / "config.json").write_text(json.dumps(shape))
    text, completions = quick(tmp_path, random_weights=True, workload=[], rows=3)["results"]
    assert (text["workload"], completions["workload"]) == ("text", "completions")
    assert 3 * 200 <= text["rows"] <= 3 * 400
    assert (text["rows_not_scored"], completions["rows"]) == (0, 3)


def test_causal_workloads_are_refused_for_a_masked_model(tiny_model):
    with pytest.raises(FastclozeError, match="is for causal models"):
        quick(tiny_model, workload=["text"])


def test_a_models_warning_is_given_once(tiny_model, monkeypatch, caplog):
    bundle, warnings = ModelSource.bundle, [BundleWarning("model", "Beware.")]
    monkeypatch.setattr(ModelSource, "bundle", lambda *a: replace(bundle(*a), warnings=warnings))
    quick(tiny_model, precision=["fp32", "fp16"])
    assert caplog.text.count("Beware.") == 1


def test_a_workload_has_rows_for_every_core_however_short_the_timing(checkpoint):
    (result,) = quick(checkpoint("gpt2"), workload=["text"], rows=None, threads=3)["results"]
    assert result["rows"] >= 3 * 4 * 50  # A text has 51 words here, of which few are not scored.


@pytest.mark.parametrize("fails", [False, True])
def test_no_file_is_open_when_the_temporary_folder_is_removed(
    tiny_model, tmp_path, monkeypatch, fails
):
    """Windows would refuse to remove it."""

    def noting(folder):
        process = psutil.Process()
        held = [*process.open_files(), *process.memory_maps()]
        still_open.append([file.path for file in held if file.path.startswith(folder.name)])
        cleanup(folder)

    config = json.loads((tiny_model / "config.json").read_text()) | {"vocab_size": 500}
    (tmp_path / "config.json").write_text(json.dumps(config))
    still_open, cleanup = [], tempfile.TemporaryDirectory.cleanup
    monkeypatch.setattr(tempfile.TemporaryDirectory, "cleanup", noting)
    workloads = ["--workload", "cloze", "--precision", "fp32"]
    if fails:
        monkeypatch.setattr(Measurement, "record", lambda *_: Plan(rows=0))  # It raises.
    fastcloze("bench", "-m", tmp_path, "--random-weights", *workloads, *QUICK, ok=not fails)
    assert still_open[-1] == []
